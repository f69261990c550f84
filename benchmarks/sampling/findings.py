"""A measured figure beside its target."""

import dataclasses

import numpy as np

from benchmarks.sampling.library import FLOOR, floor_step
from benchmarks.sampling.workloads import Batch
from jax_sampling._util.timing import Spread, Step, interleave


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    value: Spread
    unit: str
    target: float | None
    """The most that the median may be."""

    note: str = ""

    @property
    def missed(self) -> bool:
        return self.target is not None and self.value.median > self.target


def in_floors(name: str, step: Step, batch: Batch, target: float | None, seconds: float) -> Finding:
    """What a step costs in reads of the batch's logits."""
    floor, own = interleave({FLOOR: floor_step(batch), "own": step}, seconds).values()
    return Finding(
        name, Spread.of(own.rounds / floor.rounds), "floors", target, milliseconds(own.rounds, floor.rounds)
    )


def milliseconds(own: np.ndarray, base: np.ndarray) -> str:
    return f"{1e3 * np.median(own):.3g} ms against {1e3 * np.median(base):.3g}"
