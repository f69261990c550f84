"""`allowed_token_ids`."""

import numpy as np
from jax import Array
from jaxtyping import Float, Int32

from jax_sampling._util import checks
from jax_sampling.ops.arrays.masks import keep, pack_bitmask, unpack_bitmask
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.params import SamplingParams
from jax_sampling.penalizers.stages import BuiltIn


class AllowedTokens(BuiltIn):
    """Bans every token outside `allowed_token_ids`. They are kept as a bitmask, so any number fit."""

    name = "allowed_token_ids"
    switches = ("allowed_token_ids",)

    def read(self, params: SamplingParams, prompt_length: int) -> Int32[np.ndarray, " words"]:
        size = self.setup.vocab_size
        return pack_bitmask(checks.token_ids(self.name, params.allowed_token_ids, size), size)

    def apply(
        self, value: Int32[Array, " words"], state: tuple[()], logits: Float[Array, " width"], vocab: Vocab
    ) -> Float[Array, " width"]:
        return keep(logits, unpack_bitmask(value, vocab))
