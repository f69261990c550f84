"""The first call of a shape: tracing, lowering, compiling and one run."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import jax_sampling as js
from benchmarks.sampling.config import Config
from benchmarks.sampling.findings import Finding
from benchmarks.sampling.library import jax_step, sample_step, start
from benchmarks.sampling.workloads import LEAN, WORKLOADS, Batch
from jax_sampling._util.timing import Spread, Step

ROUNDS = 5


def compiling(config: Config) -> Iterator[Finding]:
    """The programs take turns, each from empty caches. The one that sorts shows how fast the machine is."""
    plain, masked = (Batch.of(WORKLOADS[name], config.shape) for name in ("top_k", "penalties"))
    arguments = jax.random.key(0), plain.logits, 0.8, 50, 0.95
    programs: dict[str, tuple[Step, float | None]] = {
        "For scale, a sampler that only sorts": (Step(_compiler_of(_by_sorting, *arguments)), None),
        "js.sample with temperature, top_k and top_p": (jax_step(js.sample, *arguments), 3),
        "Sampler.sample with min_p, top_k, top_p and counts": (sample_step(plain, **LEAN), 3.5),
        "Sampler.sample, by default": (sample_step(plain), 6),
        "The same with a bitmask": (sample_step(masked), 6),
        "Sampler.init, by default": (Step(lambda: start(plain)), 6),
    }
    rounds = [[_from_nothing(step) for step, _ in programs.values()] for _ in range(ROUNDS)]
    for (name, (_, target)), seconds in zip(programs.items(), zip(*rounds, strict=True), strict=True):
        yield Finding(name, Spread.of(seconds), "s", target)


def _from_nothing(step: Step) -> float:
    jax.clear_caches()
    return step.seconds()


def _compiler_of(function: Callable[..., jax.Array], *arguments: object) -> Callable[[], object]:
    """With no run, since a sort takes longer to run than to compile."""
    return lambda: jax.jit(function).lower(*arguments).compile()


def _by_sorting(key: jax.Array, logits: jax.Array, temperature: float, top_k: int, top_p: float) -> jax.Array:
    logits = logits / temperature
    ordered = jnp.sort(logits, descending=True)
    shares = jax.nn.softmax(ordered, where=jnp.arange(logits.shape[-1]) < top_k)
    is_kept = (shares.cumsum(-1) - shares < top_p) & (shares > 0)
    lowest = ordered.min(-1, keepdims=True, where=is_kept, initial=jnp.inf)
    return jax.random.categorical(key, jnp.where(logits >= lowest, logits, -jnp.inf))
