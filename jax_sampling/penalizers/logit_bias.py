"""`logit_bias`."""

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jax_sampling._util import checks
from jax_sampling.ops.arrays.masks import add_bias
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.params import SamplingParams
from jax_sampling.penalizers.stages import BuiltIn
from jax_sampling.penalizers.values import padded


class LogitBias(BuiltIn):
    """Applies `logit_bias`: adds a number to the logits of some tokens; -inf bans one."""

    name = "logit_bias"
    switches = ("logit_bias",)

    def read(self, params: SamplingParams, prompt_length: int) -> tuple[np.ndarray, np.ndarray]:
        biases, limit = params.logit_bias or {}, self.setup.limits.max_logit_biases
        checks.at_most("the number of ids in logit_bias", len(biases), "max_logit_biases", limit)
        amounts = np.zeros(limit, np.float32)
        amounts[: len(biases)] = list(biases.values())
        return padded(checks.token_ids(self.name, list(biases), self.setup.vocab_size), limit), amounts

    def apply(
        self,
        value: tuple[Int[Array, " n"], Float[Array, " n"]],
        state: tuple[()],
        logits: Float[Array, " width"],
        vocab: Vocab,
    ) -> Float[Array, " width"]:
        token_ids, amounts = value
        biased = logits.at[vocab.columns(token_ids)]
        return biased.set(add_bias(biased.get(mode="clip"), amounts), mode="drop")
