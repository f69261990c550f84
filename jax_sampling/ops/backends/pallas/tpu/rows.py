"""Eight rows that lie whole in a TPU's VMEM, and the list of their chosen blocks."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Bool, Float, Int

from jax_sampling.ops.backends.pallas.kernel.task import Ref
from jax_sampling.ops.backends.pallas.tpu.layout import LANES, ROWS, SEGMENT, TILE, Register, iota
from jax_sampling.ops.backends.pallas.tpu.listing import Listing
from jax_sampling.ops.backends.pallas.tpu.reductions import ByBlock, Reduction, Terms

T = TypeVar("T")

RUN = 8
"""The list is as long as the longest row's, in whole runs of so many places."""

RUNS_AT_ONCE = 4
"""In a pass over a long list, since a third of a single run's bundles go to the loop itself."""


class Memory(NamedTuple):
    blocks: Ref
    """`[8 * (blocks + 1), 128]`: the edited logits, and a block of -inf. The list overwrites the first."""

    block_ids: Ref
    sums: Ref
    """Two arrays like `block_ids`, which is `[places / 128, 8, 128]`."""

    offsets: Ref
    scalar_offsets: list[Ref]
    """Where 128 listed blocks lie in `blocks`, and a copy for each row in the scalar unit's memory. That
    unit limits the gather, and in this form it has the least to work out."""

    semaphore: Ref

    @classmethod
    def for_blocks(cls, count: int) -> "Memory":
        by_place = pl.cdiv(count, SEGMENT) * TILE, ROWS, LANES
        return cls(
            blocks=pltpu.VMEM(((count + 1) * ROWS, LANES), jnp.float32),
            block_ids=pltpu.VMEM(by_place, jnp.int32),
            sums=pltpu.VMEM((2, *by_place), jnp.float32),
            offsets=pltpu.VMEM((ROWS, LANES), jnp.int32),
            scalar_offsets=[pltpu.SMEM((1, LANES), jnp.int32)] * ROWS,
            semaphore=pltpu.SemaphoreType.DMA(()),
        )

    def run(self, first: Int[Array, ""], count: int) -> Ref:
        return self.blocks.at[pl.ds(pl.multiple_of(first * ROWS, ROWS), count * ROWS)]

    def load(self, first: Int[Array, ""], count: int) -> Float[Array, "count 8 128"]:
        return self.run(first, count)[...].reshape(count, ROWS, LANES)

    def one_of_each_row(self, offsets: list[Int[Array, ""]]) -> Register:
        merged, *others = (self.blocks[pl.ds(pl.multiple_of(each, ROWS), ROWS)] for each in offsets)
        for row, block in enumerate(others, 1):
            merged = jnp.where(iota((ROWS, LANES), 0) == row, block, merged)
        return merged


@dataclasses.dataclass(frozen=True)
class TpuRows:
    memory: Memory

    @property
    def block_ids(self) -> ByBlock:
        shape = self.memory.block_ids.shape
        return (iota(shape, 0) >> 4) * SEGMENT + iota(shape, 2) * TILE + (iota(shape, 0) & (TILE - 1))

    @property
    def lanes(self) -> Register:
        return iota((ROWS, LANES), 1)

    def reduce(self, values: Array, reduction: Reduction) -> Register:
        return _reduce(values, reduction)

    def any(self, flags: Register) -> Bool[Array, ""]:
        return _most(jnp.where(flags, 1, 0)) > 0

    def shortlist(self, chosen: ByBlock, adjust: Callable[[Array], Array]) -> "TpuListed":
        """Compacts the chosen blocks through `adjust`, once. No block moves to an index after its id."""
        memory, listing, nothing = self.memory, Listing.of(chosen), self.memory.blocks.shape[0] // ROWS - 1
        runs, runs_in_register = pl.cdiv(_most(listing.lengths), RUN), LANES // RUN
        memory.blocks[-ROWS:] = jnp.full((ROWS, LANES), -jnp.inf, jnp.float32)
        memory.block_ids[...] = jnp.zeros(memory.block_ids.shape, jnp.int32)

        def list_places(index: Array, _: None) -> None:
            places = index * LANES + self.lanes
            rest = jnp.where(listing.lengths > 0, nothing, jnp.minimum(places, nothing))
            memory.block_ids[index] = jnp.where(places < listing.lengths, listing.block_ids(places), rest)
            self._copy_offsets(memory.block_ids[index] * ROWS)

            def gather(run: Array, _: None) -> None:
                offsets = ([each[0, run * RUN + at] for each in memory.scalar_offsets] for at in range(RUN))
                blocks = adjust(jnp.stack(list(map(memory.one_of_each_row, offsets))))
                memory.run(index * LANES + run * RUN, RUN)[...] = blocks.reshape(-1, LANES)

            with jax.named_scope("gather"):
                lax.fori_loop(0, jnp.minimum(runs - index * runs_in_register, runs_in_register), gather, None)

        with jax.named_scope("list"):
            lax.fori_loop(0, pl.cdiv(runs, runs_in_register), list_places, None)
        return TpuListed(memory, runs)

    def _copy_offsets(self, offsets: Register) -> None:
        memory = self.memory
        memory.offsets[...] = offsets
        copies = [
            pltpu.async_copy(memory.offsets.at[pl.ds(row, 1)], own, memory.semaphore)
            for row, own in enumerate(memory.scalar_offsets)
        ]
        for copy in copies:
            copy.wait()


