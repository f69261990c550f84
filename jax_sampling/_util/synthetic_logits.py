"""Seeded rows of logits: like a model's, and like nothing that a model should give."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float32

type Logits = Float32[np.ndarray, " width"]
type Source = Callable[[np.random.Generator, int], Logits]


def noise(rng: np.random.Generator, width: int) -> Logits:
    return rng.standard_normal(width, np.float32)


def peaked(rng: np.random.Generator, width: int) -> Logits:
    """At temperature 0.8, a few tokens hold 95% of the mass."""
    return _power_law(rng, width, rng.uniform(1.7, 3.5))


def wide(rng: np.random.Generator, width: int) -> Logits:
    """Here it takes hundreds or thousands, as at the start of a sentence."""
    return _power_law(rng, width, rng.uniform(0.9, 1.1))


LIKE_A_MODEL: tuple[Source, ...] = tuple(wide if row == 3 else peaked for row in range(16))
"""For a batch's rows, in rotation."""


def _power_law(rng: np.random.Generator, width: int, exponent: float) -> Logits:
    logits = 2 * noise(rng, width)
    head = rng.permutation(width)[:4096]
    heights = 20 - exponent * np.log(np.arange(1, len(head) + 1)) + rng.normal(0, 0.3, len(head))
    logits[head] = np.maximum(logits[head], heights)
    return logits


def constant(rng: np.random.Generator, width: int) -> Logits:
    return np.zeros(width, np.float32)


def tied(rng: np.random.Generator, width: int) -> Logits:
    """Five values, with zeros of both signs, so that every cut-off falls among equals."""
    return noise(rng, width).round().clip(-2, 2)


def far_below_zero(rng: np.random.Generator, width: int) -> Logits:
    return peaked(rng, width) - 200


def with_nan(rng: np.random.Generator, width: int) -> Logits:
    return _with(np.nan, peaked(rng, width), rng)


def with_infinity(rng: np.random.Generator, width: int) -> Logits:
    return _with(np.inf, peaked(rng, width), rng)


def all_banned(rng: np.random.Generator, width: int) -> Logits:
    return np.full(width, -np.inf, np.float32)


def nearly_all_banned(rng: np.random.Generator, width: int) -> Logits:
    logits = all_banned(rng, width)
    logits[[0, width // 2, -1]] = noise(rng, 3)
    return logits


def _with(value: float, logits: Logits, rng: np.random.Generator) -> Logits:
    logits[rng.integers(len(logits))] = value
    return logits
