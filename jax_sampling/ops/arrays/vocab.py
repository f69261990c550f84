"""Vocab: the columns of the logits that one device holds, and how to combine them with the others'."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Shaped

from jax_sampling.ops.arrays import tiles

BLOCK = 128
"""Tokens are grouped in blocks of this many consecutive ids. It is part of what a seed means."""

LAST_ID = 2**31 - 1

MAX_WIDTH = 2**24
"""Tokens are counted in float32, which is exact up to here."""


def num_blocks(width: int) -> int:
    return -(-width // BLOCK)


def blocks(
    values: Shaped[Array, "... width"], fill: float, size: int = BLOCK
) -> Shaped[Array, "... blocks size"]:
    """Splits the last axis into blocks, filling up the last one."""
    missing = -values.shape[-1] % size
    if missing:
        values = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, missing)], constant_values=fill)
    return values.reshape(*values.shape[:-1], values.shape[-1] // size, size)


def block_maxima(values: Float[Array, "... width"]) -> Float[Array, "... blocks"]:
    return _reduce_blocks(jnp.max, blocks(values, -jnp.inf))


def block_sums(values: Float[Array, "... width"]) -> Float[Array, "... blocks"]:
    return _reduce_blocks(jnp.sum, blocks(values, 0))


def _reduce_blocks(reduce: Callable[..., Array], values: Float[Array, "... blocks 128"]) -> Array:
    # Without a barrier, XLA would take a maximum or sum of these from the whole row again.
    return tiles.on_tpu(
        partial(tiles.reduce_blocks, reduce),
        lambda values: lax.optimization_barrier(reduce(values, -1)),
        values,
    )


def add_up(values: Shaped[Array, "... n"]) -> Float[Array, "..."]:
    """A sum, or a count, in float32."""
    return values.sum(-1, dtype=jnp.float32)


def sums_before(values: Float[Array, "rows n"]) -> Float[Array, "rows n"]:
    """The running total before each of a few values. As a product it compiles to much less than `cumsum`."""
    return jnp.matmul(values, np.triu(np.ones((values.shape[-1],) * 2, np.float32), 1), precision="highest")


def ids_by_block(block_ids: Int[Array, "..."]) -> Int[Array, "... 128"]:
    return block_ids[..., None] * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)


def ids_in_blocks(block_ids: Int[Array, "rows n"]) -> Int[Array, "rows n*128"]:
    return ids_by_block(block_ids).reshape(len(block_ids), -1)


def gather_blocks(
    values: Shaped[Array, "any blocks 128"],
    indices: Int[Array, "rows n"],
    rows: Int[Array, " rows"] | None = None,
) -> Shaped[Array, "rows n 128"]:
    """From each row in turn, or from the given `rows`."""

    def plainly(values: Array, indices: Array, rows: Array | None) -> Array:
        if rows is None:
            return jax.vmap(lambda row, indices: row.at[indices].get(mode="clip"))(values, indices)
        return values.at[rows[:, None], indices].get(mode="clip")

    return tiles.on_tpu(tiles.take_blocks, plainly, values, indices, rows)


def take_blocks(
    values: Float[Array, "rows width"], indices: Int[Array, "rows n"], fill: float = -jnp.inf
) -> Float[Array, "rows n 128"]:
    # Fused into later work, the gather would stop it being vectorised.
    return lax.optimization_barrier(gather_blocks(blocks(values, fill), indices))


@dataclasses.dataclass(frozen=True)
class Vocab:
    """The part of the vocabulary in a row of logits: all of it, unless the sampler is sharded.

    Code that takes its ids from `ids` and reduces with `sum` and `max` is right in both cases.
    """

    size: int
    """Ids from here up are padding."""

    width: int
    """The number of columns on this device."""

    axes: tuple[str, ...] = ()
    """The mesh axes over which the columns are split."""

    @property
    def ids(self) -> Int[Array, " width"]:
        """The token id of each column."""
        return self.first_id + jnp.arange(self.width, dtype=jnp.int32)

    @property
    def first_id(self) -> Int[Array, ""] | int:
        return lax.axis_index(self.axes) * self.width if self.axes else 0

    def columns(self, token_ids: Int[Array, "..."]) -> Int[Array, "..."]:
        """Indices for `.at[...]`. They are out of bounds, so dropped, for -1 and other devices' ids."""
        columns = token_ids - self.first_id
        return jnp.where((columns >= 0) & (columns < self.width), columns, self.width)

    def sum(self, values: Float[Array, "... width"]) -> Float[Array, "..."]:
        """The sum over the vocabulary. It goes by blocks, since one running sum would lose the far tail."""
        return self.sum_shards(add_up(block_sums(values)))

    def max(self, values: Float[Array, "... width"]) -> Float[Array, "..."]:
        """The maximum over the vocabulary."""
        return self.max_shards(block_maxima(values).max(-1))

    def take(
        self, values: Float[Array, "... width"], token_ids: Int[Array, "... n"], fill: ArrayLike
    ) -> Float[Array, "... n"]:
        """The values at some ids, on whichever device they are; `fill` for ids outside the vocabulary."""
        here = jnp.take_along_axis(values, self.columns(token_ids), -1, mode="fill", fill_value=0)
        return jnp.where((token_ids >= 0) & (token_ids < self.size), self.sum_shards(here), fill)

    def sum_shards(self, local: Array) -> Array:
        return lax.psum(local, self.axes) if self.axes else local

    def max_shards(self, local: Array) -> Array:
        return lax.pmax(local, self.axes) if self.axes else local

    def min_shards(self, local: Array) -> Array:
        return lax.pmin(local, self.axes) if self.axes else local

    def join_shards(self, local: Shaped[Array, "rows n"]) -> Shaped[Array, "rows shards*n"]:
        """Every device's columns, in the order of their ids."""
        return lax.all_gather(local, self.axes, axis=1, tiled=True, to="invarying") if self.axes else local
