"""Keeps loops and branches well typed inside a caller's `shard_map`."""

from typing import Any

import jax
from jax import lax


def varying_axes(value: Any) -> frozenset[str]:
    return jax.typeof(value).manual_axis_type.varying


def vary_like[T](tree: T, *others: Any, but: tuple[str, ...] = ()) -> T:
    """Marks `tree` as differing between devices wherever `others` do. It computes nothing.

    JAX wants a loop's carry, and all branches of a `cond`, marked alike. Elsewhere this does nothing.
    """
    axes = frozenset[str]().union(*map(varying_axes, jax.tree.leaves(others))).difference(but)
    if not axes:
        return tree
    return jax.tree.map(lambda value: lax.pcast(value, tuple(axes - varying_axes(value)), to="varying"), tree)


def vary_at_most_like[T](tree: T, other: Any) -> T:
    """Unmarks the axes of one device along which `other` is not marked. Nothing can differ along those.

    On an Auto mesh JAX leaves such axes out of a state's specs, which its successor must still fit.
    """

    def unmark(value: Any) -> Any:
        axes = tuple(axis for axis in varying_axes(value) - varying_axes(other) if lax.axis_size(axis) == 1)
        return lax.psum(value, axes).astype(value.dtype) if axes else value

    return jax.tree.map(unmark, tree)
