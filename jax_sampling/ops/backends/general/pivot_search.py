"""The accelerators' search for the value at which a measure, summed from the top, reaches a target.

Each row holds that value between two ends. A pass measures the tokens above several pivots at once, and
the two pivots around the target become the new ends. It stops when one value is left between them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.one_pass import in_one_pass
from jax_sampling.ops.arrays.order import from_ordinal, to_ordinal
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import BLOCK, LAST_ID, Vocab

PIVOTS = 7
"""For each float32 that is read, about as much arithmetic as a TPU or GPU has time for."""

FIRST_REACH = 16
"""How far below the top the first pivots lie. Later ones reach further. It only affects speed."""

PATIENCE = 10
"""After this many passes the pivots part the floats' bits, not their values. That bounds the worst case."""

type Blocks = Float[Array, "rows blocks 128"]


class Boundary(NamedTuple):
    """Tokens above `value` measure `above`, less than the target. With those at `value`, they reach it."""

    value: Float[Array, " rows"]
    above: Float[Array, " rows"]


class _Ends(NamedTuple):
    """The value is above `low`, and from `least` to `high`. Loops carry them as one array."""

    low: Float[Array, " rows"]
    least: Float[Array, " rows"]
    high: Float[Array, " rows"]
    above: Float[Array, " rows"]
    passes: Float[Array, " rows"]
    is_open: Float[Array, " rows"]
    """1 while there may be more than one value between the ends."""


def find_boundary(
    scores: Blocks,
    measure: Callable[[Blocks], Array],
    target: Float[Array, " rows"],
    top: Float[Array, " rows"],
    wanted: Bool[Array, " rows"],
    vocab: Vocab,
    any_row: Callable[[Bool[Array, " rows"]], Bool[Array, ""]],
) -> Boundary:
    """No score is above `top`. If the target is never reached, the value is at most the lowest score."""

    def narrow(packed: Float[Array, "6 rows"]) -> Float[Array, "6 rows"]:
        ends = _Ends(*packed)
        pivots = list(_pivots(ends))
        # Since these change with each pass, XLA cannot write their measure out ahead of the loop.
        running = keep(scores, scores > ends.low[:, None, None])
        masses, at_most_high = measure(running), running <= ends.high[:, None, None]
        *sums, most, least = in_one_pass(
            sums=[jnp.where(running > pivot[:, None, None], masses, 0) for pivot in pivots],
            maxima=[keep(running, at_most_high)],
            minima=[jnp.where(running > -jnp.inf, running, jnp.inf)],
        )
        # The order of the sums is fixed, so even rounded they never grow with the pivot.
        *sums, most, least = in_one_pass(sums=sums, maxima=[most], minima=[least])
        measures, (most, least) = (
            vocab.sum_shards(jnp.stack(sums)),
            vocab.max_shards(jnp.stack([most, -least])),
        )
        least, new = -least, ends._replace(passes=ends.passes + 1)
        for pivot, own in zip(pivots, measures, strict=True):
            lowers, raises = (own < target) & (pivot < new.high), (own >= target) & (pivot > new.low)
            new = new._replace(
                low=jnp.where(raises, pivot, new.low),
                high=jnp.where(lowers, pivot, new.high),
                above=jnp.where(lowers, own, new.above),
            )
        high = jnp.where(least <= most, jnp.minimum(new.high, most), new.high)
        new = new._replace(least=jnp.maximum(new.low, least), high=high)
        return jnp.stack(new._replace(is_open=ends.is_open * ((least < most) & (new.least < high))))

    lowest, zeros = jnp.full_like(top, -jnp.inf), jnp.zeros_like(top)
    start = vary_like(jnp.stack(_Ends(lowest, lowest, top, zeros, zeros, zeros + wanted)), target)
    with jax.named_scope("pivot_search"):
        ends = _Ends(*lax.while_loop(lambda packed: any_row(_Ends(*packed).is_open > 0), narrow, start))
    return Boundary(ends.high, ends.above)


def _pivots(ends: _Ends) -> Float[Array, "pivots rows"]:
    steps = jnp.arange(PIVOTS, dtype=jnp.uint32)[:, None]
    reach = jnp.minimum(ends.high - ends.least, FIRST_REACH * jnp.exp2(3 * ends.passes))
    by_value = ends.high - reach * ((steps + 1).astype(jnp.float32) / (PIVOTS + 1))
    first, last = to_ordinal(ends.least), to_ordinal(ends.high)
    return jnp.where(ends.passes < PATIENCE, by_value, from_ordinal(first + (last - first) // PIVOTS * steps))


def last_of_ties(
    scores: Blocks, value: Float[Array, " rows"], count: Float[Array, " rows"], vocab: Vocab
) -> Int[Array, " rows"]:
    """The id of the `count`-th token at `value`, or `LAST_ID`. It goes by shard, by block and by token."""
    ties = (scores == value[:, None, None]).sum(-1, dtype=jnp.float32)
    if vocab.axes:
        by_shard = vocab.join_shards(ties.sum(-1, keepdims=True))
        count -= jnp.where(jnp.arange(by_shard.shape[-1]) < lax.axis_index(vocab.axes), by_shard, 0).sum(-1)
    passed = jnp.cumsum(ties, -1) < count[:, None]
    block, earlier = in_one_pass(sums=[passed, jnp.where(passed, ties, 0)])
    block = block.astype(jnp.int32)
    is_tie = jnp.take_along_axis(scores, block[:, None, None], 1, mode="clip") == value[:, None, None]
    so_far = (is_tie & jnp.tri(BLOCK, dtype=bool)).sum(-1, dtype=jnp.float32)
    lane = (so_far < (count - earlier)[:, None]).sum(-1, dtype=jnp.int32)
    return vocab.min_shards(jnp.where(block < ties.shape[-1], vocab.first_id + block * BLOCK + lane, LAST_ID))
