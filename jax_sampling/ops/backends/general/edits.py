"""Writes out whole rows under a batch's masks, biases and penalties."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jax_sampling.ops.arrays.masks import allowed_logits, unpack_bitmask
from jax_sampling.ops.arrays.rows import Select, where_rows
from jax_sampling.ops.draw.batch import Batch, Edited, RowEdit, Source
from jax_sampling.ops.draw.counts import penalize, with_drafts
from jax_sampling.ops.draw.worker import RowWork, RowWorker


def edit_rows(worker: RowWorker, batch: Batch, select: Select) -> Edited:
    overflowed = jnp.zeros_like(batch.live) if batch.overflowed is None else batch.overflowed
    edited = Edited(write_source(worker, batch.source, select), select(overflowed))
    if (edits := batch.edits) is None:
        return edited

    def work(edit: RowEdit) -> RowWork:
        return RowWork(
            edit.apply, lambda: (batch.source.slots.load(edit.stored, select), select(batch.source.drafts))
        )

    def in_order(edited: Edited) -> Edited:
        for edit, wanted in zip(edits.in_order, select(edits.wanted).T, strict=True):
            with jax.named_scope(edit.name):
                edited = worker.for_wanted(wanted, work(edit), edited)
        return edited

    return worker.group(select(batch.needs_edits), in_order, edited)


def write_source(worker: RowWorker, source: Source, select: Select) -> Float[Array, "rows width"]:
    """The bitmask, the bias and the counts, in one pass."""
    vocab, counts = worker.vocab, source.counts
    # Unpacked ahead of the branches, since fused into their passes it stops them being vectorised.
    allowed = None if source.bitmask is None else unpack_bitmask(select(source.bitmask), vocab)

    def masked() -> Array:
        return allowed_logits(select(source.logits), vocab, allowed, select(source.bias))

    if counts is None:
        return masked()
    wanted = select(counts.wanted)

    def penalized() -> Array:
        logits, (strengths, tables) = masked(), source.slots.load((counts.strengths, counts.tables), select)
        if source.drafts is not None:
            tables = with_drafts(tables, vocab.ids, list(select(source.drafts).T[..., None]))
        return where_rows(wanted, penalize(list(strengths.T[..., None]), tables, logits), logits)

    return worker.either(wanted, penalized, masked)