@dataclasses.dataclass(frozen=True)
class TpuListed:
    """Each row's chosen blocks, in the order of their ids. Beyond its last, all logits are -inf."""

    memory: Memory
    runs: Int[Array, ""]

    @property
    def places(self) -> ByBlock:
        shape = self.memory.block_ids.shape
        return iota(shape, 0) * LANES + iota(shape, 2)

    @property
    def block_ids(self) -> ByBlock:
        return self.memory.block_ids[...]

    def reduce(self, terms: Terms, reductions: Sequence[Reduction], wanted: Register) -> list[Register]:
        def visit(_: Array, logits: Array, so_far: list[Register]) -> list[Register]:
            each = zip(reductions, so_far, terms(logits), strict=True)
            return [how.combine(old, how.over(new, 0)) for how, old, new in each]

        start = [jnp.full((ROWS, LANES), how.start, jnp.float32) for how in reductions]
        totals = self._fold("pass", visit, start, _most(jnp.where(wanted, self.runs, 0)))
        return list(map(_reduce, totals, reductions))

    def sums_by_block(self, terms: Terms) -> list[ByBlock]:
        sums = self.memory.sums
        sums[...] = jnp.zeros(sums.shape, jnp.float32)

        def visit(first: Array, logits: Array, _: None) -> None:
            index, lane = lax.div(first, LANES), lax.rem(first, LANES)
            is_own = iota(logits.shape, 2) == lane + iota(logits.shape, 0)
            for which, values in enumerate(terms(logits)):
                sums[which, index] += jnp.where(is_own, values.sum(-1, keepdims=True), 0.0).sum(0)

        self._fold("sums_by_block", visit, None, self.runs)
        return [sums[0], sums[1]]

    def take(self, place: Register) -> Register:
        """In a row that listed nothing, the place of any block is its id."""
        return self.memory.one_of_each_row([place[row, 0] * ROWS for row in range(ROWS)])

    def _fold(self, name: str, visit: Callable[[Array, Array, T], T], start: T, runs: Int[Array, ""]) -> T:
        def turn(count: int, index: Array, so_far: T) -> T:
            return visit(index * count, self.memory.load(index * count, count), so_far)

        turns = lax.div(runs, RUNS_AT_ONCE)
        with jax.named_scope(name):
            so_far = lax.fori_loop(0, turns, partial(turn, RUNS_AT_ONCE * RUN), start)
        with jax.named_scope(f"rest_of_{name}"):
            return lax.fori_loop(turns * RUNS_AT_ONCE, runs, partial(turn, RUN), so_far)


def _most(counts: Register) -> Int[Array, ""]:
    return counts[:, :1].astype(jnp.float32).max().astype(jnp.int32)


def _reduce(values: Array, reduction: Reduction) -> Register:
    register = reduction.over(values, 0) if values.ndim == 3 else values
    return jnp.broadcast_to(reduction.over(register, 1, keepdims=True), (ROWS, LANES))
