"""The rows that no shortcut settles. A few at a time are written out, so the others pay nothing for them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jax_sampling.ops.arrays import tiles
from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.rows import Select, all_rows, where_rows
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.backends.general.edits import write_source
from jax_sampling.ops.draw.batch import Batch
from jax_sampling.ops.draw.kept import KeptRows
from jax_sampling.ops.draw.rules import log_weights, reaches_min_p, weights
from jax_sampling.ops.draw.status import status_of
from jax_sampling.ops.draw.top_k_top_p import searched_cutoff
from jax_sampling.ops.draw.worker import RowWorker

GROUPS = 8
"""A batch of hard rows takes about this many turns, and temporary memory is this many times less."""


def redo_in_groups[T](
    worker: RowWorker, wanted: Bool[Array, " rows"], function: Callable[[Select], T], results: T
) -> T:
    """Replaces the results of the wanted rows with what `function` gives for a group of them."""
    size = -(-len(wanted) // (GROUPS * tiles.ROWS)) * tiles.ROWS
    if size >= len(wanted):
        return worker.when(wanted, lambda results: where_rows(wanted, function(all_rows), results), results)

    def redo_next(carry: tuple[Array, T]) -> tuple[Array, T]:
        pending, results = carry
        rows = jnp.arange(len(pending), dtype=jnp.int32)
        places = (pending & (rows < rows[:, None])).sum(-1, dtype=jnp.int32)
        chosen = pending & (places < size)
        # Spare places repeat a chosen row, which adds no branch and no pass of a search.
        group = jnp.where(chosen & (places <= rows[:size, None]), rows, 0).max(-1)
        new = function(_taking(group))
        return pending & ~chosen, where_rows(chosen, _taking(places)(new), results)

    start = wanted, vary_like(results, wanted)
    with jax.named_scope("hard_rows"):
        return lax.while_loop(lambda carry: worker.any_row(carry[0]), redo_next, start)[1]


def _taking(rows: Array) -> Select:
    return lambda tree: jax.tree.map(lambda values: values.at[rows].get(mode="clip"), tree)


def search_rows(worker: RowWorker, batch: Batch, top: Float[Array, " rows"], select: Select) -> KeptRows:
    """What the general route keeps, for rows that were left only because no list was long enough."""
    logits, (rules, top, live) = (
        write_source(worker, batch.source, select),
        select((batch.rules, top, batch.live)),
    )
    kept = searched_cutoff(worker, logits, top, rules, live & rules.has_cutoff).keeps(logits, worker.vocab)
    logits = keep(logits, kept & reaches_min_p(log_weights(logits, top, rules.temperature), rules.min_p))
    return KeptRows(worker, logits, weights(logits, top, rules.temperature), status_of(top))
