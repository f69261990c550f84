"""LazyLogits: the logits after a batch's bitmask, bias and counts, worked out only where they are read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_sampling.ops.arrays.one_pass import highest
from jax_sampling.ops.arrays.vocab import BLOCK, Vocab
from jax_sampling.ops.backends.cpu.window import Window, for_each_block
from jax_sampling.ops.draw.batch import Source
from jax_sampling.ops.draw.views import read

SHALLOW = 8
"""A tree has room for a path through all of its drafts, but few are deeper than this."""

WORTH_A_BRANCH = 512
"""For fewer blocks, reading counts that no row has costs too little to compile a way around it."""


class LazyLogits(NamedTuple):
    """No row is ever copied. What it gives does not hold for the rows that `needs_edits`."""

    source: Source
    vocab: Vocab

    def maxima(self) -> Float[Array, "rows blocks"]:
        """With +inf for a block that allows a NaN."""

        def of(source: Source) -> Array:
            return for_each_block(
                lambda window: highest(read(source, window.seen(self.vocab), window)), self.vocab
            )

        maxima = _on_what_counts(of, self.source._replace(drafts=None))

        # The pass would be slow to count the drafts in every block, so their blocks are done again.
        def with_drafts_counted(source: Source) -> Array:
            if source.drafts is None:
                return maxima
            block_ids = jnp.maximum(source.drafts, 0) // BLOCK
            again = highest(read(source, self.vocab, Window(block_ids)))
            return maxima.at[jnp.arange(len(maxima))[:, None], block_ids].set(again)

        if self.source.counts is None or self.source.drafts is None:
            return maxima
        return _on_what_counts(with_drafts_counted, self.source)

    def take(
        self, block_ids: Int[Array, "rows n"], rows: Int[Array, " rows"] | None = None
    ) -> Float[Array, "rows n 128"]:
        work = partial(read, vocab=self.vocab, view=Window(block_ids, rows))
        is_little = self.source.drafts is None and block_ids.size < WORTH_A_BRANCH
        return work(self.source) if is_little else _on_what_counts(work, self.source)


def _on_what_counts(work: Callable[[Source], Array], source: Source) -> Array:
    """Reads the counts, and compares the drafts with each token, only if some row has a penalty."""
    drafts, counts = source.drafts, source.counts
    if counts is None:
        return work(source)
    sources = [source._replace(counts=None, drafts=None), source]
    route = counts.wanted.any().astype(jnp.int32)
    if drafts is not None and drafts.shape[1] > 2 * SHALLOW:
        sources.append(source._replace(drafts=drafts[:, :SHALLOW]))
        route *= 1 + (drafts[:, SHALLOW:] < 0).all().astype(jnp.int32)
    return lax.switch(route, [partial(work, each) for each in sources])
