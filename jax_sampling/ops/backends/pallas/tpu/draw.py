"""From the summary of the rows in hand to their tokens: the cut, and then the race of `draw/race.py`."""

import jax.numpy as jnp
from jax import Array

from jax_sampling.ops.arrays.order import comes_up_to
from jax_sampling.ops.arrays.vocab import BLOCK, MAX_WIDTH
from jax_sampling.ops.backends.pallas.kernel.noise import exponential
from jax_sampling.ops.backends.pallas.kernel.task import Drawn, PerRow, Settings, Summary
from jax_sampling.ops.backends.pallas.tpu.cut import Cut
from jax_sampling.ops.backends.pallas.tpu.reductions import MAX, MIN, SUM
from jax_sampling.ops.backends.pallas.tpu.rows import TpuRows
from jax_sampling.ops.backends.pallas.tpu.ties import settle_ties
from jax_sampling.ops.draw.noise import Stream


def draw(rows: TpuRows, summary: Summary, settings: Settings) -> Drawn:
    top = rows.reduce(summary.maxima, MAX)
    cut = Cut(rows, settings, top, wanted=(settings.live > 0) & (jnp.abs(top) < jnp.inf))
    masses = summary.masses * cut.weights(summary.maxima)

    listed, boundary = cut.find(summary.maxima, masses)
    above, counts = listed.sums_by_block(lambda logits: cut.around(boundary.value, logits))
    ties = settle_ties(rows, listed, boundary, counts, cut.has_top_k | cut.has_top_p)
    masses = jnp.where(cut.truncates, above + ties.counts * cut.weights(boundary.value), masses)
    block_ids = jnp.where(cut.truncates, listed.block_ids, rows.block_ids)
    places = jnp.where(cut.truncates, listed.places, rows.block_ids)

    speeds = masses / exponential(settings, Stream.DRAW, block_ids)
    place, block_id = _of_fastest(rows, speeds, cut.wanted, places, block_ids)
    logits, token_ids = listed.take(place), block_id * BLOCK + rows.lanes
    weights = jnp.where(
        comes_up_to(logits, token_ids, boundary.value, ties.last_id), cut.weights(logits), 0.0
    )
    speeds = weights / exponential(settings, Stream.DRAW + 1, token_ids)
    (token_id,) = _of_fastest(rows, speeds, cut.wanted, token_ids)
    token_id, last_id = token_id.astype(jnp.float32), ties.last_id.astype(jnp.float32)
    return Drawn(token_id, top, rows.reduce(masses, SUM), boundary.value, last_id)


def _of_fastest(rows: TpuRows, speeds: Array, wanted: PerRow, *labels: Array) -> list[PerRow]:
    """The winner's own in each array of labels. A row that is not wanted gets 0, which is safe to read."""
    is_fastest = speeds == rows.reduce(speeds, MAX)
    least = (rows.reduce(jnp.where(is_fastest, each, MAX_WIDTH).astype(jnp.float32), MIN) for each in labels)
    return [jnp.where(wanted & (each < MAX_WIDTH), each, 0.0).astype(jnp.int32) for each in least]
