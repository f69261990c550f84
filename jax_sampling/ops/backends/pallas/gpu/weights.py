"""Token weights in fixed point. Unlike float sums, integer sums do not depend on the order of atomics."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int32

from jax_sampling.ops.backends.pallas.kernel.task import Settings
from jax_sampling.ops.draw.rules import relative_to_top

FRACTION_BITS = 11
"""The fractional parts of 2^20 weights must add up to less than 2^31."""

_EXPONENT_MASK = 0x7F800000


def to_fixed_point(weight: Float[Array, ""]) -> tuple[Int32[Array, ""], Int32[Array, ""]]:
    """Returns the integer part and the fractional part, which are summed separately."""
    integer = weight.astype(jnp.int32)
    return integer, ((weight - integer.astype(jnp.float32)) * 2.0**FRACTION_BITS).astype(jnp.int32)


def from_fixed_point(integer: Int32[Array, ""], fraction: Int32[Array, ""]) -> Float[Array, ""]:
    return integer.astype(jnp.float32) + fraction.astype(jnp.float32) * 2.0**-FRACTION_BITS


class Distribution(NamedTuple):
    """One row's distribution before truncation, scaled so that its total mass is just under 2^31."""

    settings: Settings
    max_logit: Float[Array, ""]
    scale: Float[Array, ""]
    """The weight of the top token. It is a power of two, so scaling rounds nothing."""

    total_mass: Float[Array, ""]
    """With top-k, it may be an upper bound."""

    @classmethod
    def build(
        cls, settings: Settings, max_logit: Float[Array, ""], total: Float[Array, ""]
    ) -> "Distribution":
        """`total` is the row's mass if its top token has weight 1."""
        exponent_bits = lax.bitcast_convert_type(total * 1.01, jnp.int32) & _EXPONENT_MASK
        scale = 2.0**30 / lax.bitcast_convert_type(exponent_bits, jnp.float32)
        return cls(settings, max_logit, scale, total * scale)

    def compute_weight(self, logit: Float[Array, ""]) -> Float[Array, ""]:
        return jnp.exp(self._compute_log_weight(logit)) * self.scale

    def reaches_min_p(self, logit: Float[Array, ""]) -> Bool[Array, ""]:
        """The top token always does, though a GPU's approximate log of a `min_p` near 1 may be above 0."""
        return (self._compute_log_weight(logit) >= self.settings.log_min_p) | (logit >= self.max_logit)

    def compute_logit(self, log_weight: Float[Array, ""]) -> Float[Array, ""]:
        """Returns the logit whose weight, relative to the top token's, has this logarithm."""
        return self.max_logit + log_weight / self.settings.sharpness * 4

    def _compute_log_weight(self, logit: Float[Array, ""]) -> Float[Array, ""]:
        return relative_to_top(logit, self.max_logit, self.settings.sharpness)
