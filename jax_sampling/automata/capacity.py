"""Capacity: the sizes that an automaton's arrays are padded to."""

import dataclasses

import numpy as np

from jax_sampling._util import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacity:
    """The sizes that an automaton's arrays are padded to.

    Automata that are given the same `capacity=` and vocabulary have the same shapes, so one compiled program
    serves all. One that was given none has shapes of its own, whatever its `capacity` reads.
    """

    grammars: int = 16
    states: int = 16_384
    """Of all grammars together, at about 540 bytes each. For `from_sequences`, distinct prefixes, at 12."""
    masks: int = 512
    """Distinct sets of allowed tokens, at one bit for each token of the vocabulary."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            checks.integer(field.name, getattr(self, field.name), 1)

    def enforce(self, needed: "Capacity") -> None:
        if over := [name for name, size in vars(needed).items() if size > getattr(self, name)]:
            raise ValueError(
                f"the automaton has more {' and '.join(over)} than fit in {self}; it needs {needed}"
            )


def padded(array: np.ndarray, length: int, fill: int = 0) -> np.ndarray:
    padding = [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, padding, constant_values=fill)
