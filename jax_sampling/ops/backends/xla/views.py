"""The two ways in which an accelerator reads a batch: all of its blocks, or some that each row chooses."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, Shaped, UInt32

from jax_sampling.ops.arrays import tiles
from jax_sampling.ops.arrays.vocab import BLOCK, blocks, gather_blocks, ids_by_block, num_blocks
from jax_sampling.ops.backends.xla import bits


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Slotted:
    slots: Int[Array, " rows"] | None = None

    def through(self, slots: Int[Array, " rows"]) -> Any:
        return dataclasses.replace(self, slots=slots)

    def _own(self, values: Shaped[Array, "any ..."]) -> Shaped[Array, "rows ..."]:
        return values if self.slots is None else values.at[self.slots].get(mode="clip")


@dataclasses.dataclass(frozen=True)
class AllBlocks(_Slotted):
    """As `[rows / 8, 8, blocks, 128]`, which a TPU can read where they lie, if the rows divide so."""

    row_shape: tuple[int, int]
    block_shape: tuple[int, ...]

    @classmethod
    def of(cls, num_rows: int, width: int, has_bitmask: bool) -> "AllBlocks":
        tile, count = 1 if num_rows % tiles.ROWS else tiles.ROWS, num_blocks(width)
        by_planes = has_bitmask and count % bits.BITS == 0
        return cls((num_rows // tile, tile), (count // bits.BITS, bits.BITS) if by_planes else (count,))

    @property
    def columns(self) -> Int[Array, "*blocks 128"]:
        return ids_by_block(
            jnp.arange(math.prod(self.block_shape), dtype=jnp.int32).reshape(self.block_shape)
        )

    def per_row(self, values: Shaped[Array, " any"]) -> Shaped[Array, "groups tile ..."]:
        return self._own(values).reshape(*self.row_shape, *[1] * len(self.block_shape))

    def of_blocks(self, values: Shaped[Array, "any width"], fill: float) -> Shaped[Array, "*blocks 128"]:
        shaped = blocks(self._own(values), fill).reshape(*self.row_shape, *self.block_shape, BLOCK)
        if len(self.block_shape) == 1:
            return shaped
        # XLA would move the first steps on these values ahead of this reshape, and a TPU then write them out.
        return lax.platform_dependent(shaped, tpu=lax.optimization_barrier, default=lambda shaped: shaped)

    def of_bits(self, words: UInt32[Array, "rows words"]) -> Bool[Array, "*blocks 128"]:
        return bits.of_all_blocks(words, self.row_shape + self.block_shape)


@dataclasses.dataclass(frozen=True)
class ChosenBlocks(_Slotted):
    """As `[rows, n, 128]`."""

    block_ids: Int[Array, "rows n"]

    @property
    def columns(self) -> Int[Array, "rows n 128"]:
        return ids_by_block(self.block_ids)

    def per_row(self, values: Shaped[Array, " any"]) -> Shaped[Array, "rows 1"]:
        return self._own(values)[:, None]

    def of_blocks(self, values: Shaped[Array, "any width"], fill: float) -> Shaped[Array, "rows n 128"]:
        return gather_blocks(blocks(values, fill), self.block_ids, self.slots)

    def of_bits(self, words: UInt32[Array, "rows words"]) -> Bool[Array, "rows n 128"]:
        return bits.of_chosen_blocks(words, self.block_ids)
