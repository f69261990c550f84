"""Reader: a batch's logits under its bitmask, bias and counts, of which only summaries are written out."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_sampling.ops.arrays.masks import nan_to_inf
from jax_sampling.ops.backends.xla.views import AllBlocks, ChosenBlocks
from jax_sampling.ops.draw.batch import Source
from jax_sampling.ops.draw.views import View, read
from jax_sampling.ops.draw.worker import RowWorker

type Look[T] = Callable[[Float[Array, "... 128"], View], T]
"""From some logits, and the view that they are in, to what is wanted of them."""


def _as_they_are(logits: Float[Array, "... 128"], view: View) -> Float[Array, "... 128"]:
    return logits


@dataclasses.dataclass(frozen=True)
class Reader:
    source: Source
    worker: RowWorker
    penalizes: Bool[Array, ""] | None = None
    """Whether any row wants the source's counts. If none does, they are not read."""

    adjust: Look = _as_they_are
    """A further change of each token by itself."""

    @classmethod
    def of(cls, source: Source, worker: RowWorker) -> "Reader":
        return cls(source, worker, None if source.counts is None else worker.any_row(source.counts.wanted))

    def summarize[T](self, reduce: Look[T]) -> T:
        """One pass. `reduce` sums up each block, and its results come back as `[rows, blocks]`."""
        num_rows = len(self.source.logits)
        view = AllBlocks.of(num_rows, self.worker.vocab.width, self.source.bitmask is not None)

        def one_pass(source: Source) -> T:
            results = jax.tree.map(lambda each: each.reshape(num_rows, -1), self._look(reduce, view, source))
            # Without a barrier, XLA would take a maximum or sum of the results from the whole rows again.
            return lax.optimization_barrier(results)

        return self._with_counts_if_wanted(one_pass)

    def take[T](self, block_ids: Int[Array, "rows n"], look: Look[T] = _as_they_are) -> T:  # type: ignore[assignment]
        """Some blocks of each row, `[rows, n, 128]`, or what `look` makes of them."""
        return self._with_counts_if_wanted(partial(self._look, look, ChosenBlocks(block_ids)))

    def _look[T](self, look: Look[T], view: View, source: Source) -> T:
        return look(self.adjust(nan_to_inf(read(source, self.worker.vocab, view)), view), view)

    def _with_counts_if_wanted[T](self, function: Callable[[Source], T]) -> T:
        unpenalized = partial(function, self.source._replace(counts=None))
        if self.penalizes is None:
            return unpenalized()
        return lax.cond(self.penalizes, partial(function, self.source), unpenalized)
