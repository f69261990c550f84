"""The search for the value at which a measure, summed from the highest value down, reaches a target.

Each step measures what lies above a pivot, and moves one of the two ends to the value that is next to it.
So the ends are values that occur, and the search is over when they meet.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_sampling.ops.backends.pallas.kernel.task import PerRow
from jax_sampling.ops.backends.pallas.tpu.reductions import MAX, MIN, SUM, Reduction, Terms
from jax_sampling.ops.backends.pallas.tpu.rows import TpuRows

NEAR = 1 / 8
MARGIN = 1 / 16
"""However wrong the guesses, each step leaves out this share of the way between the ends."""

Pass = Callable[[Terms, Sequence[Reduction], PerRow], list[PerRow]]
Measure = Callable[[Array, PerRow], Array]
"""From values and a pivot, to what those count for if they are above it."""


class Start(NamedTuple):
    """The value is from `low` to `high`. `low` can be -inf, at the cost of a step."""

    low: PerRow
    high: PerRow
    is_near_low: PerRow | bool = False
    """Then the first pivots are too. It only affects speed."""


class Ends(NamedTuple):
    low: PerRow
    high: PerRow
    """In the end, the value. If the target is out of reach, it is no higher than the first `low`."""

    above: PerRow
    """The measure above `high`, which is less than the target."""

    enough: PerRow
    """The highest pivot that had the target above it, or -inf."""

    from_low: PerRow
    """The measure above `enough`, or 0."""

    share: PerRow
    """How far from `low` to `high` the value is guessed to lie."""


def over(rows: TpuRows, values: Array) -> Pass:
    """For values that are in hand."""
    return lambda terms, reductions, _: list(map(rows.reduce, terms(values), reductions))


def search(
    name: str,
    rows: TpuRows,
    one_pass: Pass,
    measure: Measure,
    target: PerRow,
    start: Start,
    wanted: PerRow,
) -> Ends:
    def is_open(ends: Ends) -> PerRow:
        return wanted & (ends.low < ends.high)

    def narrow(ends: Ends) -> Ends:
        pivot = _pivot(ends)
        total, next_up, next_down = one_pass(
            lambda values: _sides(values, measure(values, pivot), pivot), [SUM, MIN, MAX], is_open(ends)
        )
        counts, reached = wanted & (pivot >= ends.low) & (pivot < ends.high), total >= target
        raised = ends._replace(low=next_up, enough=pivot, from_low=total)
        moved = _where(reached, raised, ends._replace(high=next_down, above=total))
        ends = _where(counts, moved, ends)
        return ends._replace(share=_guess(ends, target))

    zero = jnp.zeros_like(target)
    share = jnp.where(start.is_near_low, NEAR, zero + 0.5)
    with jax.named_scope(name):
        first = Ends(start.low, start.high, zero, zero - jnp.inf, zero, share)
        return lax.while_loop(lambda ends: rows.any(is_open(ends)), narrow, first)


def _guess(ends: Ends, target: PerRow) -> PerRow:
    """On the line between the ends, once both have been measured. It only affects speed."""
    on_line = jnp.clip((ends.from_low - target) / (ends.from_low - ends.above), MARGIN, 1 - MARGIN)
    return jnp.where((ends.from_low > 0) & (ends.above > 0), on_line, jnp.minimum(2 * ends.share, 0.5))


def _pivot(ends: Ends) -> PerRow:
    """It is at least `low` and under `high`, so that either outcome leaves out a value."""
    pivot = ends.low * (1 - ends.share) + ends.high * ends.share
    return jnp.where((pivot >= ends.low) & (pivot < ends.high), pivot, ends.low)


def _where(condition: PerRow, if_true: Ends, if_false: Ends) -> Ends:
    return jax.tree.map(
        lambda new, old: old if new is old else jnp.where(condition, new, old), if_true, if_false
    )


def _sides(values: Array, measures: Array, pivot: PerRow) -> list[Array]:
    is_above = values > pivot
    return [
        jnp.where(is_above, measures, 0.0),
        jnp.where(is_above, values, jnp.inf),
        jnp.where(is_above, -jnp.inf, values),
    ]
