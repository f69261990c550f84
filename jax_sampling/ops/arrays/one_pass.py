"""Several reductions in one pass, whatever the compiler would fuse by itself.

XLA's CPU backend writes out whatever feeds a plain reduction, and then reads it again. A reduction with
several results is instead fused with its inputs, and vectorised. It stays one only while two are used.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jax_sampling.ops.arrays.modes import standard_promotion
from jax_sampling.ops.arrays.order import from_ordinal, to_ordinal

type Terms = list[Array]


def in_one_pass(
    sums: Sequence[Array] = (), maxima: Sequence[Array] = (), minima: Sequence[Array] = ()
) -> list[Array]:
    """Over the last axis, in float32 and in the order of the arguments. Booleans are counted."""
    return _reduce(list(sums), list(maxima), list(minima))


@jax.custom_jvp
def _reduce(sums: Terms, maxima: Terms, minima: Terms) -> Terms:
    # Beside a sum of floats, only a maximum of integers is vectorised. A NaN lies beyond either infinity.
    terms = [(lax.add, 0, each.astype(jnp.int32) if each.dtype == bool else each) for each in sums]
    terms += [(lax.max, 0, to_ordinal(each)) for each in maxima]
    terms += [(lax.min, 2**32 - 1, to_ordinal(each)) for each in minima]
    # JAX keeps the lambda, so it must hold no array.
    operations = [operation for operation, *_ in terms]
    results = lax.reduce(
        [values for *_, values in terms],
        [np.asarray(start, values.dtype) for _, start, values in terms],
        lambda left, right: [each(a, b) for each, a, b in zip(operations, left, right, strict=True)],
        [terms[0][2].ndim - 1],
    )
    count = len(sums)
    return [*(each.astype(jnp.float32) for each in results[:count]), *map(from_ordinal, results[count:])]


@_reduce.defjvp
@standard_promotion
def _reduce_jvp(terms: tuple[Terms, ...], tangents: tuple[Terms, ...]) -> tuple[Terms, Terms]:
    """JAX cannot differentiate a reduction that holds integers, so the tangents come from plain ones."""

    def plainly(sums: Terms, maxima: Terms, minima: Terms) -> Terms:
        added = [each.sum(-1, dtype=jnp.float32) for each in sums]
        return [*added, *(each.max(-1) for each in maxima), *(each.min(-1) for each in minima)]

    return _reduce(*terms), jax.jvp(plainly, terms, tangents)[1]


def sum_and_count(
    values: Float[Array, "... n"], counted: Bool[Array, "... n"]
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The sum depends on the count, so that they stay one pass even if the caller drops the count."""
    total, count = in_one_pass(sums=[values, counted])
    return jnp.where(count < 0, jnp.nan, total), count


def highest(values: Float[Array, "... n"]) -> Float[Array, "..."]:
    """The maximum, or +inf if there is a NaN."""
    most, least = in_one_pass(maxima=[values], minima=[values])
    return lax.optimization_barrier(jnp.where(jnp.isnan(most) | jnp.isnan(least), jnp.inf, most))
