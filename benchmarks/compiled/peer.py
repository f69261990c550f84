"""tpu-inference's sampler as a program to count."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.compiled.calls import TOP_LOGPROBS
from benchmarks.compiled.chips import DEVICES
from benchmarks.compiled.programs import Step
from benchmarks.peers import released
from benchmarks.sampling.workloads import Batch


def peer_step(program: str, batch: Batch) -> Step | None:
    """None where its `sample` lacks the feature.

    It is compiled without its compiler options, which only keep all-gathers off the SparseCore. Of its
    results, the float32 copy of the logits is dropped, which is in its favour.
    """
    has_more = (
        batch.has_penalties or batch.bitmask is not None or any(each.logit_bias for each in batch.params)
    )
    if program in ("verify", "rejection") or has_more:
        return None
    stack, temperature = released.tpu_inference(), batch.column("temperature")
    do_sampling = bool(temperature.any())

    def mesh(devices: list[Any]) -> Mesh:
        return Mesh([devices[: DEVICES if program == "split" else 1]], ("data", "model"))

    def function(devices: list[Any]) -> Callable[..., Any]:
        def step(seed: jax.Array, logits: jax.Array, settings: dict[str, jax.Array]) -> Any:
            metadata = stack.Metadata(**settings, do_sampling=True) if do_sampling else stack.Metadata()
            tokens, _ = stack.sample(jax.random.wrap_key_data(seed), mesh(devices), logits, metadata)
            if program != "logprobs":
                return tokens
            logprobs = _logprobs().compute_logprobs(logits.astype(np.float32))
            return tokens, _logprobs().gather_logprobs(logprobs, tokens, TOP_LOGPROBS)

        return step

    settings = {
        "temperature": np.where(temperature > 0, temperature, np.float32(-1)),
        "top_k": batch.column("top_k", np.int32),
        "top_p": batch.column("top_p"),
    }
    shardings = tuple(NamedSharding(mesh(jax.devices()), spec) for spec in (P(), P(None, "model"), P()))
    arguments = jax.device_put((np.zeros(2, np.uint32), batch.logits, settings), shardings)
    return Step("" if do_sampling else "greedy", function, arguments)


@functools.cache
def _logprobs() -> ModuleType:
    given = {
        "tpu_inference.models.common.compiler_options.get_sampling_compiler_options": dict,
        "vllm.v1.outputs.LogprobsTensors": lambda *arrays: arrays,
    }
    return released.load("tpu_inference.layers.jax.sample.sampling", given)
