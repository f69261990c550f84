"""Operations on trees of arrays that share a leading row axis. An empty row is all zeros."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jax_sampling.ops.arrays.varying import vary_like

type Select = Callable[[Any], Any]
"""Takes from a tree of a batch's arrays the rows that are being worked on, and keeps their row axis."""


def all_rows[T](tree: T) -> T:
    return tree


def where_rows[T](condition: Bool[Array, "*rows"], if_true: T, if_false: T) -> T:
    def choose(first: Array, second: Array) -> Array:
        return jnp.where(
            condition.reshape(condition.shape + (1,) * (second.ndim - condition.ndim)), first, second
        )

    return jax.tree.map(choose, if_true, if_false)


def zero_rows[T](kept: Bool[Array, " rows"], tree: T) -> T:
    return where_rows(kept, tree, jax.tree.map(jnp.zeros_like, tree))


def take_rows[T](tree: T, indices: Int[Array, " new_rows"]) -> T:
    """An index outside the rows gives an empty row."""
    return jax.tree.map(
        lambda rows: rows.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False), tree
    )


def put_rows[T](tree: T, indices: Int[Array, " new_rows"], new: T) -> T:
    """An index outside the rows is skipped."""
    return jax.tree.map(
        lambda rows, new_rows: rows.at[indices].set(new_rows, mode="drop", wrap_negative_indices=False),
        tree,
        new,
    )


def concatenate_rows[T](first: T, second: T) -> T:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), first, second)


def redo_rows[T](wanted: Bool[Array, " rows"], function: Callable[[Int[Array, ""]], T], results: T) -> T:
    """Replaces the results of each wanted row, in turn, with what `function` gives for its index."""

    def redo_next(carry: tuple[Array, T]) -> tuple[Array, T]:
        pending, results = carry
        row = pending.argmax()
        put = partial(lax.dynamic_update_slice_in_dim, start_index=row, axis=0, allow_negative_indices=False)
        return pending & (jnp.arange(len(pending)) != row), jax.tree.map(put, results, function(row))

    start = wanted, vary_like(results, wanted)
    if len(wanted) == 1:  # XLA would hoist the only row's work out of a loop, to where it always runs.
        return lax.cond(wanted[0], redo_next, lambda carry: carry, start)[1]
    return lax.while_loop(lambda carry: carry[0].any(), redo_next, start)[1]


def select_row(row: Int[Array, ""]) -> Select:
    return partial(
        jax.tree.map, lambda values: lax.dynamic_slice_in_dim(values, row, 1, allow_negative_indices=False)
    )
