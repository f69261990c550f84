"""Survivors: whole rows, with -inf at the tokens that have been removed so far."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.draw.rules import log_weights


class Survivors(NamedTuple):
    logits: Float[Array, "rows width"]
    """Not divided by the temperature, which could round two values into one."""

    top: Float[Array, " rows"]

    def log_probabilities(
        self, temperature: Float[Array, " rows"], vocab: Vocab
    ) -> Float[Array, "rows width"]:
        relative = log_weights(self.logits, self.top, temperature)
        return relative - jnp.log(vocab.sum(jnp.exp(relative)))[:, None]
