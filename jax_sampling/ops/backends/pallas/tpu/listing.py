"""From a flag for each block to the ids of the flagged ones, in order, with no scatter and no scalar loop."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from jax_sampling.ops.backends.pallas.tpu.layout import LANES, ROWS, SEGMENT, TILE, Register, at_lanes, iota


class _Segment(NamedTuple):
    """Each has a lane for each tile."""

    starts: Register
    """The place of the tile's first chosen block."""

    flags: Register
    """A bit for each of its blocks."""


class Listing(NamedTuple):
    segments: list[_Segment]
    firsts: list[Register]
    """The place at which each segment starts."""

    lengths: Register

    @classmethod
    def of(cls, chosen: Bool[Array, "registers 8 128"]) -> "Listing":
        segments, firsts, lengths = [], [], jnp.zeros((ROWS, LANES), jnp.int32)
        square = LANES, LANES
        earlier = jnp.where(iota(square, 0) < iota(square, 1), 1.0, 0.0)
        for flags in jnp.split(jnp.where(chosen, 1, 0), len(chosen) // TILE):
            counts = flags.sum(0).astype(jnp.float32)  # At most 16, so that even a bfloat16 product is exact.
            starts = lengths + jnp.dot(counts, earlier, precision="default").astype(jnp.int32)
            segments.append(_Segment(starts, (flags << iota(flags.shape, 0)).sum(0)))
            firsts.append(lengths)
            lengths += counts.sum(1, keepdims=True).astype(jnp.int32)
        return cls(segments, firsts, lengths)

    def block_ids(self, places: Register) -> Register:
        """For places under the rows' lengths."""
        found = jnp.zeros_like(places)
        for index, (segment, first) in enumerate(zip(self.segments, self.firsts, strict=True)):
            found = jnp.where(places >= first, index * SEGMENT + _in_segment(segment, places), found)
        return found


def _in_segment(segment: _Segment, places: Register) -> Register:
    """Finds the last tile that starts at or before each place, and counts on through that tile's flags."""
    tile = jnp.zeros_like(places)
    for step, tries in (32, 3), (8, 3), (1, 7):
        reached = (at_lanes(segment.starts, tile + step * (each + 1)) <= places for each in range(tries))
        tile += sum(jnp.where(each, step, 0) for each in reached)
    flags, left = at_lanes(segment.flags, tile), places - at_lanes(segment.starts, tile)
    block_id = tile * TILE
    for bit in range(TILE - 1):
        left -= (flags >> bit) & 1
        block_id += jnp.where(left >= 0, 1, 0)
    return block_id
