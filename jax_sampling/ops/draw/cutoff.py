"""A cut-off: the last token that top-k or top-p keeps.

Both ask one question. Give each token a measure (1 for top-k, its weight for top-p): at which token, in
order, does the running total reach a target?
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jax_sampling.ops.arrays.order import comes_up_to
from jax_sampling.ops.arrays.vocab import LAST_ID, Vocab

SMALLEST_TARGET = 1e-30
"""A target must be above 0, so that the first token is always kept."""


class Cutoff(NamedTuple):
    """Keeps the tokens above `value`, and those at `value` up to `last_id`."""

    value: Float[Array, " rows"]
    last_id: Int[Array, " rows"]

    @classmethod
    def none(cls, like: Array) -> "Cutoff":
        return cls(jnp.full_like(like, -jnp.inf, jnp.float32), jnp.full_like(like, LAST_ID, jnp.int32))

    def keeps(self, logits: Float[Array, "rows width"], vocab: Vocab) -> Bool[Array, "rows width"]:
        return comes_up_to(logits, vocab.ids, self.value[:, None], self.last_id[:, None])

    def where(self, condition: Bool[Array, " rows"], other: "Cutoff") -> "Cutoff":
        return Cutoff(
            jnp.where(condition, self.value, other.value), jnp.where(condition, self.last_id, other.last_id)
        )
