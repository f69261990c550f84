"""Times backends and baselines in turns: by kernel timestamps on a GPU, and elsewhere by the host's clock."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jax_sampling._util import device_timing
from jax_sampling._util.timing import QUICK, Spread, Step, interleave
from jax_sampling.cli.check_device import baselines, programs
from jax_sampling.cli.check_device.inputs import Inputs
from jax_sampling.cli.check_device.programs import Arguments
from jax_sampling.cli.messages import report

type Calls = Sequence[Callable[[], Any]]

PROFILED_PLATFORMS = ("gpu",)

ROTATED_BYTES = 2**27
"""Steps take turns among copies of the logits that add up to this, so that no cache holds the next one."""

MAX_COPIES = 32
MAX_QUEUED = 1024
NEAR_EMPTY = 1.5
"""A step that takes fewer empty calls than this may be waiting for the host, and not for the device."""


class _Timing(NamedTuple):
    microseconds: Float[np.ndarray, " rounds"]
    details: dict[str, Any]


class _Queue(NamedTuple):
    step: Step
    length: int


def measure(
    inputs: Inputs, draws: list[Arguments], backends: Sequence[str], device: jax.Device, seconds: float
) -> dict[str, Any]:
    """Microseconds a step, and for the samplers multiples of one read, as medians with quartiles."""
    logits = inputs.logits[:, 0]
    count = min(-(-ROTATED_BYTES // logits.nbytes), MAX_COPIES)
    stack = jax.device_put(np.stack([logits] * count), device)
    copies = [jax.device_put(logits.copy(), device) for _ in range(count)]
    steps = [own._replace(logits=copy) for own, copy in zip(itertools.cycle(draws), copies)]
    columns = [
        np.array([[getattr(row.params, name)] for row in inputs.rows], dtype)
        for name, dtype in (("temperature", np.float32), ("top_k", np.int32), ("top_p", np.float32))
    ]
    seed_and_columns = jax.device_put((inputs.seeds[0, 0], *columns), device)

    functions: dict[str, tuple[Callable[..., Any], Sequence[tuple[Any, ...]]]] = {
        "read": (baselines.read, [(stack,)]),
        "empty_call": (baselines.empty_call, steps),
        "sort": (baselines.sort_and_draw, [(copy, *seed_and_columns) for copy in copies]),
        **{name: (programs.program(name, inputs.case, logits.shape[-1]), steps) for name in backends},
    }
    calls = {
        name: [functools.partial(function, *arguments) for arguments in argument_lists]
        for name, (function, argument_lists) in functions.items()
    }
    timings = _time_calls(calls, device, seconds)
    timings["read"] = timings["read"]._replace(microseconds=timings["read"].microseconds / count)

    results: dict[str, Any] = {}
    for name, (microseconds, details) in timings.items():
        results[name] = details | {
            "microseconds": Spread.of(microseconds)._asdict(),
            "rounds": len(microseconds),
        }
        if name not in ("read", "empty_call"):
            is_near_empty = bool(np.median(microseconds / timings["empty_call"].microseconds) < NEAR_EMPTY)
            results[name]["reads"] = Spread.of(microseconds / timings["read"].microseconds)._asdict()
            results[name]["limited_by_dispatch"] = details["clock"] == "host" and is_near_empty
    return results


def _time_calls(calls: Mapping[str, Calls], device: jax.Device, seconds: float) -> dict[str, _Timing]:
    if device.platform not in PROFILED_PLATFORMS:
        return _time_on_host(calls, seconds)
    try:
        return _time_on_device(calls, device, seconds)
    except device_timing.ProfilerError as error:
        report("warning", f"timing with the host's clock: {error}")
        return _time_on_host(calls, seconds)


def _time_on_device(calls: Mapping[str, Calls], device: jax.Device, seconds: float) -> dict[str, _Timing]:
    jax.block_until_ready([call() for call in itertools.chain(*calls.values())])  # They may have to compile.
    timings = device_timing.measure_calls(calls, device_timing.create_jax_profiler(device), seconds)
    return {
        name: _Timing(timing.spans, {"clock": "device", "queued": 1, **timing.summarize()})
        for name, timing in timings.items()
    }


def _time_on_host(calls: Mapping[str, Calls], seconds: float) -> dict[str, _Timing]:
    queues = {name: _build_queue(calls[name]) for name in calls}
    timings = interleave({name: queue.step for name, queue in queues.items()}, seconds)
    return {
        name: _Timing(timings[name].rounds / queue.length * 1e6, {"clock": "host", "queued": queue.length})
        for name, queue in queues.items()
    }


def _build_queue(calls: Calls) -> _Queue:
    """Long enough to hide the one wait at its end. Each step is a call, so XLA cannot share their work."""
    turns = itertools.cycle(calls)

    def of_length(length: int) -> _Queue:
        step = Step(lambda: jax.block_until_ready([next(turns)() for _ in range(length)]))
        return _Queue(step, length)

    queue = of_length(1)
    queue.step.run()  # It may have to compile.
    while queue.length < MAX_QUEUED and queue.step.seconds() < QUICK:
        queue = of_length(2 * queue.length)
    return queue
