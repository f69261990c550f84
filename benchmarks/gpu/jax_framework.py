"""Runs and times JAX functions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jax_sampling._util import device_timing


def upload_batches(
    pool: Float[np.ndarray, "pool_rows width"], rows: Int[np.ndarray, "calls rows"]
) -> list[Float[Array, "rows width"]]:
    device_pool = jax.device_put(pool)
    return [device_pool[indices] for indices in rows]


def bind_calls(sample: Callable[[Array], Array], batches: Sequence[Array]) -> list[Callable[[], Array]]:
    return [functools.partial(sample, logits) for logits in batches]


def time_calls[Key](
    calls: Mapping[Key, Sequence[Callable[[], Any]]],
) -> dict[Key, device_timing.DeviceTiming]:
    profiler = device_timing.create_jax_profiler(jax.local_devices()[0])
    try:
        return device_timing.measure_calls(calls, profiler)
    except device_timing.ProfilerError as error:
        print(f"Retrying with PyTorch's profiler, which reads the same CUPTI records: {error}")
        from benchmarks.gpu.torch_framework import record_kernels

        return device_timing.measure_calls(calls, profiler._replace(record_kernels=record_kernels))
