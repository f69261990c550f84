"""The programs that a back end is timed beside."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32


@jax.jit
def read(copies: Float[Array, "copies rows width"]) -> Float[Array, "copies rows"]:
    """Many copies in one call, since an accelerator reads one in less time than a call takes."""
    return copies.max(-1)


@partial(jax.jit, keep_unused=True)
def empty_call(state: Any, *others: Any) -> Array:
    """Takes a step's arguments and does next to nothing. No step can be measured as faster than this."""
    return state.output_lengths + 1


@jax.jit
def sort_and_draw(
    logits: Float[Array, "rows width"],
    seed: UInt32[Array, " 2"],
    temperature: Float[Array, "rows 1"],
    top_k: Int[Array, "rows 1"],
    top_p: Float[Array, "rows 1"],
) -> Int[Array, " rows"]:
    """The usual sampler with parameters for each row. It has no penalties, bitmask or logprobs."""
    scaled = logits.astype(jnp.float32) / jnp.maximum(temperature, 1e-5)
    ordered = jnp.sort(scaled, stable=False)[:, ::-1]
    in_top_k = (jnp.arange(logits.shape[-1]) < top_k) | (top_k <= 0)
    masses = jax.nn.softmax(jnp.where(in_top_k, ordered, -jnp.inf))
    kept = in_top_k & (masses.cumsum(-1) - masses < top_p)
    lowest = jnp.where(kept, ordered, jnp.inf).min(-1, keepdims=True)
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.categorical(key, jnp.where(scaled >= lowest, scaled, -jnp.inf))
