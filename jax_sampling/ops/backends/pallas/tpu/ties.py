"""The tie rule: of the tokens at a cut-off, those with the lowest ids are kept."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.vocab import BLOCK, MAX_WIDTH
from jax_sampling.ops.backends.pallas.kernel.boundary import Boundary
from jax_sampling.ops.backends.pallas.kernel.task import PerRow
from jax_sampling.ops.backends.pallas.tpu.reductions import MAX, MIN, SUM, ByBlock
from jax_sampling.ops.backends.pallas.tpu.rows import TpuListed, TpuRows
from jax_sampling.ops.backends.pallas.tpu.search import Start, over, search


class KeptTies(NamedTuple):
    counts: ByBlock
    last_id: PerRow


def settle_ties(
    rows: TpuRows, listed: TpuListed, boundary: Boundary, counts: ByBlock, wanted: PerRow
) -> KeptTies:
    """From the number of ties in each listed block. It finds the block of the last one, and then its lane."""
    too_many = wanted & (rows.reduce(counts, SUM) > boundary.ties)
    place, earlier = _nth("tied_block", rows, listed.places, counts, boundary.ties, too_many)
    is_last, room = listed.places == place, boundary.ties - earlier
    block_id = rows.reduce(jnp.where(is_last, listed.block_ids, 0).astype(jnp.float32), MAX).astype(jnp.int32)

    is_tie = jnp.where(listed.take(place) == boundary.value, 1.0, 0.0)
    lane, _ = _nth("tied_lane", rows, rows.lanes, is_tie, room, too_many)
    kept = jnp.where(is_last, room, jnp.where(listed.places < place, counts, 0.0))
    return KeptTies(
        jnp.where(too_many, kept, counts), jnp.where(too_many, block_id * BLOCK + lane, MAX_WIDTH)
    )


def _nth(
    name: str, rows: TpuRows, indices: Array, counts: Array, n: PerRow, wanted: PerRow
) -> tuple[PerRow, PerRow]:
    """The index at which the running count reaches `n`, and the count before it. Elsewhere the index is 0."""
    lowered = -indices.astype(jnp.float32)
    values = keep(lowered, counts > 0)
    start = Start(rows.reduce(jnp.where(counts > 0, lowered, 0.0), MIN), rows.reduce(values, MAX))
    ends = search(name, rows, over(rows, values), lambda *_: counts, n, start, wanted)
    return jnp.where(wanted, -ends.high, 0.0).astype(jnp.int32), ends.above
