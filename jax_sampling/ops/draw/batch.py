"""What a back end is given for one step, and what it gives back."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, Integer, PyTree, UInt32

from jax_sampling.ops.arrays.slots import Slots
from jax_sampling.ops.draw.counts import CountFlags, Counts
from jax_sampling.ops.draw.noise import Keys
from jax_sampling.ops.draw.rules import Rules
from jax_sampling.ops.draw.status import Status


class Edited(NamedTuple):
    """Rows, or one row, after masks, biases and penalties."""

    logits: Float[Array, "*rows width"]
    """In float32, with +inf in place of NaN."""

    overflowed: Bool[Array, "*rows"]


class RowEdit(NamedTuple):
    """A penalizer that is code, not arrays, and so needs its row written out whole."""

    name: str
    stored: PyTree
    """Its arrays, with a row for each slot."""

    apply: Callable[[Edited, tuple[PyTree, Int[Array, " k"] | None]], Edited]
    """From one row, its part of `stored` and its drafts, to the new row."""


class Edits(NamedTuple):
    in_order: tuple[RowEdit, ...]
    wanted: Bool[Array, "rows edits"]


class Source(NamedTuple):
    """The logits, and the arrays that change each token by itself: a bitmask, a bias and counts, in turn."""

    logits: Float[Array, "rows width"]
    """As the model gave them."""

    bitmask: Integer[Array, "rows words"] | None = None
    bias: Float[Array, "rows width"] | None = None
    counts: Counts | None = None
    slots: Slots = Slots(None)
    """Where each row's part of the counts, and of any `RowEdit`, is stored."""

    drafts: Int[Array, "rows k"] | None = None
    """Tokens to count as if they had been appended, padded with -1."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowState:
    """The stored arrays from which a batch's `live`, `rules`, `keys` and `overflowed` follow.

    A GPU kernel derives those itself, in less time than XLA takes to launch a kernel that does.
    """

    table: Float[Array, "slots columns"]
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    """The parameters in the first columns of `table`."""

    live: Bool[Array, " slots"]
    seeds: UInt32[Array, "slots 2"]
    counters: tuple[Int[Array, " slots"], UInt32[Array, " slots"]] | None = None
    """The positions and attempts. Without them, `seeds` are the keys."""

    slots: Int[Array, " rows"] | None = None
    count_flags: CountFlags | None = None


class Batch(NamedTuple):
    """The rows of one step."""

    source: Source
    live: Bool[Array, " rows"]
    rules: Rules
    keys: Keys
    edits: Edits | None = None
    overflowed: Bool[Array, " rows"] | None = None
    """Rows whose counts no longer fit, where no edit would find that out."""

    state: RowState | None = None
    """Present if the call itself changes nothing that follows from it, as drafts or a temperature would."""

    @property
    def needs_edits(self) -> Bool[Array, " rows"]:
        """The other rows follow from their `source` alone."""
        return jnp.zeros_like(self.live) if self.edits is None else self.edits.wanted.any(-1)

    def rare_rows(self, known: Collection[str]) -> Bool[Array, " rows"]:
        """Those that take more than this device's part of the `source` and the `known` truncations."""
        is_rare, counts = self.needs_edits | ~self.rules.uses_only(known), self.source.counts
        if counts is None:
            return is_rare
        return is_rare | (counts.wanted & self.source.slots.are_elsewhere(len(counts.tables)))

    def can_have_rare_rows(self, known: Collection[str]) -> bool:
        has_far_counts = self.source.counts is not None and self.source.slots.split is not None
        return self.edits is not None or has_far_counts or not set(self.rules.truncations) <= set(known)


class Draw(NamedTuple):
    token_ids: Int[Array, " rows"]
    status: Int[Array, " rows"]
    odds: Float[Array, " rows"] | None = None
    """In block verification, p / q of the row's draft."""

    def of_live_rows(self, live: Bool[Array, " rows"]) -> "Draw":
        """With the other rows marked empty, and -1 wherever the status is not `OK`."""
        status = jnp.where(live, self.status, Status.EMPTY.value)
        return Draw(jnp.where(status == Status.OK, self.token_ids, -1), status, self.odds)
