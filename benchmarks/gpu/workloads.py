"""The inputs that every contender shares, and the check of its tokens."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from benchmarks.sampling.workloads import GREEDY, TOP_K, TOP_P, WARM, Shape, Source, logits_of
from jax_sampling import SamplingParams
from jax_sampling._util.device_timing import MIN_ROUNDS
from jax_sampling.cli.check_device import reference

POOL_ROW_COUNT = 256
"""Batches take their rows from a pool of this many."""

TOP_P_TOLERANCE = 1e-3
"""For peers that sum probabilities in float32."""


class Workload(NamedTuple):
    title: str
    params: SamplingParams
    source: Source = "recorded"


WORKLOADS = {
    "greedy": Workload("Greedy", GREEDY),
    "temperature": Workload("T = 0.8", WARM),
    "top_k": Workload("top_k 50, top_p 0.95, T = 0.8", TOP_K),
    "top_p": Workload("top_p 0.95, T = 0.8", TOP_P),
    "top_p_t1": Workload("top_p 0.95, T = 1", TOP_P.replace(temperature=1.0)),
    "top_k_1000": Workload("top_k 1,000, T = 0.8", WARM.replace(top_k=1000)),
    "noise_top_p": Workload("Normal noise, top_p 0.95, T = 0.8", TOP_P, "noise"),
}


def load_pool(source: Source, width: int) -> Float[np.ndarray, "pool_rows width"]:
    return logits_of(source, Shape(POOL_ROW_COUNT, width, "bfloat16"))


def select_rows(row_count: int) -> Int[np.ndarray, "calls rows"]:
    """Each call's indices into the pool. They differ, since a row's time depends on its logits."""
    offsets = np.arange(MIN_ROUNDS) * POOL_ROW_COUNT // MIN_ROUNDS
    return (offsets[:, None] + np.arange(row_count)) % POOL_ROW_COUNT


@functools.cache
def compute_thresholds(workload: Workload, width: int) -> Float[np.ndarray, " pool_rows"]:
    """The lowest logit in each row's support, by the float64 reference."""
    params = workload.params.replace(top_p=min(workload.params.top_p + TOP_P_TOLERANCE, 1))
    rows = np.sort(load_pool(workload.source, width).astype(np.float32))[
        :, ::-1
    ]  # Quicker for the reference.
    return np.array([row[reference.log_distribution(params, row) > -np.inf].min() for row in rows])


def count_invalid_tokens(workload: Workload, width: int, token_ids: Int[np.ndarray, "calls rows"]) -> int:
    """Tokens outside the support. One that ties with its lowest logit is valid, since tie rules differ."""
    rows = select_rows(token_ids.shape[1])
    logits = load_pool(workload.source, width)[rows, token_ids % width].astype(np.float32)
    is_valid = (token_ids >= 0) & (token_ids < width) & (logits >= compute_thresholds(workload, width)[rows])
    return int((~is_valid).sum())
