"""Times calls on a GPU from the profiler's kernel timestamps, so that the host's dispatch is not counted.

Each call is queued behind matrix products, as a sampler is queued behind a model, and between two marker
kernels. The markers delimit it whatever it launches: conditionals, loops, CUDA graphs or copies.
"""

import collections
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jax_sampling._util.timing import Spread

MIN_ROUNDS = 20

MATRIX_SHAPE = (2048, 65_536)
"""In float16 it exceeds any L2 cache, and its product with its transpose takes an H100 about 0.8 ms."""

PRODUCTS_PER_CALL = 2

TRACE_MARGIN_SECONDS = 0.05
"""Profilers drop kernels outside the trace's interval, and the device's clock is offset from the host's."""

_GRAPH_PROFILING_FLAG = "--xla_enable_command_buffers_during_profiling=true"


class ProfilerError(RuntimeError):
    """The profiler did not record the kernels that were launched."""


class Kernel(NamedTuple):
    """One operation on the device. Copies and memsets count as kernels."""

    name: str
    start_ns: float
    end_ns: float


class Profiler(NamedTuple):
    """What timing needs from a framework. Its launches must share one stream with the calls."""

    launch_product: Callable[[], Any]
    launch_marker: Callable[[], Any]
    """Launches one kernel, whose name no call's kernel has."""

    synchronize: Callable[[], Any]
    record_kernels: Callable[[Callable[[], None]], list[Kernel]]


class DeviceTiming(NamedTuple):
    calls: list[list[Kernel]]
    """The kernels of the call in each round."""

    @property
    def spans(self) -> Float[np.ndarray, " rounds"]:
        """Microseconds from each call's first kernel's start to its last kernel's end."""
        return (
            np.array([max(kernel.end_ns for kernel in call) - call[0].start_ns for call in self.calls]) / 1e3
        )

    def summarize(self) -> dict[str, Any]:
        """The spans' quartiles, the median launch count, and each kernel's means per call."""
        durations = collections.defaultdict(list)
        for kernel in itertools.chain(*self.calls):
            durations[kernel.name].append((kernel.end_ns - kernel.start_ns) / 1e3)
        round_count = len(self.calls)
        return {
            "microseconds": Spread.of(self.spans)._asdict(),
            "launches": float(np.median([len(call) for call in self.calls])),
            "kernels": [
                {
                    "name": name,
                    "launches": len(values) / round_count,
                    "microseconds": sum(values) / round_count,
                }
                for name, values in durations.items()
            ],
        }


def measure_calls[Key](
    calls: Mapping[Key, Sequence[Callable[[], Any]]], profiler: Profiler, seconds: float = 0
) -> dict[Key, DeviceTiming]:
    """Each round launches every key's next call, for `seconds` and at least `MIN_ROUNDS` rounds.

    The calls must be compiled already, and must not wait for their results.
    """
    round_count = 0

    def launch_rounds() -> None:
        nonlocal round_count
        time.sleep(TRACE_MARGIN_SECONDS)
        deadline = time.perf_counter() + seconds
        while round_count < MIN_ROUNDS or time.perf_counter() < deadline:
            for key_calls in calls.values():
                _launch_delimited(key_calls[round_count % len(key_calls)], profiler)
            round_count += 1
        profiler.synchronize()
        time.sleep(TRACE_MARGIN_SECONDS)

    _launch_delimited(lambda: None, profiler)  # Compiles the product and the marker.
    profiler.synchronize()
    kernels = profiler.record_kernels(launch_rounds)
    recorded_calls = split_calls(kernels, round_count * len(calls))
    return {key: DeviceTiming(recorded_calls[index :: len(calls)]) for index, key in enumerate(calls)}


def _launch_delimited(call: Callable[[], Any], profiler: Profiler) -> None:
    """Every call gets its own products, since a call that waits for the device empties the queue."""
    for _ in range(PRODUCTS_PER_CALL):
        profiler.launch_product()
    profiler.launch_marker()
    call()
    profiler.launch_marker()


def split_calls(kernels: Iterable[Kernel], call_count: int) -> list[list[Kernel]]:
    """The kernels between each pair of markers. The last kernel of all is a marker."""
    ordered = sorted(kernels, key=lambda kernel: kernel.start_ns)
    markers = [index for index, kernel in enumerate(ordered) if kernel.name == ordered[-1].name]
    if len(markers) != 2 * call_count:
        raise ProfilerError(
            f"expected {2 * call_count} marker kernels, but the profiler recorded {len(markers)} "
            f"among {len(ordered)} kernels"
        )
    calls: list[list[Kernel]] = []
    for opening, closing in itertools.batched(markers, 2):
        if closing == opening + 1:
            raise ProfilerError(f"the profiler recorded no kernel for call {len(calls)} of {call_count}")
        # With programmatic dependent launch, a kernel starts early and waits for the one before it.
        earliest_ns = ordered[opening].end_ns
        call = ordered[opening + 1 : closing]
        calls.append([kernel._replace(start_ns=max(kernel.start_ns, earliest_ns)) for kernel in call])
    return calls


def enable_graph_profiling() -> None:
    """Call it before JAX starts a backend. By default, XLA uses no CUDA graph while a profiler runs."""
    flags = os.environ.get("XLA_FLAGS", "")
    if _GRAPH_PROFILING_FLAG.partition("=")[0] not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_GRAPH_PROFILING_FLAG}".strip()


_multiply = jax.jit(
    lambda matrix: matrix @ matrix.T,
    compiler_options={"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False},
)


def create_jax_profiler(device: jax.Device) -> Profiler:
    matrix = jnp.full(MATRIX_SHAPE, 2**-8, jnp.float16, device=device)
    scalar = jnp.ones((), device=device)
    cube_root = jax.jit(jax.lax.cbrt)  # XLA names a kernel after its operation.
    latest_marker = collections.deque([scalar], maxlen=1)
    return Profiler(
        launch_product=lambda: _multiply(matrix),
        launch_marker=lambda: latest_marker.append(cube_root(scalar)),
        synchronize=lambda: latest_marker[0].block_until_ready(),
        record_kernels=_record_kernels,
    )


def _record_kernels(launch: Callable[[], None]) -> list[Kernel]:
    options = jax.profiler.ProfileOptions()
    options.host_tracer_level = options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            launch()
        (path,) = Path(directory).rglob("*.xplane.pb")
        return read_kernels(jax.profiler.ProfileData.from_file(str(path)))


def read_kernels(profile: jax.profiler.ProfileData) -> list[Kernel]:
    """The events of the GPUs' streams. A GPU's other lines have counters and derived events."""
    return [
        Kernel(event.name, event.start_ns, event.end_ns)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU:")
        for line in plane.lines
        if line.name.startswith("Stream #")
        for event in line.events
    ]
