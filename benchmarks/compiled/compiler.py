"""Compiles a program for an absent chip, with its control flow marked, and keeps what the compiler says."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh, NamedSharding

from benchmarks.compiled.chips import CHIPS, absent_devices
from benchmarks.compiled.programs import Step
from benchmarks.compiled.route import Route, marked, recorder
from benchmarks.compiled.thunks import Thunk, read_thunks


class Compiled(NamedTuple):
    text: str
    thunks: list[Thunk] | None
    """On a GPU."""

    temporary_bytes: int


def compile_for(chip: str, step: Step) -> Compiled:
    devices, platform = absent_devices(chip), CHIPS[chip].platform
    shapes = jax.tree.map(lambda array: _moved(array, devices), step.arguments)
    program = marked(trace(step.function(devices), shapes), platform)
    lowered = jax.jit(program).lower(*jax.tree.leaves(shapes))
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile({"xla_dump_to": folder} if platform == "cuda" else None)
        thunks = _dumped_thunks(Path(folder)) if platform == "cuda" else None
    return Compiled(compiled.as_text(), thunks, compiled.memory_analysis().temp_size_in_bytes)


def recorder_for(chip: str, step: Step) -> Callable[[Step], Route]:
    """It takes any step of the same variant."""
    record = recorder(trace(step.function(jax.devices()), step.arguments), CHIPS[chip].platform)
    return lambda step: record(*jax.tree.leaves(step.arguments))


def _dumped_thunks(folder: Path) -> list[Thunk]:
    # The passes make the command buffers, and dump a sequence of their own only if they changed it.
    changed = list(folder.glob("*.thunk_sequence_after_thunk_passes.txt"))
    (sequence,) = changed or folder.glob("*.thunk_sequence.txt")
    (metadata,) = folder.glob("*.thunk_metadata.txt")
    return read_thunks(sequence.read_text(), metadata.read_text())


def trace(function: Callable[..., Any], arguments: tuple[Any, ...]) -> ClosedJaxpr:
    return jax.jit(function).trace(*arguments).jaxpr


def _moved(array: Any, devices: list[Any]) -> jax.ShapeDtypeStruct:
    sharding = getattr(array, "sharding", None)
    if isinstance(sharding, NamedSharding):
        mesh = sharding.mesh
        mesh = Mesh([devices[: mesh.size]], mesh.axis_names, mesh.axis_types)
        sharding = NamedSharding(mesh, sharding.spec)
    else:
        sharding = jax.sharding.make_single_device_sharding(devices[0])
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
