"""Reductions, scans and broadcasts over a warp or a CTA, built on the instructions."""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int32, Shaped

from jax_sampling.ops.arrays.order import SIGN, from_ordinal, to_ordinal
from jax_sampling.ops.backends.pallas.gpu.simt import instructions as simt
from jax_sampling.ops.backends.pallas.gpu.simt.instructions import WARP_SIZE
from jax_sampling.ops.backends.pallas.kernel.task import Ref

INT32_MAX = 2**31 - 1

_SCRATCH_ROW_COUNT = 48


def to_sort_key(value: Float[Array, ""]) -> Int32[Array, ""]:
    """Maps a float to an integer of the same order, for the instructions that only take integers."""
    return (to_ordinal(jnp.where(value == 0, 0.0, value)) ^ jnp.uint32(SIGN)).astype(jnp.int32)


def from_sort_key(key: Int32[Array, ""]) -> Float[Array, ""]:
    return from_ordinal(key.astype(jnp.uint32) ^ jnp.uint32(SIGN))


def reduce_lanes(
    combine: Callable[[Array, Array], Array], value: Float[Array, ""], lane_count: int = WARP_SIZE
) -> Float[Array, ""]:
    """Reduces over each aligned group of `lane_count` lanes, all of which get the same result."""
    for step in range(lane_count.bit_length() - 1):
        value = combine(value, simt.shuffle(value, simt.get_thread_index() ^ (1 << step)))
    return value


def reduce_warp_max(value: Float[Array, ""]) -> Float[Array, ""]:
    return from_sort_key(simt.reduce_warp("max", to_sort_key(value)))


def scan_warp(value: Int32[Array, ""]) -> Int32[Array, ""]:
    """Returns the inclusive prefix sum over the lanes of a warp."""
    lane = simt.get_thread_index() & (WARP_SIZE - 1)
    for distance in (1, 2, 4, 8, 16):
        value += jnp.where(lane >= distance, simt.shuffle(value, lane - distance), 0)
    return value


def argmax_warp(
    scores: Sequence[Float[Array, ""]], ids: Sequence[Int32[Array, ""]]
) -> tuple[Float[Array, ""], Int32[Array, ""]]:
    """Returns the highest score in a warp, and the lowest id that has it."""
    keys = [to_sort_key(each) for each in scores]
    max_key = simt.reduce_warp("max", reduce(jnp.maximum, keys))
    tied_ids = (jnp.where(key == max_key, each, INT32_MAX) for key, each in zip(keys, ids, strict=True))
    return from_sort_key(max_key), simt.reduce_warp("min", reduce(jnp.minimum, tied_ids))


class Cta:
    """The threads of one CTA (a thread block). All of them must call each method, which has one barrier.

    Each call site has scratch rows of its own. So a site inside a loop needs another barrier in that loop,
    between its loads in one iteration and its stores in the next.
    """

    def __init__(self, scratch: Ref) -> None:
        self.warp_count = scratch.shape[1]
        self.thread_count = self.warp_count * WARP_SIZE
        self.thread = simt.get_thread_index()
        self.lane, self.warp = self.thread & (WARP_SIZE - 1), self.thread >> 5
        self._scratch, self._free_rows = scratch, iter(range(_SCRATCH_ROW_COUNT))

    @staticmethod
    def get_scratch_type(thread_count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_SCRATCH_ROW_COUNT, thread_count // WARP_SIZE), jnp.int32)

    def broadcast(self, values: Sequence[Shaped[Array, ""]], is_source: Bool[Array, ""]) -> list[Array]:
        """Returns the `values` of the one thread that `is_source`."""
        return self._exchange(values, is_source, 0, 0)

    def gather_warps(self, values: Sequence[Shaped[Array, ""]]) -> list[Array]:
        """Gives each lane the `values` of the last lane of warp `lane % warp_count`."""
        return self._exchange(
            values, self.lane == WARP_SIZE - 1, self.warp, self.lane & (self.warp_count - 1)
        )

    def reduce_max(self, value: Float[Array, ""]) -> Float[Array, ""]:
        return reduce_warp_max(*self.gather_warps([reduce_warp_max(value)]))

    def reduce_sum(self, value: Float[Array, ""]) -> Float[Array, ""]:
        (warp_sum,) = self.gather_warps([reduce_lanes(jnp.add, value)])
        return reduce_lanes(jnp.add, warp_sum, self.warp_count)

    def argmax(self, scores: Sequence[Float[Array, ""]], ids: Sequence[Int32[Array, ""]]) -> Int32[Array, ""]:
        """Returns the lowest id among those with the highest score."""
        warp_score, warp_id = self.gather_warps(argmax_warp(scores, ids))
        return argmax_warp([warp_score], [warp_id])[1]

    def scan(self, values: Sequence[Int32[Array, ""]]) -> tuple[list[Int32[Array, ""]], Int32[Array, ""]]:
        """Returns the inclusive prefix sum of each value, and the total of the first."""
        warp_prefixes = [scan_warp(each) for each in values]
        warp_totals = self.gather_warps(warp_prefixes)

        def sum_warps(count: Array | int, warp_total: Array) -> Array:
            return simt.reduce_warp("add", jnp.where(self.lane < count, warp_total, 0))

        prefixes = [a + sum_warps(self.warp, b) for a, b in zip(warp_prefixes, warp_totals, strict=True)]
        return prefixes, sum_warps(self.warp_count, warp_totals[0])

    def _exchange(
        self, values: Sequence[Array], is_source: Array, store_column: Array | int, load_column: Array | int
    ) -> list[Array]:
        rows = [(next(self._free_rows), each) for each in values]
        stores = [
            (self._scratch, (row, store_column), lax.bitcast_convert_type(value, jnp.int32))
            for row, value in rows
        ]
        simt.store_if(is_source, stores)
        simt.synchronize_threads()
        return [
            lax.bitcast_convert_type(simt.load(self._scratch, (row, load_column)), value.dtype)
            for row, value in rows
        ]
