"""Which row of the state and the cache each beam lives in, and how rows follow their beams.

A beam's first child takes over its row, and the others take the rows of beams that had no child. So few rows
are copied, and none is both read and written.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, PyTree

from jax_sampling.loops import caches
from jax_sampling.loops.beams.candidates import pick
from jax_sampling.ops.arrays.varying import vary_like


@jax.vmap
def assign(parent_rows: Int[Array, " beams"], present: Bool[Array, " beams"]) -> Int[Array, " beams"]:
    """A row for each of a prompt's new beams, the absent ones included."""
    width = len(parent_rows)
    places = jnp.arange(width, dtype=jnp.int32)
    first_child = jnp.full_like(parent_rows, width).at[parent_rows].min(jnp.where(present, places, width))
    stays = first_child[parent_rows] == places
    free_rows = jnp.argsort(first_child < width, stable=True).astype(jnp.int32)
    return jnp.where(stays, parent_rows, free_rows[jnp.cumsum(~stays) - 1])


def by_row(values: Array, rows: Int[Array, "prompts beams"]) -> Array:
    """From a value for each beam to a value for each row."""
    return jax.vmap(lambda values, rows: values.at[rows].set(values))(values, rows).ravel()


def gathered(values: Array, sources: Int[Array, "prompts beams"], axis: int = 0) -> Array:
    """Each row becomes one of its own prompt's, so nothing passes between devices that split the prompts."""
    values = jnp.moveaxis(values, axis, 0)
    taken = pick(values.reshape(*sources.shape, *values.shape[1:]), sources)
    return jnp.moveaxis(taken.reshape(values.shape), 0, axis)


def reorder_cache(
    cache: PyTree, cache_axes: PyTree, sources: Int[Array, "prompts beams"], is_split: bool
) -> PyTree:
    def at_once(cache: PyTree) -> PyTree:
        return caches.map_rows(
            lambda axis, values: _split_alike(partial(gathered, axis=axis), values, sources),
            cache_axes,
            cache,
        )

    if is_split or any(map(_explicit_mesh, jax.tree.leaves(cache))):
        return at_once(cache)
    return lax.platform_dependent(cache, cpu=partial(_copy_in_turn, cache_axes, sources), default=at_once)


def _copy_in_turn(cache_axes: PyTree, sources: Int[Array, "prompts beams"], cache: PyTree) -> PyTree:
    """In place, and only the rows that change. On a CPU a gather would write the whole cache twice."""
    num_prompts, width = sources.shape
    sources = (sources + width * jnp.arange(num_prompts, dtype=jnp.int32)[:, None]).ravel()
    stays = sources == jnp.arange(len(sources))
    targets = jnp.argsort(stays).astype(jnp.int32)

    def copy_row(index: Int[Array, ""], cache: PyTree) -> PyTree:
        def copy(axis: int, values: Array) -> Array:
            row = lax.dynamic_slice_in_dim(values, sources[targets[index]], 1, axis % values.ndim)
            return lax.dynamic_update_slice_in_dim(values, row, targets[index], axis % values.ndim)

        return caches.map_rows(copy, cache_axes, cache)

    cache = caches.map_rows(lambda _, values: vary_like(values, sources), cache_axes, cache)
    return lax.fori_loop(jnp.int32(0), (~stays).sum(dtype=jnp.int32), copy_row, cache)


def _explicit_mesh(values: Array) -> Any:
    sharding = jax.typeof(values).sharding
    return sharding.mesh if any(sharding.spec) else None


def _split_alike(function: Callable[..., Array], values: Array, *others: Array) -> Array:
    """On Explicit axes each gather and reshape would have to be told its sharding, so they are made Auto."""
    mesh = next(filter(None, map(_explicit_mesh, (values, *others))), None)
    if mesh is None:
        return function(values, *others)
    spec = jax.typeof(values).sharding.spec
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=spec)(values, *others)
