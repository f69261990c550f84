"""Times contenders in turns, so that a noisy machine slows them all alike."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

QUICK = 0.02
"""A call of fewer seconds is repeated in its turn, so that it does not pay for the contender before it."""


@dataclasses.dataclass(frozen=True)
class Step:
    run: Callable[[], Any]
    """Returns only once its result is ready."""

    reset: Callable[[], Any] = lambda: None
    """Not timed: restores the inputs that `run` overwrites."""

    program_bytes: Callable[[], int] | None = None
    """What the compiler says that a call needs beside its inputs, for steps that have a compiler."""

    note: str = ""

    def seconds(self) -> float:
        self.reset()
        start = time.perf_counter()
        self.run()
        return time.perf_counter() - start


class Spread(NamedTuple):
    median: float
    lower_quartile: float
    upper_quartile: float

    @classmethod
    def of(cls, samples: Any) -> "Spread":
        return cls(*np.quantile(samples, [0.5, 0.25, 0.75]).tolist())


class Timing(NamedTuple):
    first_call: float
    rounds: np.ndarray
    """Seconds a call, in each round. Divide two contenders' rounds for a ratio."""


def interleave(steps: Mapping[str, Step], seconds: float, min_rounds: int = 3) -> dict[str, Timing]:
    """Calls each step once to compile it, then gives each a turn in every round until the time is up."""
    first_calls = {name: step.seconds() for name, step in steps.items()}
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < min_rounds or time.perf_counter() < deadline:
        rounds.append([_turn(step) for step in steps.values()])
    return {name: Timing(first_calls[name], own) for name, own in zip(steps, np.array(rounds).T, strict=True)}


def _turn(step: Step) -> float:
    first = step.seconds()
    return first if first > QUICK else statistics.median(step.seconds() for _ in range(3))
