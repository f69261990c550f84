"""AllRows: every row at once. It runs on any device, and on a split vocabulary."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jax_sampling.ops.arrays.rows import Select, all_rows, where_rows
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import blocks
from jax_sampling.ops.backends.general.pivot_search import find_boundary, last_of_ties
from jax_sampling.ops.draw.cutoff import Cutoff
from jax_sampling.ops.draw.rules import Rules, log_weigher
from jax_sampling.ops.draw.survivors import Survivors
from jax_sampling.ops.draw.top_k_top_p import top_k_top_p_cutoff
from jax_sampling.ops.draw.worker import RowWork, RowWorker


@dataclasses.dataclass(frozen=True)
class AllRows(RowWorker):
    row_axes: tuple[str, ...] = ()
    """The mesh axes over which the rows are split, if their devices must take the same branches."""

    def any_row(self, wanted: Bool[Array, " rows"]) -> Bool[Array, ""]:
        # Branches hold collectives, so every device must take the same one.
        return lax.psum(wanted.sum(), self.row_axes) > 0 if self.row_axes else wanted.any()

    def when[T](self, wanted: Bool[Array, " rows"], change: Callable[[T], T], value: T) -> T:
        return lax.cond(self.any_row(wanted), change, all_rows, vary_like(value, wanted))

    def group[T](self, wanted: Bool[Array, " rows"], steps: Callable[[T], T], value: T) -> T:
        # On a GPU each `cond` may wait for the host, and anywhere a skipped one may copy the logits.
        return self.when(wanted, steps, value)

    def for_wanted[T](self, wanted: Bool[Array, " rows"], work: RowWork, value: T) -> T:
        return self.either(
            wanted,
            lambda: where_rows(wanted, jax.vmap(work.change)(value, work.load()), value),
            lambda: value,
        )

    def map_rows[T](self, function: Callable[[Select], T], num_rows: int) -> T:
        return function(all_rows)

    def search(
        self,
        row: Survivors,
        temperature: Float[Array, " rows"] | None,
        target: Float[Array, " rows"],
        wanted: Bool[Array, " rows"],
    ) -> Cutoff:
        log_weights = None if temperature is None else log_weigher(row.top[:, None], temperature[:, None])

        def measure(logits: Float[Array, "rows n m"]) -> Float[Array, "rows n m"]:
            return jnp.ones_like(logits) if log_weights is None else jnp.exp(log_weights(logits))

        scores = blocks(row.logits, -jnp.inf)
        value, above = find_boundary(scores, measure, target, row.top, wanted, self.vocab, self.any_row)
        num_ties = jnp.ceil((target - above) / measure(value[:, None, None])[:, 0, 0])
        return Cutoff(value, last_of_ties(scores, value, num_ties, self.vocab))

    def threshold(
        self,
        scores: Float[Array, "rows width"],
        masses: Float[Array, "rows width"],
        target: Float[Array, " rows"],
    ) -> Float[Array, " rows"]:
        top, masses, scores = self.vocab.max(scores), blocks(masses, 0), blocks(scores, -jnp.inf)
        return find_boundary(
            scores, lambda _: masses, target, top, jnp.isfinite(top), self.vocab, self.any_row
        ).value

    def cutoff(self, logits: Float[Array, "rows width"], top: Float[Array, " rows"], rules: Rules) -> Cutoff:
        return top_k_top_p_cutoff(self, logits, top, rules)
