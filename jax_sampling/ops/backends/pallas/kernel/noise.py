"""The noise of `draw/noise.py`, without the two operations that the kernels' compilers lack."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32

from jax_sampling.ops.backends.pallas.kernel.task import Settings
from jax_sampling.ops.draw.noise import as_fraction, random_bits


def exponential(settings: Settings, stream: int, ids: Int[Array, "..."]) -> Float[Array, "..."]:
    key = settings.first_key.astype(jnp.uint32), settings.second_key.astype(jnp.uint32)
    return minus_log1p(as_fraction(*map(_as_float, random_bits(*key, int(stream), ids))))


def minus_log1p(uniform: Float[Array, "..."]) -> Float[Array, "..."]:
    """-log(1 - u). Where 1 - u would lose digits, it is the series of 2 atanh(u / (2 - u))."""
    ratio = uniform / (2 - uniform)
    square = ratio * ratio
    series = ratio * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))
    return jnp.where(uniform < 0.25, series, -jnp.log(1 - uniform))


def _as_float(words: UInt32[Array, "..."]) -> Float[Array, "..."]:
    """Each half is exact, so the sum rounds as a conversion would."""
    high, low = (half.astype(jnp.int32).astype(jnp.float32) for half in (words >> 16, words & 0xFFFF))
    return high * 2.0**16 + low
