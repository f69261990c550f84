"""The draw, defined once for every back end: a race between blocks, then between the winner's tokens.

An entrant of weight w runs at speed w / E, with E exponential, and the fastest wins with probability
proportional to w. So a block wins by its share of the kept mass, and a token by its share of the block.
Noise is needed for the blocks and for one block's tokens, not for the whole vocabulary.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jax_sampling.ops.arrays.one_pass import in_one_pass
from jax_sampling.ops.arrays.vocab import (
    BLOCK,
    LAST_ID,
    Vocab,
    block_sums,
    blocks,
    ids_in_blocks,
    take_blocks,
)
from jax_sampling.ops.draw.noise import Keys, Stream, exponential


def block_speeds(
    masses: Float[Array, "rows #n"],
    block_ids: Int[Array, "#rows n"],
    keys: Keys,
    stream: Stream = Stream.DRAW,
) -> Float[Array, "rows n"]:
    return masses / exponential(keys, stream, block_ids)


def token_speeds(
    weights: Float[Array, "rows n"], token_ids: Int[Array, "rows n"], keys: Keys, stream: Stream = Stream.DRAW
) -> Float[Array, "rows n"]:
    return weights / exponential(keys, stream + 1, token_ids)


def _id_of_fastest(speeds: Float[Array, "rows n"], ids: Int[Array, "#rows n"]) -> Int[Array, " rows"]:
    return jnp.take_along_axis(ids, speeds.argmax(-1, keepdims=True), -1, mode="promise_in_bounds")[:, 0]


def _winner(speeds: Float[Array, "rows n"], ids: Int[Array, "#rows n"], vocab: Vocab) -> Int[Array, " rows"]:
    """The fastest on any device. On one alone, the ids are consecutive."""
    if not vocab.axes:
        return ids[:, 0] + lax.argmax(speeds, 1, jnp.int32)
    best = speeds.max(-1, keepdims=True)
    return vocab.min_shards(jnp.where(speeds == vocab.max_shards(best), ids, LAST_ID).min(-1))


def race(
    weights: Float[Array, "rows width"], keys: Keys, vocab: Vocab, stream: Stream = Stream.DRAW
) -> Int[Array, " rows"]:
    """Draws from whole rows of weights."""
    sums = sums_by_block(blocks(weights, 0), vocab) if _straddles(vocab) else [block_sums(weights)]
    return race_in_blocks(sums, partial(take_blocks, weights, fill=0), keys, vocab, stream)


def sums_by_block(weights: Float[Array, "*blocks 128"], vocab: Vocab) -> list[Float[Array, "*blocks"]]:
    """In a shard that starts inside a block, each run of 128 columns has two: it ends one and starts one."""
    if not _straddles(vocab):
        return [weights.sum(-1)]
    ends_a_block = jnp.arange(BLOCK) < BLOCK - vocab.first_id % BLOCK
    return in_one_pass(sums=[jnp.where(ends_a_block, weights, 0), jnp.where(ends_a_block, 0, weights)])


def race_in_blocks(
    sums: list[Float[Array, "rows blocks"]],
    take_weights: Callable[[Int[Array, "rows n"]], Float[Array, "rows n 128"]],
    keys: Keys,
    vocab: Vocab,
    stream: Stream = Stream.DRAW,
) -> Int[Array, " rows"]:
    """Draws from `sums_by_block`, and the weights of the winner's columns alone."""
    masses = _join_straddling(sums[0], sums[1], vocab) if _straddles(vocab) else sums[0]
    block_ids = vocab.first_id // BLOCK + jnp.arange(masses.shape[-1], dtype=jnp.int32)[None]
    block = _winner(block_speeds(masses, block_ids, keys, stream), block_ids, vocab)

    runs = (block - vocab.first_id // BLOCK)[:, None] - jnp.arange(len(sums), dtype=jnp.int32)
    token_ids = vocab.first_id + ids_in_blocks(runs)
    weights = take_weights(jnp.maximum(runs, 0)).reshape(token_ids.shape)
    if vocab.axes:
        is_here = vocab.columns(token_ids) < vocab.width
        weights = jnp.where(is_here & (token_ids // BLOCK == block[:, None]), weights, 0)
    return _winner(token_speeds(weights, token_ids, keys, stream), token_ids, vocab)


def race_listed(
    weights: Float[Array, "rows n"], token_ids: Int[Array, "rows n"], keys: Keys, stream: Stream = Stream.DRAW
) -> Int[Array, " rows"]:
    """The same draw from a list that holds every token of any weight."""
    block_ids = token_ids // BLOCK
    masses = jnp.where(block_ids[:, :, None] == block_ids[:, None, :], weights[:, None, :], 0).sum(-1)
    block = _id_of_fastest(block_speeds(masses, block_ids, keys, stream), block_ids)
    in_block = jnp.where(block_ids == block[:, None], weights, 0)
    return _id_of_fastest(token_speeds(in_block, token_ids, keys, stream), token_ids)


def _straddles(vocab: Vocab) -> bool:
    return bool(vocab.axes and vocab.width % BLOCK)


def _join_straddling(
    ends: Float[Array, "rows runs"], starts: Float[Array, "rows runs"], vocab: Vocab
) -> Float[Array, "rows runs+1"]:
    """The whole mass of each block that this shard touches."""
    masses = jnp.pad(ends, ((0, 0), (0, 1))) + jnp.pad(starts, ((0, 0), (1, 0)))

    # Only the blocks in which a shard starts are shared, so only their masses travel.
    shared = np.unique(np.arange(lax.axis_size(vocab.axes)) * vocab.width // BLOCK)
    is_shared = vocab.first_id // BLOCK + jnp.arange(masses.shape[-1]) == shared[:, None]
    totals = vocab.sum_shards(jnp.where(is_shared, masses[:, None, :], 0).sum(-1))
    return jnp.where(is_shared.any(0), jnp.where(is_shared, totals[:, :, None], 0).sum(1), masses)
