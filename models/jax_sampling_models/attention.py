"""Causal attention over the cache, at a cost that follows the live lengths and not the capacity.

The host cuts each slot's tokens into tiles. A tile goes through the blocks of its slot that it can see, with
a running softmax. A CPU takes the tiles in turn, and an accelerator all those of one size at once. Only the
loops' trip counts depend on the values.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jax_sampling_models.cache import BLOCK, KEYS, VALUES, Entries, Index, LayerCache, num_blocks, read, write
from jax_sampling_models.linear import MATVEC_IS_SCALAR_LOOP

_TILE_SIZES = (1, 8, 64)  # For decoding, for drafts and forced tokens, and for prefill.
_GROUP, _GROUP_BLOCK = 4, 64  # Alone, a single token has too little work to share between a CPU's cores.

type Heads = Float[Array, "tokens heads size"]


class Plan(NamedTuple):
    """Where each token goes, and each tile's start and length. Tiles of one size lie between two bounds."""

    slots: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    tiles: Int[Array, "tokens 2"]
    bounds: Int[Array, " sizes+1"]


def make_tiles(slots: Int[np.ndarray, " tokens"]) -> tuple[np.ndarray, np.ndarray]:
    """A plan's tiles and bounds: each run takes the largest tiles, then the smallest that holds its rest."""
    sizes = _tile_sizes(len(slots))
    by_size: dict[int, list[tuple[int, int]]] = {size: [] for size in sizes}
    edges = np.flatnonzero(np.diff(slots, prepend=-1, append=-1)).tolist()
    for run_start, run_end in itertools.pairwise(edges):
        for start in range(run_start, run_end, sizes[-1]):
            length = min(run_end - start, sizes[-1])
            by_size[next(size for size in sizes if size >= length)].append((start, length))
    tiles = list(itertools.chain(*by_size.values()))
    unused = [(0, 0)] * (len(slots) - len(tiles))
    return np.array(tiles + unused, np.int32), np.cumsum([0, *map(len, by_size.values())], dtype=np.int32)


def one_token_each(positions: Int[Array, " slots"]) -> Plan:
    """The plan for a token in every slot, which needs nothing of the host."""
    slots = jnp.arange(len(positions), dtype=jnp.int32)
    return Plan(slots, positions, jnp.stack([slots, jnp.ones_like(slots)], 1), jnp.int32([0, len(slots)]))


def attend(cache: LayerCache, plan: Plan, queries: Heads, entries: Entries) -> tuple[Heads, LayerCache]:
    """Stores the entries, and mixes for each token the values at positions 0 to its own; zero for padding."""
    cache = write(cache, plan.slots, plan.positions, entries)
    mixed = lax.platform_dependent(
        cpu=lambda: attend_in_turn(queries, cache, entries.dtype, plan),
        default=lambda: _attend_at_once(queries, cache, entries.dtype, plan),
    )
    return mixed, cache


def attend_in_turn(queries: Heads, cache: LayerCache, dtype: np.dtype, plan: Plan) -> Heads:
    """One tile, or one small group, after another, each through no more blocks than it sees."""
    num_tokens, _, head_size = queries.shape
    queries = queries * head_size**-0.5

    def attend_tile(size: int, index: Index, mixed: Heads) -> Heads:
        start, length = plan.tiles[index]
        position = plan.positions[start]
        # A window of fixed size around the tile; its other tokens keep what they have.
        window = jnp.minimum(start, num_tokens - size)
        offsets = window - start + jnp.arange(size)
        tile = lax.dynamic_slice_in_dim(queries, window, size)
        live = position + length
        new = _attend_slot(cache, dtype, BLOCK, live, tile, position + offsets, plan.slots[start], live)
        in_tile = (offsets >= 0) & (offsets < length)
        new = jnp.where(in_tile[:, None, None], new, lax.dynamic_slice_in_dim(mixed, window, size))
        return lax.dynamic_update_slice_in_dim(mixed, new, window, 0)

    mixed = jnp.zeros_like(queries)
    for i, size in enumerate(_tile_sizes(num_tokens)[: len(plan.bounds) - 1]):
        first, last = plan.bounds[i], plan.bounds[i + 1]
        if size == 1 and num_tokens >= 2 * _GROUP:
            mixed, first = _attend_in_groups(queries, cache, dtype, plan)
        mixed = lax.fori_loop(first, last, functools.partial(attend_tile, size), mixed)
    return mixed


