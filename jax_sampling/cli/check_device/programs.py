"""Puts a case on a device and runs a back end there, through the public interface."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int32

from jax_sampling.cli.check_device.cases import MAX_LOGPROBS, Case
from jax_sampling.cli.check_device.inputs import Inputs
from jax_sampling.sampler import Sampler, SamplerOutput, SamplerState


class Arguments(NamedTuple):
    """Committed to a device, which is what makes a program run there."""

    state: SamplerState
    logits: Float[Array, "*rows width"]
    bitmask: Int32[Array, "*rows words"] | None
    draft_ids: Int32[Array, "rows drafts"] | None


def place(inputs: Inputs, device: jax.Device) -> list[Arguments]:
    """For each draw."""
    rows, (num_rows, _, width) = inputs.rows, inputs.logits.shape
    with jax.default_device(device):  # A state is the same for every back end.
        state = Sampler(width).init(
            [row.params for row in rows],
            [row.prompt for row in rows],
            output_ids=[row.output for row in rows],
            num_rows=num_rows,
        )
    arrays: Any = inputs.logits, inputs.bitmask, inputs.draft_ids
    if not inputs.case.drafts:
        arrays = jax.tree.map(lambda array: array[:, 0], (inputs.logits, inputs.bitmask, None))
    state, arrays, seeds = jax.device_put((state, arrays, list(inputs.seeds)), device)
    return [Arguments(dataclasses.replace(state, seeds=own), *arrays) for own in seeds]


def program(backend: str, case: Case, width: int) -> Callable[..., SamplerOutput]:
    """Takes the members of `Arguments`. It is jitted as a whole, as in a stack."""
    sampler = Sampler(width, backend=backend, logprobs_mode=case.logprobs or "raw")
    return _jitted(sampler, MAX_LOGPROBS if case.logprobs else None)


@functools.cache
def _jitted(sampler: Sampler, max_logprobs: int | None) -> Callable[..., SamplerOutput]:
    def step(state: SamplerState, logits: Array, bitmask: Array | None, draft_ids: Array | None) -> Any:
        if draft_ids is None:
            return sampler.sample(state, logits, bitmask, max_logprobs=max_logprobs)
        return sampler.verify(state, logits, draft_ids, bitmask=bitmask, max_logprobs=max_logprobs)

    return jax.jit(step)


def outputs(backend: str, case: Case, draws: list[Arguments]) -> SamplerOutput:
    """On the host, as arrays that start with `[draws, rows, positions]`."""
    run = program(backend, case, draws[0].logits.shape[-1])
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(jax.device_get(run(*own)) for own in draws))
    return stacked if case.drafts else jax.tree.map(lambda array: array[:, :, None], stacked)
