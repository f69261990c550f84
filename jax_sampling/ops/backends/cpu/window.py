"""Window: the CPU's view of some blocks of some rows, as `[rows, n, 128]`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, Shaped, UInt32

from jax_sampling.ops.arrays.masks import num_words, unpack_words
from jax_sampling.ops.arrays.vocab import BLOCK, Vocab, blocks, ids_by_block, num_blocks


class Window(NamedTuple):
    block_ids: Int[Array, "rows n"] | range
    """A range is the same in every row."""

    rows: Int[Array, " rows"] | None = None
    """None for all."""

    @property
    def columns(self) -> Int[Array, "#rows n 128"]:
        block_ids = self.block_ids
        if isinstance(block_ids, range):
            block_ids = jnp.arange(block_ids.start, block_ids.stop)[None]
        return ids_by_block(block_ids)

    def seen(self, vocab: Vocab) -> Vocab:
        """With no padding to mask, if none is in view."""
        is_inside = isinstance(self.block_ids, range) and self.block_ids.stop * BLOCK <= vocab.size
        return Vocab(vocab.width, vocab.width) if is_inside else vocab

    def through(self, slots: Int[Array, " any"]) -> "Window":
        return self._replace(rows=self.of_rows(slots))

    def per_row(self, values: Shaped[Array, " any"]) -> Shaped[Array, "rows 1"]:
        return self.of_rows(values)[:, None]

    def of_bits(self, words: UInt32[Array, "any words"]) -> Bool[Array, "rows n 128"]:
        return unpack_words(self.of_blocks(words, 0, num_words(BLOCK)))

    def of_rows(self, values: Shaped[Array, "any ..."]) -> Shaped[Array, "rows ..."]:
        return values if self.rows is None else values.at[self.rows].get(mode="clip")

    def of_blocks(
        self, values: Shaped[Array, "any width"], fill: float, size: int = BLOCK
    ) -> Shaped[Array, "rows n size"]:
        """From an array that has `size` columns for each block, and `fill` beyond its end."""
        if isinstance(self.block_ids, range):
            columns = values[:, self.block_ids.start * size : self.block_ids.stop * size]
            return self.of_rows(blocks(columns, fill, size))
        rows = jnp.arange(len(values)) if self.rows is None else self.rows
        taken = blocks(values, fill, size).at[rows[:, None], self.block_ids].get(mode="clip")
        # Fused into later work, the gather would stop it being vectorised.
        return lax.optimization_barrier(taken)


def for_each_block[T](reduce: Callable[[Window], T], vocab: Vocab) -> T:
    """Joins the `[rows, blocks]` results. The blocks with padding go apart, since it would slow the pass."""
    whole = vocab.size // BLOCK
    windows = [Window(each) for each in (range(whole), range(whole, num_blocks(vocab.width))) if each]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *map(reduce, windows))
