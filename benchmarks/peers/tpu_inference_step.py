"""tpu-inference's `sample`, on one device."""

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.peers import CannotRun, released
from benchmarks.sampling.library import jax_step
from benchmarks.sampling.workloads import Batch
from jax_sampling._util.timing import Step


def version() -> str:
    return released.version("tpu-inference")


def step(batch: Batch) -> Step:
    if batch.has_penalties or batch.bitmask is not None:
        raise CannotRun("has no penalties")
    stack, mesh = released.tpu_inference(), Mesh([jax.devices()[:1]], ("data", "model"))
    temperature = batch.column("temperature")
    metadata = stack.Metadata()
    if temperature.any():
        metadata = stack.Metadata(
            temperature=np.where(temperature > 0, temperature, np.float32(-1)),
            top_k=batch.column("top_k", np.int32),
            top_p=batch.column("top_p"),
            do_sampling=True,
        )
    return jax_step(stack.sample, jax.random.key(0), mesh, batch.unpadded_logits, metadata)
