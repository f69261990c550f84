"""Range: the values that a number may have, for one value on the host or an array of them anywhere."""

import dataclasses
import math
from typing import Any

import numpy as np

from jax_sampling._util import checks


@dataclasses.dataclass(frozen=True)
class Range:
    """Finite numbers from `low` to `high`. An open end is left out.

    >>> print(Range(0, 1, open_low=True))
    in (0, 1]
    >>> Range(0, 1, open_low=True).holds(np.array([0, 0.5, np.nan])).tolist()
    [False, True, False]
    """

    low: int
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False
    is_integer: bool = False

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"at least {self.low}" if self.is_integer else f"finite and at least {self.low}"
        return f"in {checks.interval(self.low, self.high, self.open_low, self.open_high)}"

    def check(self, name: str, value: Any) -> float:
        """One value as a plain number, or an error that names it."""
        if self.is_integer:
            return checks.integer(name, value, self.low)
        return checks.real(name, value, self.low, self.high, open_low=self.open_low, open_high=self.open_high)

    def holds(self, values: Any) -> Any:
        """For each value of a NumPy or JAX array."""
        above = values > self.low if self.open_low else values >= self.low
        if self.is_integer:
            return above
        return above & (
            values < self.high if self.open_high or self.high == math.inf else values <= self.high
        )

    def to_float32(self, values: np.ndarray) -> np.ndarray:
        """Rounds values in the range so that they stay in it, and so that none becomes 0."""
        high = np.float32(min(self.high, checks.FLOAT32_MAX))
        high = np.nextafter(high, np.float32(0)) if self.open_high else high
        rounded = np.clip(values.astype(np.float64), checks.FLOAT32_TINY, float(high))
        return np.where(values == 0, 0, rounded).astype(np.float32)
