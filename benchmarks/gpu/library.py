"""This library's `sample`, inside a caller's `jit`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jaxtyping import Float, Int

import jax_sampling as js
from benchmarks.gpu import jax_framework

framework = jax_framework

_sample_in_jit = jax.jit(js.Sampler.sample, static_argnums=0)


def build_variants(
    params: js.SamplingParams, row_count: int, width: int, **options: Any
) -> dict[str, Callable[[Float[Array, "rows width"]], Int[Array, " rows"]]]:
    """The parameters are traced, so all workloads share one compilation."""
    sampler = _create_sampler(width, **options)
    state = sampler.init([params.replace(seed=row) for row in range(row_count)])
    return {"sample": lambda logits: _sample_in_jit(sampler, state, logits).token_ids}


_create_sampler = functools.cache(js.Sampler)
