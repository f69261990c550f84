"""The order of tokens: by value from the highest, and among equals by lowest id."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, UInt32

SIGN = 1 << 31


def comes_before(values: Array, ids: Array, value: Array, token_id: Array) -> Bool[Array, "..."]:
    return (values > value) | ((values == value) & (ids < token_id))


def comes_up_to(values: Array, ids: Array, value: Array, token_id: Array) -> Bool[Array, "..."]:
    """Before that token, or that token itself."""
    return comes_before(values, ids - 1, value, token_id)


def to_ordinal(values: Float32[Array, "..."]) -> UInt32[Array, "..."]:
    """Unsigned integers that rise with the floats."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    return (bits ^ ((bits >> 31) | -SIGN)).astype(jnp.uint32)


def from_ordinal(ordinals: UInt32[Array, "..."]) -> Float32[Array, "..."]:
    bits = ordinals.astype(jnp.int32)
    return lax.bitcast_convert_type(bits ^ (~(bits >> 31) | -SIGN), jnp.float32)
