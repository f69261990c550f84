"""A TPU kernel cannot load float16. So that goes in as int16, which stands for nothing else here."""

import jax.numpy as jnp
from jax import Array, lax


def loadable(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int16) if values.dtype == jnp.float16 else values


def widened(loaded: Array) -> Array:
    """As float32 or int32."""
    if loaded.dtype != jnp.int16:
        return loaded.astype(jnp.float32 if jnp.issubdtype(loaded.dtype, jnp.floating) else jnp.int32)
    bits = loaded.astype(jnp.int32)
    size = bits & 0x7FFF
    exponent_shift = jnp.where(size < 0x7C00, 127 - 15, 255 - 31)  # Infinities and NaNs stay what they are.
    normal = lax.bitcast_convert_type((size << 13) + (exponent_shift << 23), jnp.float32)
    magnitude = jnp.where(size < 0x400, size.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits < 0, -magnitude, magnitude)
