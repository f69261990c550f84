"""The CPU's draw: all rows together where a few blocks settle them, and the rest one at a time."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_sampling.ops.arrays.one_pass import highest
from jax_sampling.ops.arrays.rows import Select, redo_rows, select_row
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import BLOCK, blocks, num_blocks, take_blocks
from jax_sampling.ops.backends.cpu.lazy_logits import LazyLogits
from jax_sampling.ops.backends.cpu.quick_race import is_promising, quick_race
from jax_sampling.ops.backends.cpu.whole_row import Progress, draw_whole_row
from jax_sampling.ops.backends.general.edits import edit_rows
from jax_sampling.ops.draw.batch import Batch, Draw
from jax_sampling.ops.draw.shortlist import SHORT, BestBlocks, Shortlist, decided_by_top, draw_listed, first_k
from jax_sampling.ops.draw.status import status_of
from jax_sampling.ops.draw.survivors import Survivors
from jax_sampling.ops.draw.worker import RowWorker

THREADS = 2
"""The parts into which a batch's `top_k` is split, so that they run side by side. Each is compiled."""


def draw(worker: RowWorker, batch: Batch) -> Draw:
    """The rows that need no edit try together. The others, and those that this leaves unproven, go one
    at a time: by a shortlist if that is enough, and otherwise by the whole row."""
    lazy, rules = LazyLogits(batch.source, worker.vocab), batch.rules
    is_lazy, is_short = batch.live & ~batch.needs_edits, decided_by_top(rules, SHORT)
    unseen = jnp.zeros((len(is_lazy), num_blocks(worker.vocab.width)), jnp.float32)
    maxima = lax.cond(is_lazy.any(), lazy.maxima, lambda: vary_like(unseen, batch.source.logits))
    top = highest(maxima)
    together = Draw(_draw_together(batch, lazy, is_lazy & jnp.isfinite(top), maxima, top), status_of(top))

    def draw_row(row: Int[Array, ""]) -> Draw:
        select = select_row(row)

        def read_lazily() -> tuple[Draw, BestBlocks]:
            return select(together), BestBlocks.of(partial(lazy.take, rows=row[None]), select(maxima), SHORT)

        # Both ways to the best blocks end in one shortlist, so that it is compiled once.
        own, best = lax.cond(
            select(is_lazy & is_short)[0], read_lazily, partial(_edit_row, worker, batch, maxima, select)
        )
        token_ids = lax.cond(
            select(is_short)[0],
            lambda: draw_listed(best.shortlist(SHORT, worker.vocab), *select((rules, batch.keys))),
            lambda: own.token_ids,
        )
        return Draw(token_ids, own.status)

    unproven = jnp.isfinite(top) & (together.token_ids < 0)
    return redo_rows(batch.live & (~is_lazy | unproven), draw_row, together)


def shortlists(worker: RowWorker, batch: Batch) -> tuple[Shortlist, Int[Array, " rows"]]:
    """The first `SHORT` tokens of each live row, and its status."""
    lazy = LazyLogits(batch.source, worker.vocab)
    maxima = lazy.maxima()
    unedited = BestBlocks.of(lazy.take, maxima, SHORT, THREADS), status_of(maxima.max(-1))

    def edit_row(row: Int[Array, ""]) -> tuple[BestBlocks, Array]:
        logits, own, status = _edited(worker, batch, maxima, select_row(row))
        return BestBlocks.of(partial(take_blocks, logits), own, SHORT), status

    best, status = redo_rows(batch.live & batch.needs_edits, edit_row, unedited)
    return best.shortlist(SHORT, worker.vocab, THREADS), status


def _draw_together(
    batch: Batch,
    lazy: LazyLogits,
    wanted: Bool[Array, " rows"],
    maxima: Float[Array, "rows blocks"],
    top: Float[Array, " rows"],
) -> Int[Array, " rows"]:
    """Each wanted row's token, or -1 where it is not proven."""
    rules = batch.rules

    def greedy() -> Array:
        block_ids = first_k(maxima, 1)[1]
        return block_ids[:, 0] * BLOCK + first_k(lazy.take(block_ids)[:, 0], 1)[1][:, 0]

    def quick() -> Array:
        return quick_race(lazy.take, maxima, top, rules, batch.keys, THREADS)

    all_greedy = (~wanted | decided_by_top(rules, 1)).all()
    # A row costs about four times as much on its own.
    worth_racing = 4 * (wanted & is_promising(maxima, top, rules)).sum() > len(wanted)
    route = jnp.where(all_greedy, 0, jnp.where(worth_racing, 1, 2))
    token_ids = lax.switch(route, [greedy, quick, lambda: jnp.full_like(rules.top_k, -1)])
    return jnp.where(wanted, token_ids, -1)


def _edit_row(
    worker: RowWorker, batch: Batch, lazy_maxima: Float[Array, "rows blocks"], select: Select
) -> tuple[Draw, BestBlocks]:
    """A row's status, and its best blocks if a shortlist decides it, or else its token."""
    logits, maxima, status = _edited(worker, batch, lazy_maxima, select)
    rules, keys = select((batch.rules, batch.keys))
    top, count = highest(maxima), min(SHORT, maxima.shape[-1])
    best = vary_like(
        BestBlocks(jnp.zeros((1, count * BLOCK), jnp.float32), jnp.full((1, count), -1, jnp.int32)), logits
    )
    if batch.edits is not None:  # Otherwise every row that a shortlist decides is read lazily.
        best = lax.cond(
            decided_by_top(rules, SHORT)[0],
            lambda best: BestBlocks.of(partial(take_blocks, logits), maxima, SHORT),
            lambda best: best,
            best,
        )
    # The row is carried, so that truncation can work on it in place. It waits for `best`, which reads it.
    whole_row = partial(draw_whole_row, worker, rules=rules, keys=keys)
    start = Progress(Survivors(logits, top), jnp.full_like(rules.top_k, -1))
    progress = worker.when((best.block_ids[:, 0] < 0) & jnp.isfinite(top), whole_row, start)
    return Draw(progress.token_ids, status), best


def _edited(
    worker: RowWorker, batch: Batch, lazy_maxima: Float[Array, "rows blocks"], select: Select
) -> tuple[Float[Array, "1 width"], Float[Array, "1 blocks"], Int[Array, " 1"]]:
    """A row after every edit, with its block maxima and its status."""
    logits, overflowed = edit_rows(worker, batch, select)
    maxima, counts = select(lazy_maxima), batch.source.counts
    if counts is not None or batch.edits is not None:
        # A search needs the row's very top, and a penalty may round otherwise in another kernel.
        may_differ = batch.needs_edits if counts is None else batch.needs_edits | counts.wanted
        maxima = lax.cond(
            select(may_differ)[0], lambda _: highest(blocks(logits, -jnp.inf)), lambda same: same, maxima
        )
    return logits, maxima, status_of(highest(maxima), overflowed)
