"""Configures the GPU's two kernels for a batch's shape, and launches them."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import BLOCK, num_blocks
from jax_sampling.ops.backends.pallas.gpu import summarize
from jax_sampling.ops.backends.pallas.gpu.arguments import Arguments
from jax_sampling.ops.backends.pallas.gpu.candidates import CandidateBuffers
from jax_sampling.ops.backends.pallas.gpu.histogram import Histogram
from jax_sampling.ops.backends.pallas.gpu.sample import SharedBuffers, sample_row
from jax_sampling.ops.backends.pallas.gpu.simt.collectives import Cta
from jax_sampling.ops.backends.pallas.gpu.simt.kernel import Kernel
from jax_sampling.ops.backends.pallas.kernel.task import Drawn, KernelResult, Summary, Task
from jax_sampling.ops.draw.batch import Draw

_RESERVED_BYTES = 12 * 2**10
"""Mosaic GPU aligns each buffer to 1 KiB, and has scratch memory of its own."""

_MIN_CANDIDATE_CAPACITY = 256


class LaunchConfig(NamedTuple):
    lanes_per_block: int
    """How many threads of the first kernel share a block of tokens."""

    thread_count: int
    """The number of threads in each CTA of the second kernel."""

    shared_bytes: int
    """The maximum shared memory of each CTA of the second kernel."""


def choose_config(row_count: int, width: int, shared_bytes: int) -> LaunchConfig:
    """`shared_bytes` is the card's limit for one CTA."""
    block_count = num_blocks(width)
    return LaunchConfig(
        lanes_per_block=4 if row_count * block_count > 2**14 else 16,
        thread_count=512 if block_count > 128 else 128,
        shared_bytes=shared_bytes,
    )


@partial(jax.jit, static_argnames=("task", "config", "interpret"))
def launch(arguments: Arguments, task: Task, config: LaunchConfig, interpret: bool) -> KernelResult:
    row_count, width = arguments.logits.shape
    block_count = num_blocks(width)

    summary_type = Summary(*[jax.ShapeDtypeStruct((row_count, block_count), jnp.float32)] * 2)
    summary, model_summary = Kernel(
        "summarize_blocks",
        partial(summarize.summarize_blocks, task=task, lanes_per_block=config.lanes_per_block),
        cta_count=row_count * summarize.count_ctas_per_row(block_count, config.lanes_per_block),
        thread_count=summarize.THREAD_COUNT,
        output_types=(summary_type, summary_type if task.summarizes == "model" else None),
    ).launch(arguments, interpret=interpret)

    int_type: Any = jax.ShapeDtypeStruct((row_count,), jnp.int32)
    float_type: Any = jax.ShapeDtypeStruct((row_count,), jnp.float32)
    support_type = Drawn(*[float_type] * len(Drawn._fields)) if task.summarizes == "edited" else None
    draw, support = Kernel(
        "sample_row",
        partial(sample_row, task=task),
        cta_count=row_count,
        thread_count=config.thread_count,
        output_types=(Draw(int_type, int_type), support_type),
        shared_types=_get_shared_types(block_count, config),
        dependent_input_count=len(summary),
    ).launch((arguments, summary), interpret=interpret)
    requested_summary = {None: None, "edited": summary, "model": model_summary}[task.summarizes]
    return vary_like(KernelResult(draw, support, requested_summary), arguments)


def _get_shared_types(block_count: int, config: LaunchConfig) -> SharedBuffers:
    """The list of candidates gets the remaining shared memory."""
    thread_count, array = config.thread_count, jax.ShapeDtypeStruct

    def build_types(capacity: int) -> SharedBuffers:
        return SharedBuffers(
            scratch=Cta.get_scratch_type(thread_count),
            histogram=Histogram.get_type(thread_count),
            candidates=CandidateBuffers(
                counters=array((2,), jnp.int32),
                selected_blocks=array((block_count,), jnp.uint16),
                logits=array((capacity,), jnp.float32),
                block_ids=array((capacity,), jnp.uint16),
            ),
            block_masses=array((2, -(-block_count // thread_count) * thread_count), jnp.int32),
            last_tie=array((2,), jnp.int32),
        )

    def count_bytes(capacity: int) -> int:
        return sum(
            math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(build_types(capacity))
        )

    capacity = (config.shared_bytes - _RESERVED_BYTES - count_bytes(0)) // (count_bytes(1) - count_bytes(0))
    if capacity < _MIN_CANDIDATE_CAPACITY:
        raise ValueError(
            f"the GPU kernels need more than this card's {config.shared_bytes // 2**10} KiB of shared memory "
            f"for rows of {block_count * BLOCK} logits; use backend 'accelerator'"
        )
    return build_types(min(capacity, block_count * BLOCK))
