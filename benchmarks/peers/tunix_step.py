"""Tunix's `sample_best` and `sample_top_p`, compiled for one setting as in its decode loop."""

import jax

from benchmarks.peers import CannotRun, released
from benchmarks.sampling.library import jax_step
from benchmarks.sampling.workloads import Batch
from jax_sampling._util.timing import Step


def version() -> str:
    return released.version("google-tunix")


def step(batch: Batch) -> Step:
    if batch.has_penalties or batch.bitmask is not None:
        raise CannotRun("has no penalties")
    if not batch.is_uniform:
        raise CannotRun("has no parameters for each row")
    stack, params = released.tunix(), batch.params[0]

    @jax.jit
    def sample(key: jax.Array, logits: jax.Array) -> jax.Array:
        if params.temperature == 0:
            return stack.sample_best(logits)[0]
        return stack.sample_top_p(logits, key, params.temperature, params.top_p, params.top_k)[0]

    return jax_step(sample, jax.random.key(0), batch.unpadded_logits[:, None])
