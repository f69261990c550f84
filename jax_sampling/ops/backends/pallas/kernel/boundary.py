"""The boundary between kept and dropped tokens, and how top-p moves it."""

from typing import NamedTuple

import jax.numpy as jnp

from jax_sampling.ops.arrays.order import comes_before
from jax_sampling.ops.backends.pallas.kernel.task import WIDEST, PerRow
from jax_sampling.ops.draw.cutoff import SMALLEST_TARGET

EVERY_TIE = float(WIDEST)


class Boundary(NamedTuple):
    """Keeps the tokens above `value`, and the first `ties` of those at it."""

    value: PerRow
    ties: PerRow


def compute_top_p_target(top_p: PerRow, total_mass: PerRow) -> PerRow:
    return jnp.maximum(top_p * total_mass, SMALLEST_TARGET)


def move_to_top_p(previous: Boundary, value: PerRow, missing_mass: PerRow, weight: PerRow) -> Boundary:
    """Keeps the fewest tokens at `value`, each of this `weight`, that supply `missing_mass`."""
    ties = _round_up(jnp.clip(missing_mass / weight, 1.0, EVERY_TIE))
    # Rounding may carry the nucleus past the `previous` boundary, but never brings a token back.
    applies = comes_before(value, ties, *previous)
    return Boundary(jnp.where(applies, value, previous.value), jnp.where(applies, ties, previous.ties))


def _round_up(values: PerRow) -> PerRow:
    """Mosaic GPU has no `ceil`."""
    integer_part = values.astype(jnp.int32).astype(jnp.float32)
    return jnp.where(integer_part < values, integer_part + 1, integer_part)
