"""Runs PyTorch functions as replayed CUDA graphs, and times them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from jax_sampling._util import device_timing

DEVICE = "cuda"

type Sample = Callable[[Float[Tensor, "rows width"]], Int[Tensor, " rows"]]


def upload_batches(
    pool: Float[np.ndarray, "pool_rows width"], rows: Int[np.ndarray, "calls rows"]
) -> list[Float[Tensor, "rows width"]]:
    device_pool = torch.from_numpy(pool.view(np.int16)).view(torch.bfloat16).to(DEVICE)
    return [device_pool[indices] for indices in torch.from_numpy(rows).to(DEVICE)]


def bind_calls(sample: Sample, batches: Sequence[Tensor]) -> list[Callable[[], Tensor]]:
    """A graph for each batch. They share memory, so a call's token ids are valid until the next call."""
    sample(batches[0])  # Compiles, and allocates the workspaces.
    memory_pool = torch.cuda.graph_pool_handle()
    calls: list[Callable[[], Tensor]] = []
    for logits in batches:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory_pool):
            token_ids = sample(logits)
        calls.append(functools.partial(_replay_graph, graph, token_ids, sample))
    return calls


def _replay_graph(graph: torch.cuda.CUDAGraph, token_ids: Tensor, sample: Sample) -> Tensor:
    """`sample` is passed to keep its parameter tensors alive, since the graph holds only their addresses."""
    graph.replay()
    return token_ids


def time_calls[Key](
    calls: Mapping[Key, Sequence[Callable[[], Any]]],
) -> dict[Key, device_timing.DeviceTiming]:
    matrix = torch.full(device_timing.MATRIX_SHAPE, 2**-8, dtype=torch.float16, device=DEVICE)
    scalar = torch.ones(1, device=DEVICE)
    profiler = device_timing.Profiler(
        launch_product=lambda: matrix @ matrix.T,
        launch_marker=lambda: torch.atan2(scalar, scalar),
        synchronize=torch.cuda.synchronize,
        record_kernels=record_kernels,
    )
    return device_timing.measure_calls(calls, profiler)


def record_kernels(launch: Callable[[], None]) -> list[device_timing.Kernel]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        launch()
    return [
        device_timing.Kernel(event.name, event.time_range.start * 1e3, event.time_range.end * 1e3)
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
