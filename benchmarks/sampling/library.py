"""The floor and this library as timed steps, through the public API."""

from typing import Any

import jax
import numpy as np

import jax_sampling as js
from benchmarks.sampling.workloads import Batch
from jax_sampling._util.timing import Step

FLOOR, LIBRARY = "floor", "jax_sampling"

_read_once = jax.jit(lambda logits: logits.max(-1))
_sample_in_jit = jax.jit(js.Sampler.sample, static_argnums=0)


def jax_step(function: Any, *arguments: Any) -> Step:
    """NumPy arguments go to the device beforehand. Only a jitted function can tell its `program_bytes`."""
    arguments = jax.tree.map(
        lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, arguments
    )
    return Step(
        lambda: jax.block_until_ready(function(*arguments)),
        program_bytes=lambda: program_bytes(function.lower(*arguments).compile()),
    )


def program_bytes(compiled: jax.stages.Compiled) -> int:
    analysis = compiled.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


def floor_step(batch: Batch) -> Step:
    return jax_step(_read_once, batch.logits)


def start(batch: Batch, **options: Any) -> tuple[js.Sampler, js.SamplerState]:
    sampler = js.Sampler(batch.vocab_size, logits_width=batch.logits.shape[-1], **options)
    state = sampler.init(batch.params, batch.prompt_ids, output_ids=batch.output_ids)
    return sampler, jax.block_until_ready(state)


def sample_step(batch: Batch, max_logprobs: int | None = None, **options: Any) -> Step:
    sampler, state = start(batch, **options)
    return jax_step(
        lambda *arrays: sampler.sample(*arrays, max_logprobs=max_logprobs), state, batch.logits, batch.bitmask
    )


def jitted_sample_step(batch: Batch, **options: Any) -> Step:
    """Inside a caller's `jit`, as in a stack, where one program gives the time and the memory."""
    return jax_step(_sample_in_jit, *start(batch, **options), batch.logits, batch.bitmask)
