"""A choice between a CPU's code and an accelerator's that traces only the one that is likely to run.

`lax.platform_dependent` traces every branch, and an unused back end would be a fifth of the time that a step
takes to compile. Here the other branch is traced only if the program is lowered for its platform.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_sampling.ops.arrays.modes import standard_promotion

type Flat = Callable[..., Sequence[Array]]


def by_platform[T](
    on_cpu: Callable[..., T], elsewhere: Callable[..., T], *operands: Any, at_once: bool = False
) -> T:
    """The functions give results of the same types.

    Unless both are traced `at_once`, they must be pure and close over no traced array. By the time of
    lowering, the caller's `with` blocks have ended, and a mesh's axes are out of scope.
    """
    if not (at_once or _is_on_a_mesh(operands)):
        expects_cpu = jax.default_backend() == "cpu"
        likely = jax.jit(on_cpu if expects_cpu else elsewhere, inline=jax.Inline.JAX_EARLY)
        other = partial(_traced_later, elsewhere if expects_cpu else on_cpu, likely.trace(*operands))
        on_cpu, elsewhere = (likely, other) if expects_cpu else (other, likely)
    return lax.platform_dependent(cpu=partial(on_cpu, *operands), default=partial(elsewhere, *operands))


def _is_on_a_mesh(operands: Any) -> bool:
    meshes = [jax.typeof(each).sharding.mesh for each in jax.tree.leaves(operands)]
    return not all(mesh.empty for mesh in (jax.sharding.get_abstract_mesh(), *meshes))


def _traced_later[T](function: Callable[..., T], like: jax.stages.Traced, *operands: Any) -> T:
    leaves, structure = jax.tree.flatten(operands)

    @standard_promotion
    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    results = _later.bind(*leaves, function=flat, results=tuple(like.jaxpr.out_avals))
    return jax.tree.unflatten(jax.tree.structure(like.out_info), results)


# It is a call of `function`. A transformation traces that, and so leaves nothing for later.
_later = Primitive("traced_later")
_later.multiple_results = True


def _call(*leaves: Array, function: Flat, results: Any) -> Sequence[Array]:
    return function(*leaves)


def _batched(
    axis_data: Any, leaves: Sequence[Array], axes: Sequence[int | None], *, function: Flat, results: Any
) -> Any:
    if all(axis is None for axis in axes):
        return _later.bind(*leaves, function=function, results=results), [None] * len(results)
    return jax.vmap(function, tuple(axes))(*leaves), [0] * len(results)


def _differentiated(leaves: Sequence[Array], tangents: Sequence[Any], *, function: Flat, results: Any) -> Any:
    moving = {place: tangent for place, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_moving(given: dict[int, Array]) -> Sequence[Array]:
        return function(*(given.get(place, leaf) for place, leaf in enumerate(leaves)))

    return jax.jvp(of_moving, [{place: leaves[place] for place in moving}], [moving])


_later.def_impl(_call)
_later.def_abstract_eval(lambda *leaves, function, results: results)
mlir.register_lowering(_later, mlir.lower_fun(_call))
batching.fancy_primitive_batchers[_later] = _batched
ad.primitive_jvps[_later] = _differentiated
