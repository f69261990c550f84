"""The programs that are counted, each as a function and the inputs that a workload gives it."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from benchmarks.compiled.calls import DRAFTS, TOP_LOGPROBS, logits_sharding
from benchmarks.compiled.chips import DEVICES
from benchmarks.sampling import workloads
from benchmarks.sampling.workloads import LEAN, Batch

PROGRAMS = ("sample", "logprobs", "verify", "rejection", "split")
"""`rejection` is `verify` with the drafts' probabilities."""

WORKLOADS = {
    **{name: workloads.WORKLOADS[name] for name in ("greedy", "temperature", "top_k")},
    "penalties_unmasked": dataclasses.replace(workloads.WORKLOADS["penalties"], masked=False),
    **{
        name: workloads.WORKLOADS[name]
        for name in ("penalties", "top_p", "top_k_100", "noise_top_p", "mixed", "padded")
    },
    "one_rare_row": workloads.Workload(
        "top_k 50, and logit_bias in one row of 32",
        (workloads.TOP_K.replace(logit_bias={7: 1}), *[workloads.TOP_K] * 31),
    ),
}


class Step(NamedTuple):
    variant: str
    """Workloads with the same variant share one compiled program."""

    function: Callable[[list[Any]], Callable[..., Any]]
    """For these devices."""

    arguments: tuple[Any, ...]
    """On the CPU. On other devices they are split in the same way."""


def _by_request(rows: Any) -> Any:
    """Models give a row for each position, and the step that calls `verify` groups them."""
    return rows.reshape(-1, DRAFTS + 1, rows.shape[-1])


def library_step(program: str, batch: Batch, backend: str = "accelerator") -> Step:
    """The default `Sampler`, or for kernels one that has only what they do themselves."""

    def sampler(devices: list[Any]) -> js.Sampler:
        sharding = logits_sharding(devices, (1, DEVICES)) if program == "split" else None
        width = batch.logits.shape[-1]
        features = {} if backend == "accelerator" else LEAN
        return js.Sampler(
            batch.vocab_size, logits_width=width, backend=backend, logits_sharding=sharding, **features
        )

    def function(devices: list[Any]) -> Callable[..., Any]:
        def verify(state: js.SamplerState, logits: Any, bitmask: Any, *drafts: Any) -> js.SamplerOutput:
            logits, bitmask = jax.tree.map(_by_request, (logits, bitmask))
            return sampler(devices).verify(state, logits, *drafts, bitmask=bitmask)

        max_logprobs = TOP_LOGPROBS if program == "logprobs" else None
        return verify if has_drafts else partial(sampler(devices).sample, max_logprobs=max_logprobs)

    # For `verify`, the same logits are the positions of fewer requests, so that the counts compare.
    has_drafts = program in ("verify", "rejection")
    positions = DRAFTS + 1 if has_drafts else 1
    here = sampler(jax.devices())
    state = here.init(
        batch.params[::positions], batch.prompt_ids[::positions], output_ids=batch.output_ids[::positions]
    )
    arrays: tuple[Any, ...] = batch.logits, batch.bitmask
    if has_drafts:
        drafted = _by_request(batch.logits)[:, :DRAFTS].astype(np.float32)
        arrays += (drafted.argmax(-1).astype(np.int32),)
        arrays += (np.asarray(jax.nn.log_softmax(drafted)),) if program == "rejection" else ()
    if split := here.logits_sharding:
        arrays = jax.device_put(arrays, (split, NamedSharding(split.mesh, P("data"))))
    variant = "masked" * (batch.bitmask is not None) + "padded" * (batch.vocab_size < batch.logits.shape[-1])
    return Step(variant, function, (state, *arrays))
