"""`min_tokens`."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.params import SamplingParams
from jax_sampling.penalizers.stages import BuiltIn
from jax_sampling.penalizers.values import int32, padded

type Value = Int[Array, " n"]
"""`min_tokens`, and the EOS and stop ids."""

type Missing = Int[Array, ""]
"""How many more tokens the output needs."""


class MinTokens(BuiltIn):
    """Applies `min_tokens`: bans EOS and stop ids until then, unless no other token would be left."""

    name = "min_tokens"
    switches = ("min_tokens",)

    def read(self, params: SamplingParams, prompt_length: int) -> Int[np.ndarray, " n"]:
        eos, limit = self.setup.eos_token_ids, self.setup.limits.max_stop_token_ids
        return padded([int32(params.min_tokens), *eos, *params.stop_token_ids], 1 + len(eos) + limit)

    def init(self, value: Value, prompt_ids: Int[Array, " length"], vocab: Vocab) -> Missing:
        return value[0]

    def apply(
        self, value: Value, state: Missing, logits: Float[Array, " width"], vocab: Vocab
    ) -> Float[Array, " width"]:
        columns = vocab.columns(jnp.where(state > 0, value[1:], -1))
        before = logits.at[columns].get(mode="clip")
        logits = logits.at[columns].set(-jnp.inf, mode="drop")
        return logits.at[columns].set(keep(before, vocab.max(logits) == -jnp.inf), mode="drop")

    def update(self, value: Value, state: Missing, token_id: Int[Array, ""], vocab: Vocab) -> Missing:
        return state - ((token_id >= 0) & (state > 0))
