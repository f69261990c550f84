"""Which blocks can hold a kept token, and the cut-off among those."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.vocab import BLOCK
from jax_sampling.ops.backends.pallas.kernel.boundary import (
    EVERY_TIE,
    Boundary,
    compute_top_p_target,
    move_to_top_p,
)
from jax_sampling.ops.backends.pallas.kernel.task import WIDEST, PerRow, Settings
from jax_sampling.ops.backends.pallas.tpu.reductions import MIN, SUM, ByBlock
from jax_sampling.ops.backends.pallas.tpu.rows import TpuListed, TpuRows
from jax_sampling.ops.backends.pallas.tpu.search import Ends, Start, over, search
from jax_sampling.ops.draw.rules import relative_to_top


@dataclasses.dataclass(frozen=True)
class Cut:
    rows: TpuRows
    settings: Settings
    top: PerRow
    wanted: PerRow
    """The live rows whose top is finite."""

    def weights(self, logits: Array) -> Array:
        return jnp.exp(relative_to_top(logits, self.top, self.settings.sharpness))

    @property
    def has_top_k(self) -> PerRow:
        return self.wanted & (self.settings.top_k > 0)

    @property
    def has_top_p(self) -> PerRow:
        return self.wanted & (self.settings.top_p < 1)

    @property
    def has_min_p(self) -> PerRow:
        return self.wanted & (self.settings.log_min_p > -jnp.inf)

    @property
    def truncates(self) -> PerRow:
        return self.has_top_k | self.has_top_p | self.has_min_p

    def find(self, maxima: ByBlock, masses: ByBlock) -> tuple[TpuListed, Boundary]:
        """From each block's highest logit and total weight. A row that truncates nothing lists nothing."""
        total = self.rows.reduce(masses, SUM)
        least_maximum, start = self._floor(maxima, masses, total)
        chosen = self.truncates & (maxima >= least_maximum) & (self._above_min_p(maxima) > -jnp.inf)
        listed = self.rows.shortlist(chosen, self._above_min_p)
        return listed, self._top_p(listed, self._top_k(listed, start), start, total)

    def _above_min_p(self, logits: Array) -> Array:
        relative = relative_to_top(logits, self.top, self.settings.sharpness)
        return keep(logits, relative >= self.settings.log_min_p)

    def _floor(self, maxima: ByBlock, masses: ByBlock, total: PerRow) -> tuple[PerRow, Start]:
        """The least maximum of a block that can hold a kept token, and where to look for the cut-off.

        A block that reaches above a pivot has at least one token there. It has all of its mass there too,
        but for at most 127 tokens of the pivot's weight.
        """
        by_count, settings = self.has_top_k, self.settings
        sure, most = jnp.where(by_count, 1.0, self.weights(maxima)), jnp.where(by_count, 0.0, masses)
        lowest = self.rows.reduce(jnp.where(maxima > -jnp.inf, maxima, jnp.inf), MIN)
        is_greedy = settings.top_k == 1
        wanted = by_count | (self.has_top_p & ~self.has_min_p)  # With `min_p`, the total is not yet known.
        ends = search(
            "floor",
            self.rows,
            over(self.rows, maxima),
            lambda _, pivot: jnp.maximum(sure, most - (BLOCK - 1) * self.weights(pivot)),
            jnp.where(by_count, settings.top_k, compute_top_p_target(settings.top_p, total)),
            Start(jnp.where(is_greedy, self.top, lowest), self.top),
            wanted,
        )
        is_found = is_greedy | (ends.enough > -jnp.inf)
        low = jnp.where(by_count & is_found, ends.high, ends.enough)
        return keep(ends.high, wanted), Start(low, self.top, is_near_low=is_found)

    def _top_k(self, listed: TpuListed, start: Start) -> Boundary:
        top_k, wanted = self.settings.top_k, self.has_top_k
        ends = self._search("top_k", listed, jnp.ones_like, top_k, start, wanted)
        return Boundary(keep(ends.high, wanted), jnp.where(wanted, top_k - ends.above, EVERY_TIE))

    def _top_p(self, listed: TpuListed, survivors: Boundary, start: Start, total: PerRow) -> Boundary:
        was_cut = self.has_top_p & (self.has_top_k | self.has_min_p)
        above, ties = listed.reduce(lambda logits: self.around(survivors.value, logits), [SUM, SUM], was_cut)
        surviving = above + jnp.minimum(ties, survivors.ties) * self.weights(survivors.value)
        target = compute_top_p_target(self.settings.top_p, jnp.where(was_cut, surviving, total))
        low = jnp.maximum(jnp.maximum(start.low, survivors.value), self._negligible())
        start = Start(low, self.top, start.is_near_low & ~was_cut)
        ends = self._search("top_p", listed, self.weights, target, start, self.has_top_p)
        boundary = move_to_top_p(survivors, ends.high, target - ends.above, self.weights(ends.high))
        return jax.tree.map(partial(jnp.where, self.has_top_p), boundary, survivors)

    def _negligible(self) -> PerRow:
        """However many tokens lie under this value, they weigh less than top-p leaves out."""
        relative = jnp.log((1 - self.settings.top_p) * (1 / WIDEST))
        return self.top + relative / self.settings.sharpness * 4

    def _search(
        self,
        name: str,
        listed: TpuListed,
        measure: Callable[[Array], Array],
        target: PerRow,
        start: Start,
        wanted: PerRow,
    ) -> Ends:
        return search(
            name, self.rows, listed.reduce, lambda logits, _: measure(logits), target, start, wanted
        )

    def around(self, value: PerRow, logits: Array) -> list[Array]:
        """The weights above a value, and a 1 for each token at it."""
        return [jnp.where(logits > value, self.weights(logits), 0.0), jnp.where(logits == value, 1.0, 0.0)]
