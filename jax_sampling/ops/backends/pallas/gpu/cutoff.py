"""Finds the exact cutoff of top-k and top-p among a row's candidates, by histograms."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int32

from jax_sampling._util.checks import FLOAT32_MAX
from jax_sampling.ops.backends.pallas.gpu.candidates import Candidates
from jax_sampling.ops.backends.pallas.gpu.histogram import Histogram
from jax_sampling.ops.backends.pallas.gpu.simt import instructions as simt
from jax_sampling.ops.backends.pallas.gpu.simt.collectives import from_sort_key, to_sort_key
from jax_sampling.ops.backends.pallas.gpu.weights import from_fixed_point, to_fixed_point
from jax_sampling.ops.backends.pallas.kernel.boundary import (
    EVERY_TIE,
    Boundary,
    compute_top_p_target,
    move_to_top_p,
)

_MAX_LINEAR_RANGE = 32.0
"""The first histogram resolves logits this far below the top. Lower ones share its last bin."""


class Bin(NamedTuple):
    """The candidates in a range of logits, and the totals of the candidates above that range."""

    min_key: Int32[Array, ""]
    max_key: Int32[Array, ""]
    size: Int32[Array, ""]
    count_above: Int32[Array, ""]
    integer_mass_above: Int32[Array, ""]
    fractional_mass_above: Int32[Array, ""]

    @property
    def mass_above(self) -> Float[Array, ""]:
        return from_fixed_point(self.integer_mass_above, self.fractional_mass_above)


class _ScannedBin(NamedTuple):
    """This thread's bin of a histogram."""

    bin: Bin
    mass_through: Float[Array, ""]
    """The mass of the bin and of all above it."""

    is_last: Bool[Array, ""]
    """Whether it is the last bin with a candidate. If no bin has one, that is bin 0."""


class Cutoff(NamedTuple):
    boundary: Boundary
    tie_count: Float[Array, ""]
    """The number of candidates at the boundary's value, of which it may keep fewer."""

    @classmethod
    def build_unbounded(cls) -> "Cutoff":
        return cls(Boundary(jnp.float32(-FLOAT32_MAX), jnp.float32(EVERY_TIE)), jnp.float32(0))


