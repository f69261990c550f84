"""Runs a function of some tables and a flat list of rows, whatever the rows' shape and sharding."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_sampling.ops.arrays.modes import standard_promotion
from jax_sampling.ops.arrays.varying import vary_like


@functools.partial(jax.jit, static_argnums=0)
@standard_promotion
def for_each_row(function: Callable[..., Array], tables: Any, *arrays: Array) -> Array:
    """The `arrays` have one shape, with which the result's shape starts."""

    def on_device(tables: Any, *arrays: Array) -> Array:
        flat = [array.astype(jnp.int32).ravel() for array in arrays]
        result = function(tables, *(vary_like(array, *flat) for array in flat))
        return result.reshape(arrays[0].shape + result.shape[1:])

    shardings = [jax.typeof(array).sharding for array in arrays]
    split = next((sharding for sharding in shardings if any(sharding.spec)), None)
    if split is None:
        return on_device(tables, *arrays)
    # On Explicit axes a gather must be told its sharding. Each device takes its own rows instead.
    with jax.sharding.use_abstract_mesh(split.mesh):
        tables = jax.sharding.reshard(tables, NamedSharding(split.mesh, PartitionSpec()))
        arrays = jax.sharding.reshard(arrays, split)
        specs = (PartitionSpec(), *[split.spec] * len(arrays))
        axes = frozenset(split.mesh.explicit_axes)
        return jax.shard_map(on_device, in_specs=specs, out_specs=split.spec, axis_names=axes)(
            tables, *arrays
        )


def take(table: Array, *indices: Array) -> Array:
    """Indices out of range are clipped: they belong to rows whose result is not used."""
    return table.at[indices].get(mode="clip", wrap_negative_indices=False)
