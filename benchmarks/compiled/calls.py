"""A sampler's calls with arguments that are shapes alone, so that no device need exist."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_sampling as js

DRAFTS = 3
TOP_LOGPROBS = 5


class Call(NamedTuple):
    function: Any
    """Jitted."""

    arguments: tuple[Any, ...]
    logits_rows: int
    """How many rows of logits one device has a part in."""

    def compile(self) -> jax.stages.Compiled:
        return self.function.lower(*self.arguments).compile()


def logits_sharding(devices: list[Any], shape: tuple[int, int]) -> NamedSharding:
    devices = np.reshape(devices[: shape[0] * shape[1]], shape)
    return NamedSharding(Mesh(devices, ("data", "model"), (AxisType.Explicit,) * 2), P("data", "model"))


def calls(sampler: js.Sampler, rows: int, device: Any = None, dtype: str = "float32") -> dict[str, Call]:
    """`device` is that of a sampler with no `logits_sharding`."""
    width, sharding = sampler.logits_width, sampler.logits_sharding

    def shaped(shape: tuple[int, ...], dtype: Any, spec: P) -> jax.ShapeDtypeStruct:
        if sharding is None:
            return jax.ShapeDtypeStruct(
                shape, dtype, sharding=jax.sharding.make_single_device_sharding(device)
            )
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(sharding.mesh, spec))

    def wide(*positions: int) -> jax.ShapeDtypeStruct:
        return shaped((rows, *positions, width), dtype, P("data", *[None] * len(positions), "model"))

    def integers(*shape: int) -> jax.ShapeDtypeStruct:
        return shaped((rows, *shape), "int32", P("data"))

    def call(function: Callable[..., Any], *arguments: Any, positions: int = 1, **options: Any) -> Call:
        own_rows = rows // (sharding.mesh.shape["data"] if sharding else 1)
        return Call(jax.jit(function, **options), (state, *arguments), own_rows * positions)

    state = jax.tree.map(
        lambda leaf: shaped(leaf.shape, leaf.dtype, leaf.sharding.spec if sharding else P()),
        jax.eval_shape(lambda: sampler.init([], num_rows=rows)),
    )
    words, positions = -(-width // 32), DRAFTS + 1
    verify = partial(sampler.verify, max_logprobs=TOP_LOGPROBS)
    return {
        "sample": call(partial(sampler.sample, max_logprobs=TOP_LOGPROBS), wide(), integers(words)),
        "update": call(sampler.update, integers(), donate_argnums=0),
        "verify": call(
            verify,
            wide(positions),
            integers(DRAFTS),
            wide(DRAFTS),
            integers(positions, words),
            positions=positions,
        ),
    }