@dataclasses.dataclass(frozen=True)
class CutoffSearch:
    """Top-k and top-p start from one histogram, whose bins are linear in the logit.

    A selected bin that has several values gets a histogram of its own, whose bins are linear in the sort key.
    Each of those resolves at least 7 more of the key's 32 bits.
    """

    histogram: Histogram
    candidates: Candidates

    def find_cutoff(self) -> Cutoff:
        distribution = self.candidates.distribution
        settings = distribution.settings
        scanned, candidate_mass = self._build_first_histogram()

        def apply_top_k() -> tuple[Cutoff, Array]:
            found = self._find_value(scanned, settings.top_k, _measure_count)
            value, tie_count = from_sort_key(found.max_key), found.size.astype(jnp.float32)
            ties = jnp.minimum(settings.top_k - found.count_above.astype(jnp.float32), tie_count)
            kept_mass = found.mass_above + ties * distribution.compute_weight(value)
            return Cutoff(Boundary(value, ties), tie_count), kept_mass

        def skip_top_k() -> tuple[Cutoff, Array]:
            has_min_p = settings.log_min_p > -jnp.inf
            return Cutoff.build_unbounded(), lax.cond(
                has_min_p, candidate_mass, lambda: distribution.total_mass
            )

        cutoff, remaining_mass = lax.cond(settings.top_k > 0, apply_top_k, skip_top_k)

        def apply_top_p() -> Cutoff:
            target = compute_top_p_target(settings.top_p, remaining_mass)
            found = self._find_value(scanned, target, _measure_mass)
            value, tie_count = from_sort_key(found.max_key), found.size.astype(jnp.float32)
            weight = distribution.compute_weight(value)
            boundary = move_to_top_p(cutoff.boundary, value, target - found.mass_above, weight)
            return Cutoff(boundary, jnp.where(boundary.value == value, tie_count, cutoff.tie_count))

        return lax.cond(settings.top_p < 1, apply_top_p, lambda: cutoff)

    def _build_first_histogram(self) -> tuple[_ScannedBin, Callable[[], Array]]:
        max_logit, last_bin = self.candidates.distribution.max_logit, self.histogram.cta.thread_count - 1
        bins_per_logit = last_bin / jnp.clip(max_logit - self.candidates.threshold, 1e-6, _MAX_LINEAR_RANGE)

        def compute_bin(logit: Array) -> tuple[Array, Array]:
            bin_index = jnp.clip((max_logit - logit) * bins_per_logit, 0, last_bin)
            return logit > -jnp.inf, bin_index.astype(jnp.int32)

        scanned = self._build_histogram(compute_bin, [jnp.int32(0)] * 3)
        return scanned, lambda: self.histogram.cta.reduce_max(scanned.mass_through)

    def _find_value(
        self,
        scanned: _ScannedBin,
        target: Float[Array, ""],
        measure: Callable[[_ScannedBin], tuple[Array, Array]],
    ) -> Bin:
        """Returns the bin of the value at which the running `measure` reaches `target`, or the last."""
        cta = self.histogram.cta
        bin_bits = cta.thread_count.bit_length() - 1

        def select_bin(scanned: _ScannedBin) -> Bin:
            is_reached_above, is_reached = (each >= target for each in measure(scanned))
            is_selected = ~is_reached_above & (is_reached | scanned.is_last)
            return Bin(*cta.broadcast(scanned.bin, is_selected))

        def refine_bin(carry: tuple[Array, Bin]) -> tuple[Array, Bin]:
            unresolved_bits, parent = carry
            shift = jnp.maximum(32 - lax.clz(parent.max_key - parent.min_key) - bin_bits, 0)

            def compute_bin(logit: Array) -> tuple[Array, Array]:
                key = to_sort_key(logit)
                is_member = (key >= parent.min_key) & (key <= parent.max_key)
                return is_member, lax.shift_right_logical(parent.max_key - key, shift)

            return unresolved_bits - bin_bits, select_bin(
                self._build_histogram(compute_bin, list(parent[3:]))
            )

        def needs_refining(carry: tuple[Array, Bin]) -> Array:
            return (carry[0] > 0) & (carry[1].min_key < carry[1].max_key)

        return lax.while_loop(needs_refining, refine_bin, (jnp.int32(32), select_bin(scanned)))[1]

    def _build_histogram(
        self, compute_bin: Callable[[Array], tuple[Array, Array]], totals_above: list[Array]
    ) -> _ScannedBin:
        """`compute_bin` maps a logit to whether it is counted, and to a bin index that falls as it rises."""

        def add_logit(logit: Array, bin_index: Array) -> None:
            key, weight = to_sort_key(logit), self.candidates.distribution.compute_weight(logit)
            self.histogram.add(bin_index, [1, *to_fixed_point(weight), key, key])

        def add_logits(logits: list[Array], block_id: Array) -> None:
            for logit in logits:
                is_counted, bin_index = compute_bin(logit)
                simt.run_if(is_counted, partial(add_logit, logit, bin_index))

        self.candidates.visit(add_logits)
        *sums, min_key, max_key = self.histogram.wait_and_pop_bin()
        prefix_sums, total_count = self.histogram.cta.scan(sums)
        through = [a + b for a, b in zip(prefix_sums, totals_above, strict=True)]
        above = (a - b for a, b in zip(through, sums, strict=True))
        own_bin = Bin(min_key, max_key, sums[0], *above)
        is_last = (prefix_sums[0] == total_count) & ((sums[0] > 0) | (self.histogram.cta.thread == 0))
        return _ScannedBin(own_bin, from_fixed_point(*through[1:]), is_last)


def _measure_count(scanned: _ScannedBin) -> tuple[Float[Array, ""], Float[Array, ""]]:
    count_above = scanned.bin.count_above
    return count_above.astype(jnp.float32), (count_above + scanned.bin.size).astype(jnp.float32)


def _measure_mass(scanned: _ScannedBin) -> tuple[Float[Array, ""], Float[Array, ""]]:
    return scanned.bin.mass_above, scanned.mass_through
