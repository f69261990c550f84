"""RowWorker: how a back end works on whole rows. The truncations are written once, against this."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jax import Array, lax
from jaxtyping import Bool, Float

from jax_sampling.ops.arrays.rows import Select
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.draw.cutoff import Cutoff
from jax_sampling.ops.draw.rules import Rules
from jax_sampling.ops.draw.survivors import Survivors

T = TypeVar("T")


class RowWork(NamedTuple):
    change: Callable[[Any, Any], Any]
    """From one row's value and what was loaded for it, to the new value."""

    load: Callable[[], Any]
    """Called only if some row wants the work."""


@dataclasses.dataclass(frozen=True)
class RowWorker(abc.ABC):
    """A CPU takes one row at a time, and an accelerator all at once. "The rows" are those in hand."""

    vocab: Vocab

    def any_row(self, wanted: Bool[Array, " rows"]) -> Bool[Array, ""]:
        return wanted.any()

    def either(self, wanted: Bool[Array, " rows"], if_any: Callable[[], T], if_none: Callable[[], T]) -> T:
        """Unlike `when`, it starts from nothing, so that each branch can be a single pass."""
        return lax.cond(self.any_row(wanted), if_any, lambda: vary_like(if_none(), wanted))

    @abc.abstractmethod
    def when(self, wanted: Bool[Array, " rows"], change: Callable[[T], T], value: T) -> T:
        """`change(value)` if any row wants it, else `value`."""

    def group(self, wanted: Bool[Array, " rows"], steps: Callable[[T], T], value: T) -> T:
        """`steps(value)`, which do nothing unless a row wants one. A worker may skip them all at once."""
        return steps(value)

    @abc.abstractmethod
    def for_wanted(self, wanted: Bool[Array, " rows"], work: RowWork, value: T) -> T:
        """Does `work` on `value` in the rows that want it. If none does, nothing runs."""

    @abc.abstractmethod
    def map_rows(self, function: Callable[[Select], T], num_rows: int) -> T:
        """Runs `function` until it has had every row of a batch in hand, and joins its results."""

    @abc.abstractmethod
    def search(
        self,
        row: Survivors,
        temperature: Float[Array, " rows"] | None,
        target: Float[Array, " rows"],
        wanted: Bool[Array, " rows"],
    ) -> Cutoff:
        """The token at which the weights, summed in order, reach the target. None counts tokens."""

    @abc.abstractmethod
    def threshold(
        self,
        scores: Float[Array, "rows width"],
        masses: Float[Array, "rows width"],
        target: Float[Array, " rows"],
    ) -> Float[Array, " rows"]:
        """The score at which the masses, summed from the highest score down, reach the target."""

    @abc.abstractmethod
    def cutoff(self, logits: Float[Array, "rows width"], top: Float[Array, " rows"], rules: Rules) -> Cutoff:
        """The cut-off of top-k followed by top-p."""
