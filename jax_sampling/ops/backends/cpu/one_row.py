"""OneRow: on a CPU, whole rows go one at a time, in the cache, and skip whatever they do not use."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jax_sampling.ops.arrays.rows import Select, select_row
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.backends.cpu.bracket_search import Goal, Row, bracket_search
from jax_sampling.ops.draw.cutoff import Cutoff
from jax_sampling.ops.draw.rules import Rules, weights
from jax_sampling.ops.draw.survivors import Survivors
from jax_sampling.ops.draw.top_k_top_p import top_k_top_p_cutoff
from jax_sampling.ops.draw.worker import RowWork, RowWorker


def _only_row[T](tree: T) -> T:
    return jax.tree.map(lambda values: values[0], tree)


def _as_rows[T](tree: T) -> T:
    return jax.tree.map(lambda values: values[None], tree)


@dataclasses.dataclass(frozen=True)
class OneRow(RowWorker):
    def when[T](self, wanted: Bool[Array, " rows"], change: Callable[[T], T], value: T) -> T:
        # A skipped `cond` would copy the row, where a loop that never runs costs nothing. But XLA hoists work
        # out of loops, to where it always runs, and the `cond` inside stops that.
        def run_once(carry: tuple[Array, T]) -> tuple[Array, T]:
            pending, value = carry
            return ~pending, lax.cond(pending, change, lambda value: value, value)

        return lax.while_loop(lambda carry: carry[0], run_once, (wanted.any(), vary_like(value, wanted)))[1]

    def for_wanted[T](self, wanted: Bool[Array, " 1"], work: RowWork, value: T) -> T:
        return _as_rows(
            self.when(wanted, lambda row: work.change(row, _only_row(work.load())), _only_row(value))
        )

    def map_rows[T](self, function: Callable[[Select], T], num_rows: int) -> T:
        results = lax.map(lambda row: function(select_row(row)), jnp.arange(num_rows))
        return jax.tree.map(lambda values: values[:, 0], results)

    def search(
        self,
        row: Survivors,
        temperature: Float[Array, " 1"] | None,
        target: Float[Array, " 1"],
        wanted: Bool[Array, " 1"],
    ) -> Cutoff:
        masses = jnp.ones((1, 1), jnp.float32) if temperature is None else weights(*row, temperature)
        return _search(Row.of(row.logits, masses), row.top[0], Goal(temperature is None, target[0]))

    def threshold(
        self, scores: Float[Array, "1 width"], masses: Float[Array, "1 width"], target: Float[Array, " 1"]
    ) -> Float[Array, " 1"]:
        return _search(Row.of(scores, masses), self.vocab.max(scores)[0], Goal(False, target[0])).value

    def cutoff(self, logits: Float[Array, "1 width"], top: Float[Array, " 1"], rules: Rules) -> Cutoff:
        return top_k_top_p_cutoff(self, logits, top, rules)


def _search(row: Row, top: Float[Array, ""], goal: Goal) -> Cutoff:
    return bracket_search(row, row.whole(), top, goal).long.prefix.cutoff
