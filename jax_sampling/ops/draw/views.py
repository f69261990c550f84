"""Reading a batch's logits under its bitmask, bias and counts, with no copy of the rows.

Each of those changes a token by itself. So one formula serves a pass over every block and a look at a few,
and a back end only says how the blocks are laid out.
"""

from typing import Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, Shaped, UInt32

from jax_sampling.ops.arrays.masks import own_words, under_masks
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.draw.batch import Source
from jax_sampling.ops.draw.counts import penalize, with_drafts


@runtime_checkable
class View(Protocol):
    """Some blocks of some rows. The last axis runs over a block's tokens, and the others are its own."""

    @property
    def columns(self) -> Int[Array, "... 128"]: ...

    def per_row(self, values: Shaped[Array, " rows"]) -> Shaped[Array, "..."]:
        """To broadcast against all axes but the last."""

    def of_blocks(self, values: Shaped[Array, "rows width"], fill: float) -> Shaped[Array, "... 128"]:
        """With `fill` beyond the last column."""

    def of_bits(self, words: UInt32[Array, "rows words"]) -> Bool[Array, "... 128"]: ...

    def through(self, slots: Int[Array, " rows"]) -> "View":
        """The same view, of arrays that have each row in its slot."""


def read(source: Source, vocab: Vocab, view: View) -> Float[Array, "... 128"]:
    """In float32, with -inf in the padding."""
    token_ids = vocab.first_id + view.columns
    allowed = None if source.bitmask is None else view.of_bits(own_words(source.bitmask, vocab))
    bias = None if source.bias is None else view.of_blocks(source.bias, 0)
    logits = under_masks(view.of_blocks(source.logits, -jnp.inf), token_ids, vocab, allowed, bias)
    if (counts := source.counts) is None:
        return logits
    in_state = view if source.slots.indices is None else view.through(source.slots.indices)
    tables = in_state.of_blocks(counts.tables, 0)
    if source.slots.split is not None:  # A row whose slot is on another device has read someone else's.
        tables = jnp.where(view.per_row(counts.wanted)[..., None], tables, 0)
    if source.drafts is not None:
        drafts = jnp.where(counts.wanted[:, None], source.drafts, -1)
        tables = with_drafts(tables, token_ids, [view.per_row(column)[..., None] for column in drafts.T])
    return penalize(
        [in_state.per_row(column)[..., None] for column in counts.strengths.T[:3]], tables, logits
    )