def _attend_in_groups(queries: Heads, cache: LayerCache, dtype: np.dtype, plan: Plan) -> tuple[Heads, Index]:
    """The tiles of one token, and how many it took: all, or none if their lengths are too uneven.

    A group goes as far as its longest, so it is made of similar lengths.
    """
    num_tokens, count = len(queries), plan.bounds[1]
    tokens = jnp.where(jnp.arange(num_tokens) < count, plan.tiles[:, 0], num_tokens)
    tokens = jnp.pad(tokens, (0, -num_tokens % _GROUP), constant_values=num_tokens)
    positions = plan.positions.at[tokens].get(mode="fill", fill_value=-1)
    _, positions, tokens = (each.reshape(-1, _GROUP) for each in lax.sort((-positions, positions, tokens)))

    def attend_group(index: Index, mixed: Heads) -> Heads:
        own, live = tokens[index], positions[index] + 1
        attend_tiles = jax.vmap(functools.partial(_attend_slot, cache, dtype, _GROUP_BLOCK, live[0]))
        new = attend_tiles(queries[own, None], live[:, None] - 1, plan.slots[own], live)
        return mixed.at[own].set(new[:, 0], mode="drop")

    in_groups = _GROUP * _GROUP_BLOCK * num_blocks(positions[:, 0] + 1, _GROUP_BLOCK).sum()
    in_turn = BLOCK * num_blocks(positions + 1, BLOCK).sum()
    count = jnp.where(in_groups <= in_turn + in_turn // 8, count, 0)
    return lax.fori_loop(0, num_blocks(count, _GROUP), attend_group, jnp.zeros_like(queries)), count


def _attend_at_once(queries: Heads, cache: LayerCache, dtype: np.dtype, plan: Plan) -> Heads:
    """All the tiles of a size together, through as many blocks as the longest of them sees."""
    num_tokens, _, head_size = queries.shape
    queries = queries * head_size**-0.5
    mixed, sizes = jnp.zeros_like(queries), _tile_sizes(num_tokens)
    for i, (smaller, size) in enumerate(itertools.pairwise([0, *sizes])):
        # A tile is too long for the smaller size, and a slot has one at most that is not a full largest one.
        num_full = num_tokens // size if size == sizes[-1] else 0
        indices = plan.bounds[i] + jnp.arange(min(num_tokens // (smaller + 1), len(cache) + num_full))
        starts, lengths = jnp.where((indices < plan.bounds[i + 1])[:, None], plan.tiles[indices], 0).T
        positions, offsets = plan.positions[starts], jnp.arange(size)[None]
        live = jnp.where(lengths > 0, positions + lengths, 0)
        tokens = jnp.where(offsets < lengths[:, None], starts[:, None] + offsets, num_tokens)
        attend_tiles = jax.vmap(functools.partial(_attend_slot, cache, dtype, BLOCK, live.max()))
        new = attend_tiles(queries[tokens], positions[:, None] + offsets, plan.slots[starts], live)
        mixed = mixed.at[tokens].set(new, mode="drop")
    return mixed


def _tile_sizes(num_tokens: int) -> list[int]:
    return sorted({min(size, num_tokens) for size in _TILE_SIZES})


def _attend_slot(
    cache: LayerCache,
    dtype: np.dtype,
    block: int,
    reach: Index,
    queries: Heads,
    positions: Int[Array, " tokens"],
    slot: Index,
    live: Index,
) -> Heads:
    """Attention of tokens of one slot, whose first `live` positions are written. It reads up to `reach`."""
    num_tokens, num_heads, head_size = queries.shape
    num_kv_heads = cache.shape[2]
    group = num_heads // num_kv_heads
    # All the queries that share a key head become the rows of one matrix.
    rows = queries.reshape(num_tokens, num_kv_heads, -1).swapaxes(0, 1).reshape(num_kv_heads, -1, head_size)
    row_positions = jnp.repeat(positions, group)[:, None]

    def add_block(index: Index, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, mass, mixed = state
        start = index * block
        columns = start + jnp.arange(block)
        keys, values = (read(cache, part, slot, start, block, dtype) for part in (KEYS, VALUES))
        scores = _contract_rows(rows, keys, axis=2)
        scores = jnp.where(columns <= row_positions, scores, -jnp.inf)
        # A weight of zero would not hide a stale NaN.
        values = jnp.where(columns[:, None] < live, values, 0)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mass = mass * decay + weights.sum(-1, keepdims=True)
        mixed = mixed * decay + _contract_rows(weights, values, axis=1)
        return new_peak, mass, mixed

    zeros = jnp.zeros_like(rows[..., :1])
    nothing = zeros - jnp.inf, zeros, jnp.zeros_like(rows)
    _, mass, mixed = lax.fori_loop(0, num_blocks(reach, block), add_block, nothing)
    return (mixed / mass).reshape(num_kv_heads, num_tokens, -1).swapaxes(0, 1).reshape(queries.shape)


def _contract_rows(
    rows: Float[Array, "kv_heads rows contracted"], block: Float[Array, "kv_heads block size"], axis: int
) -> Float[Array, "kv_heads rows remaining"]:
    """For each head, contracts the last axis of `rows` with `axis` of `block`, which is 1 or 2."""

    def compute_dot() -> Array:
        return lax.dot_general(rows, block, (((2,), (axis,)), ((0,), (0,))), precision="highest")

    def sum_products() -> Array:
        return (jnp.expand_dims(rows[:, 0], 3 - axis) * block).sum(axis)[:, None]

    if rows.shape[1] == 1 and MATVEC_IS_SCALAR_LOOP:  # One token, and one query head for each key head.
        return lax.platform_dependent(cpu=sum_products, default=compute_dot)
    return compute_dot()
