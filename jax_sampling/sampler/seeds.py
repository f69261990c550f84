"""Seeds as Python integers, and as the pairs of 32-bit words that a state holds."""

import secrets
from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import UInt32


def seeds_to_words(
    seeds: Sequence[int | None], across_processes: bool = False
) -> UInt32[np.ndarray, "rows 2"]:
    """None takes a fresh seed. With `across_processes`, every process takes the first one's."""
    unsigned = [secrets.randbits(64) if seed is None else seed % 2**64 for seed in seeds]
    words = np.array([divmod(seed, 2**32) for seed in unsigned], np.uint32).reshape(-1, 2)
    if across_processes and None in seeds:
        from jax.experimental import multihost_utils

        return np.asarray(jax.device_get(multihost_utils.broadcast_one_to_all(words)))
    return words


def seeds_to_ints(seeds: UInt32[ArrayLike, "rows 2"]) -> list[int]:
    """The seeds of a state, or from `make_seeds`, as values for `SamplingParams.seed`.

    >>> seeds_to_ints(seeds_to_words([7, -1]))
    [7, -1]
    """
    if isinstance(seeds, jax.Array) and not (seeds.is_fully_addressable or seeds.is_fully_replicated):
        from jax.experimental import multihost_utils

        seeds = multihost_utils.process_allgather(seeds, tiled=True)
    high, low = np.asarray(jax.device_get(seeds), np.uint64).T
    return (high << np.uint64(32) | low).view(np.int64).tolist()
