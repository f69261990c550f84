"""A kernel and its launch configuration, which can be compiled for a GPU or interpreted on a CPU."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import ClosedJaxpr
from jaxtyping import PyTree

from jax_sampling.ops.backends.pallas.gpu.simt.interpreter import CtaCounts, Interpreter
from jax_sampling.ops.backends.pallas.gpu.simt.memory import KernelError, Memory, SharedMemory

WARPGROUP_SIZE = 128

_INTERPRETED_THREAD_COUNT = 2**16
"""CTAs are interpreted in groups of this many threads."""

_recordings: list[list[CtaCounts]] = []


@contextlib.contextmanager
def record_counts() -> Iterator[list[CtaCounts]]:
    """Yields a list, which gets the counts of each kernel that is interpreted within the block."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    body: Callable[..., None]
    """The program of one thread: `body(cta_index, inputs, outputs, shared)`, on trees of refs."""

    cta_count: int
    thread_count: int
    output_types: PyTree[jax.ShapeDtypeStruct]
    shared_types: PyTree[jax.ShapeDtypeStruct] = ()
    dependent_input_count: int = 0
    """The number of trailing inputs that come from a kernel which may still be running at launch."""

    def launch(self, inputs: PyTree[jax.Array], *, interpret: bool) -> PyTree[jax.Array]:
        arrays, output_types = jax.tree.leaves(inputs), jax.tree.leaves(self.output_types)
        types = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), inputs)
        if interpret:
            # It is traced when it first runs, which in a GPU's program is never.
            get_jaxpr = functools.cache(functools.partial(self.trace, types))

            def run_callback(context: Any, outputs: list[Any], *buffers: Any) -> None:
                self.interpret(get_jaxpr(), types, [*map(np.asarray, buffers)], [*map(np.asarray, outputs)])

            outputs = buffer_callback(run_callback, output_types, vmap_method="sequential")(*arrays)
        else:
            outputs = plgpu.kernel(
                lambda *refs: self._call_body(types, lax.axis_index("cta"), *refs),
                out_type=output_types,
                scratch_types=[
                    plgpu.SMEM(each.shape, each.dtype) for each in jax.tree.leaves(self.shared_types)
                ],
                grid=(self.cta_count,),
                grid_names=("cta",),
                num_threads=self.thread_count // WARPGROUP_SIZE,
                thread_name="warpgroup",
                compiler_params=plgpu.CompilerParams(
                    lowering_semantics=plgpu.LoweringSemantics.Lane,
                    unsafe_no_auto_barriers=True,
                    approx_math=True,
                ),
                kernel_name=self.name,
            )(*arrays)
        return jax.tree.unflatten(jax.tree.structure(self.output_types), outputs)

    def trace(self, input_types: PyTree[jax.ShapeDtypeStruct]) -> ClosedJaxpr:
        def call_body(cta_index: jax.Array, *arrays: jax.Array) -> None:
            self._call_body(input_types, cta_index, *map(jax.new_ref, arrays))

        types = jax.tree.leaves((input_types, self.output_types, self.shared_types))
        return jax.make_jaxpr(call_body)(jax.ShapeDtypeStruct((), np.int32), *types)

    @np.errstate(all="ignore")
    def interpret(
        self,
        jaxpr: ClosedJaxpr,
        input_types: PyTree[jax.ShapeDtypeStruct],
        inputs: list[np.ndarray],
        outputs: list[np.ndarray],
    ) -> None:
        """Fills `outputs`, or raises `KernelError`."""
        input_names, output_names = (
            _get_names("inputs", input_types),
            _get_names("outputs", self.output_types),
        )
        first_dependent = len(inputs) - self.dependent_input_count
        read_only = [
            Memory(name, array, is_input=True, needs_wait=index >= first_dependent)
            for index, (name, array) in enumerate(zip(input_names, inputs, strict=True))
        ]
        written = [
            Memory(name, array, is_input=False, needs_wait=self.dependent_input_count > 0)
            for name, array in zip(output_names, outputs, strict=True)
        ]
        shared_types = [
            *zip(_get_names("shared", self.shared_types), jax.tree.leaves(self.shared_types), strict=True)
        ]
        group_size, counts = _INTERPRETED_THREAD_COUNT // self.thread_count, []
        for start in range(0, self.cta_count, group_size):
            ctas = np.arange(start, min(start + group_size, self.cta_count), dtype=np.int32).reshape(-1, 1, 1)
            interpreter = Interpreter(len(ctas), self.thread_count)
            shared = [
                SharedMemory(
                    name, np.zeros((len(ctas), *each.shape), each.dtype), interpreter.counts.barriers
                )
                for name, each in shared_types
            ]
            interpreter.run_jaxpr(jaxpr, [ctas, *read_only, *written, *shared], interpreter.all_threads)
            counts.append(dataclasses.astuple(interpreter.counts))
        for memory in written:
            if not np.all(memory.is_initialized):
                raise KernelError(f"kernel {self.name!r} left part of {memory.name} uninitialized")
        for recording in _recordings:
            recording.append(CtaCounts(*np.concatenate(counts, -1)))

    def _call_body(self, input_types: PyTree[jax.ShapeDtypeStruct], cta_index: jax.Array, *refs: Any) -> None:
        structure = jax.tree.structure((input_types, self.output_types, self.shared_types))
        # `vmap` and the interpreter trace the body later, under their caller's settings.
        with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
            self.body(cta_index, *jax.tree.unflatten(structure, refs))


def _get_names(prefix: str, tree: PyTree) -> list[str]:
    return [prefix + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
