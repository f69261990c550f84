"""Noise as a function of seed, position, attempt, stream and id, so that any part of it can be made alone."""

import enum
import operator
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import threefry_2x32
from jaxtyping import Float, Int, Integer, PRNGKeyArray, UInt32

from jax_sampling.ops.arrays.modes import standard_promotion

Keys = UInt32[Array, "rows 2"]


class Stream(enum.IntEnum):
    """The separate uses of one position's key. A race takes two: one for blocks, the next for tokens."""

    DRAW = 0
    REDRAW = 2
    ACCEPT = 4
    XTC = 5


def make_seeds(key: PRNGKeyArray, num_rows: int) -> UInt32[Array, "rows 2"]:
    """Independent 64-bit seeds, as high and low words. Row i's seed does not depend on `num_rows`.

    >>> make_seeds(jax.random.key(0), 3).shape
    (3, 2)
    """
    words = key_words(key)
    if words.ndim != 1:
        raise ValueError(f"key must be a single PRNG key, got keys of shape {words.shape[:-1]}")
    return seeds_from(words, operator.index(num_rows))


def key_words(keys: PRNGKeyArray) -> UInt32[Array, "... words"]:
    if isinstance(keys, list | tuple):
        raise TypeError(f"key must be a PRNG key or one array of them, got a {type(keys).__name__}")
    try:
        return jax.random.key_data(keys)
    except TypeError as error:
        given = f"{jnp.result_type(keys)}{list(jnp.shape(keys))}"
        raise TypeError(f"key must be a PRNG key, such as jax.random.key(0), got {given}") from error


@partial(jax.jit, static_argnums=1, inline=jax.Inline.JAX_EARLY)
@standard_promotion
def seeds_from(words: UInt32[Array, " words"], num_rows: int) -> UInt32[Array, "rows 2"]:
    seed = words[:2]
    for start in range(2, len(words), 2):  # Other PRNGs have keys of four words.
        seed = threefry_2x32(seed, words[start : start + 2])
    rows = jnp.arange(num_rows, dtype=jnp.uint32)
    return position_keys(jnp.broadcast_to(seed, (num_rows, 2)), rows, jnp.zeros_like(rows))


def position_keys(
    seeds: UInt32[Array, "rows 2"], positions: Integer[Array, " rows"], attempts: Integer[Array, " rows"]
) -> Keys:
    counters = jnp.stack([positions.astype(jnp.uint32), attempts.astype(jnp.uint32)], -1)
    return jax.vmap(threefry_2x32)(seeds, counters)


def compute_threefry(
    key: Sequence[UInt32[Array, "..."]], counter: Sequence[UInt32[Array, "..."]]
) -> tuple[UInt32[Array, "..."], UInt32[Array, "..."]]:
    """Threefry-2x32 on pairs of words, for the GPU's kernels, which cannot lower JAX's primitive."""
    key = *key, key[0] ^ key[1] ^ jnp.uint32(0x1BD11BDA)
    left, right = counter[0] + key[0], counter[1] + key[1]
    for injection in range(1, 6):
        for rotation in (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24):
            left += right
            right = left ^ (right << rotation | right >> (32 - rotation))
        left, right = left + key[injection % 3], right + key[(injection + 1) % 3] + injection
    return left, right


def _mix(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """A bijection in which each input bit flips each output bit half the time (MurmurHash3's constants)."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def random_bits(
    first: UInt32[Array, "..."], second: UInt32[Array, "..."], stream: int, ids: Int[Array, "..."]
) -> tuple[UInt32[Array, "..."], UInt32[Array, "..."]]:
    """A high and a low word for each id, from the two words of a key.

    Threefry made the keys. Expanding them with a keyed mixer fuses into one small kernel on any device.
    """
    counters = ids.astype(jnp.uint32) * 8 + stream
    state = _mix(_mix(counters ^ first) + second)
    return _mix(state ^ first), _mix(state + _mix(counters + second))


def as_fraction(high: Float[Array, "..."], low: Float[Array, "..."]) -> Float[Array, "..."]:
    """In (0, 1), in steps of 2^-64 near 0, which is where a rare token wins its race."""
    return jnp.minimum((high + (low + 0.5) * 2.0**-32) * 2.0**-32, 1 - 2.0**-24)


@partial(jax.jit, static_argnums=1)  # Traced once for each shape, of the many times that a step calls it.
def uniform(keys: Keys, stream: int, ids: Int[Array, "#rows n"]) -> Float[Array, "rows n"]:
    high, low = random_bits(keys[:, :1], keys[:, 1:], stream, ids)
    return as_fraction(high.astype(jnp.float32), low.astype(jnp.float32))


def exponential(keys: Keys, stream: int, ids: Int[Array, "#rows n"]) -> Float[Array, "rows n"]:
    """Exponential with mean 1: finite, and never 0."""
    return -jnp.log1p(-uniform(keys, stream, ids))


def most_pace(keys: Keys, stream: int, ids: Int[Array, "#rows n"]) -> Float[Array, "rows n"]:
    """A little over 1 / `exponential`, for a third of the work: it needs no low word and no logarithm."""
    high, _ = random_bits(keys[:, :1], keys[:, 1:], stream, ids)
    # -log(1 - u) is at least u / (1 - u / 2). The rest is room for rounding.
    return 1.001 / as_fraction(high.astype(jnp.float32), jnp.float32(0)) - 0.5


def coin(keys: Keys, stream: Stream) -> Float[Array, " rows"]:
    """One uniform number for each row."""
    return uniform(keys, stream, jnp.zeros((1, 1), jnp.int32))[:, 0]
