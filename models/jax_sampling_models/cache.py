"""The keys and values that one layer keeps for each slot.

Positions past a slot's live length may hold anything, NaN included, so readers must mask them. Entries are
kept as the bits of their floats: to update an array of 16-bit floats, XLA's CPU backend converts all of it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float, Int, UInt

BLOCK = 128
"""Positions are read and copied up to this many at a time, so a cache's capacity is a multiple of it."""

SMALL_BLOCK = 8
"""For copies between slots that differ only near their ends."""

type LayerCache = UInt[Array, "slots 2 kv_heads capacity size"]
type Entries = Float[Array, "tokens 2 kv_heads size"]
type Index = Int[Array, ""]
KEYS, VALUES = 0, 1


def layout(
    num_slots: int, num_kv_heads: int, max_length: int, head_size: int, dtype: np.dtype
) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of a cache for entries of `dtype`."""
    shape = (num_slots, 2, num_kv_heads, -(-max_length // BLOCK) * BLOCK, head_size)
    return shape, np.dtype(f"uint{8 * dtype.itemsize}")


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def allocate(
    num_slots: int, num_kv_heads: int, max_length: int, head_size: int, dtype: np.dtype
) -> LayerCache:
    """A cache with undefined content."""
    shape, bits = layout(num_slots, num_kv_heads, max_length, head_size, dtype)
    if jax.default_backend() != "cpu":
        return lax.empty(shape, bits)
    # On a CPU `empty` writes zeros, which takes seconds and commits gigabytes. The output of a callback that
    # writes nothing costs no time, and takes memory only as positions are used.
    return buffer_callback(lambda context, output: None, jax.ShapeDtypeStruct(shape, bits))()


def write(
    cache: LayerCache,
    slots: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
    entries: Entries,
) -> LayerCache:
    """Stores each token's keys and values at its slot and position; slot -1 stores nothing."""
    bits = lax.bitcast_convert_type(entries, cache.dtype)
    return cache.at[slots, :, :, positions].set(bits, mode="drop", wrap_negative_indices=False)


def read(
    cache: LayerCache, part: int, slot: Index, start: Index, block: int, dtype: np.dtype
) -> Float[Array, "kv_heads block size"]:
    """One block of a slot's KEYS or VALUES, which were written as `dtype`, in float32."""
    _, _, num_kv_heads, _, head_size = cache.shape
    bits = _slice(cache, (slot, part, 0, start, 0), (1, 1, num_kv_heads, block, head_size))[0, 0]
    return lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)


def num_blocks(length: Index, block: int) -> Index:
    """How many blocks hold `length` positions."""
    return lax.div(length + (block - 1), np.int32(block))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_blocks(
    size: int, layers: tuple[LayerCache, ...], slots_and_range: Int[Array, " 4"]
) -> tuple[LayerCache, ...]:
    """Copies, in place, the blocks of `size` that hold a range of a slot's positions.

    One program serves all layers, since calling one for each would take as long as a short copy itself.
    """
    _, _, num_kv_heads, _, head_size = layers[0].shape
    source, target, start, stop = slots_and_range

    def copy_block(position: Index, cache: LayerCache) -> LayerCache:
        block = _slice(cache, (source, 0, 0, position, 0), (1, 2, num_kv_heads, size, head_size))
        return lax.dynamic_update_slice(cache, block, _indices(target, 0, 0, position, 0))

    def copy_in_each(index: Index, layers: tuple[LayerCache, ...]) -> tuple[LayerCache, ...]:
        return tuple(copy_block(index * size, cache) for cache in layers)

    return lax.fori_loop(start // size, num_blocks(stop, size), copy_in_each, layers)


def _slice(cache: LayerCache, corner: tuple[Index | int, ...], shape: tuple[int, ...]) -> Array:
    return lax.dynamic_slice(cache, _indices(*corner), shape, allow_negative_indices=False)


def _indices(*values: Index | int) -> list[Index]:
    """One type for all, also where 64-bit integers are on."""
    return [jnp.int32(value) for value in values]
