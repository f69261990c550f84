"""A bitmask as a flag for each token of a block, in forms that XLA fuses into the read of the logits.

A TPU gets forms of its own, which give the same flags: it would pad a block's four words to 128 lanes.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, UInt32

from jax_sampling.ops.arrays.masks import num_words
from jax_sampling.ops.arrays.vocab import BLOCK, blocks, gather_blocks

BITS, WORDS = 32, num_words(BLOCK)

type Words = UInt32[Array, "rows words"]


def of_all_blocks(words: Words, shape: tuple[int, ...]) -> Bool[Array, "*blocks 128"]:
    """`shape` is that of the rows and blocks together."""
    if shape[-1] != BITS:
        return by_words(words, shape)
    return lax.platform_dependent(
        words, tpu=partial(by_planes, shape=shape), default=partial(by_words, shape=shape)
    )


def of_chosen_blocks(words: Words, block_ids: Int[Array, "rows n"]) -> Bool[Array, "rows n 128"]:
    return lax.platform_dependent(words, block_ids, tpu=chosen_by_lanes, default=chosen_by_words)


def by_words(words: Words, shape: tuple[int, ...]) -> Bool[Array, "*blocks 128"]:
    return _spread(list(jnp.unstack(blocks(words, 0, WORDS).reshape(*shape, WORDS), axis=-1)))


def by_planes(words: Words, shape: tuple[int, ...]) -> Bool[Array, "*groups 32 128"]:
    """Repacks the bits first, so that a word holds the same lane of 32 blocks."""
    bits = jnp.arange(BITS, dtype=jnp.uint32)
    flags = (blocks(words, 0).reshape(len(words), -1, BITS, WORDS, 1) >> bits) & 1
    planes = (flags << bits[:, None, None]).sum(2, dtype=jnp.uint32).reshape(len(words), -1)
    return (lax.optimization_barrier(planes).reshape(*shape[:-1], 1, BLOCK) >> bits[:, None]) & 1 == 1


def chosen_by_words(words: Words, block_ids: Int[Array, "rows n"]) -> Bool[Array, "rows n 128"]:
    take = jax.vmap(lambda row, block_ids: row.at[block_ids].get(mode="clip"))
    return _spread(list(jnp.unstack(take(blocks(words, 0, WORDS), block_ids), axis=-1)))


def chosen_by_lanes(words: Words, block_ids: Int[Array, "rows n"]) -> Bool[Array, "rows n 128"]:
    """Gathers the 128 words that each block's four lie among."""
    around, place = gather_blocks(blocks(words, 0), block_ids // BITS), block_ids[..., None] % BITS * WORDS
    own = (jnp.where(jnp.arange(BLOCK) == place + index, around, 0) for index in range(WORDS))
    return _spread([each.sum(-1, dtype=jnp.uint32) for each in own])


def _spread(words: list[UInt32[Array, "*blocks"]]) -> Bool[Array, "*blocks 128"]:
    """Each token picks its word. Unpacking each word and joining the parts would write them out."""
    lanes, own = jnp.arange(BLOCK, dtype=jnp.uint32), words[0][..., None]
    for index in range(1, WORDS):
        own = jnp.where(lanes >= BITS * index, words[index][..., None], own)
    return (own >> (lanes % BITS)) & 1 == 1
