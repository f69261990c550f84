"""Lets the model run on arrays that a caller has split over a mesh's Explicit axes."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def specs_of(tree: Any) -> Any:
    """How each array is split over Explicit axes, which are the only ones that show while tracing."""
    return jax.tree.map(lambda array: jax.typeof(array).sharding.spec, tree)


def rows_of(array: jax.Array) -> PartitionSpec:
    return PartitionSpec(specs_of(array)[0])


def run_split[T](function: Callable[..., T], out_specs: Any, *arguments: Any) -> T:
    """Calls `function` with any Explicit axes made Auto, and splits its results as `out_specs` says.

    On Explicit axes, each gather, scatter and reshape inside would have to be told its result's sharding.
    """
    shardings = (jax.typeof(array).sharding for array in jax.tree.leaves(arguments))
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_specs)(*arguments)
