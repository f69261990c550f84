"""A model's cache as a loop sees it: any pytree, with `cache_axes` to say where its rows are."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Bool, PyTree

from jax_sampling._util import checks


def map_rows(function: Callable[..., Array], cache_axes: PyTree, cache: PyTree, *others: PyTree) -> PyTree:
    """Calls `function(axis, array, *others)` for each array with a row axis, and keeps the rest as it is."""

    def is_none(axis: Any) -> bool:
        return axis is None

    def map_part(axis: int | None, part: PyTree, *other_parts: PyTree) -> PyTree:
        if axis is None:
            return part
        return jax.tree.map(lambda *arrays: function(axis, *arrays), part, *other_parts)

    try:
        jax.tree.map(lambda axis, part: None, cache_axes, cache, is_leaf=is_none)
    except ValueError as error:
        raise ValueError(
            f"cache_axes must be an axis, or a prefix of the cache's {jax.tree.structure(cache)}, "
            f"got {cache_axes!r}"
        ) from error
    return jax.tree.map(map_part, cache_axes, cache, *others, is_leaf=is_none)


def row_axis(values: Any, axis: int, num_rows: int) -> int:
    """`axis`, counted from the front, if `values` has its rows there."""
    shape, axis = jnp.shape(values), checks.integer("each of cache_axes", axis, -64, 64)
    if not -len(shape) <= axis < len(shape) or shape[axis] != num_rows:
        raise ValueError(
            f"each cache array must have {num_rows} rows on axis {axis}, "
            f"got shape {shape}; say where its rows are with cache_axes"
        )
    return axis % len(shape)


def repeat_rows(values: Array, n: int, axis: int = 0) -> Array:
    """Each row `n` times, side by side. Unlike `jnp.repeat`, this works along an Explicit mesh axis."""
    values = jnp.asarray(values)
    if n == 1:
        return values
    axis %= values.ndim
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    copies = jnp.broadcast_to(jnp.expand_dims(values, axis + 1), (*before, values.shape[axis], n, *after))
    return copies.reshape(*before, values.shape[axis] * n, *after)


def repeat_cache(cache: PyTree, cache_axes: PyTree, num_prompts: int, n: int) -> PyTree:
    return map_rows(
        lambda axis, values: repeat_rows(values, n, row_axis(values, axis, num_prompts)), cache_axes, cache
    )


def hold_rows(moving: Bool[Array, " rows"], new: PyTree, old: PyTree, cache_axes: PyTree) -> PyTree:
    """The new cache, with the old entries of the rows that are not moving."""

    def choose(axis: int, new: Array, old: Array) -> Array:
        axis = row_axis(new, axis, len(moving))
        flags = _split_like(moving, new, axis)
        return jnp.where(jnp.expand_dims(flags, [i for i in range(new.ndim) if i != axis]), new, old)

    return map_rows(choose, cache_axes, new, old)


def _split_like(flags: Bool[Array, " rows"], values: Array, axis: int) -> Bool[Array, " rows"]:
    """On Explicit axes, the tokens may be split by row where a cache array is not, or the other way round."""
    given, wanted = jax.typeof(flags).sharding, jax.typeof(values).sharding
    if given.spec[0] == wanted.spec[axis]:
        return flags
    mesh = given.mesh if wanted.mesh.empty else wanted.mesh
    return jax.reshard(flags, NamedSharding(mesh, PartitionSpec(wanted.spec[axis])))


def check_unchanged(new: PyTree, old: PyTree) -> None:
    """A loop would refuse these too, but in terms of its own carry."""
    wanted = "step must return a cache like the one that it got"
    structures: list[Any] = [jax.tree.structure(old), jax.tree.structure(new)]
    if structures[0] != structures[1]:
        raise TypeError(f"{wanted}: {structures[0]} became {structures[1]}")
    for (path, before), after in zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True):
        was, now = jax.typeof(before), jax.typeof(after)
        if was.shape != now.shape or (was.dtype != now.dtype and not was.weak_type):
            raise TypeError(f"{wanted}: cache{jax.tree_util.keystr(path)} was {was}, and became {now}")
