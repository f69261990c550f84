"""A row's prompt and output, and the earlier runs that its next token could repeat."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab

CHUNK = 1024
"""The history is searched a chunk at a time, so the cost follows its length and not its capacity."""


@exportable
class History(NamedTuple):
    tokens: Int[Array, " capacity"]
    length: Int[Array, ""]
    """Over the capacity once tokens have been lost."""

    @classmethod
    def of(cls, prompt_ids: Int[Array, " n"], capacity: int) -> "History":
        """From a prompt that is padded with -1 on either side."""
        present = prompt_ids >= 0
        places = jnp.where(present, jnp.cumsum(present) - 1, capacity)
        return cls(
            jnp.zeros(capacity, jnp.int32).at[places].set(prompt_ids, mode="drop"),
            present.sum(dtype=jnp.int32),
        )

    @property
    def overflowed(self) -> Bool[Array, ""]:
        return self.length > len(self.tokens)

    def append(self, token_id: Int[Array, ""]) -> "History":
        present = token_id >= 0
        place = jnp.where(present, self.length, len(self.tokens))
        return History(
            self.tokens.at[place].set(token_id, mode="drop"), self.length + (present & ~self.overflowed)
        )

    def length_since(self, is_marked: Callable[[Int[Array, " n"]], Bool[Array, " n"]]) -> Int[Array, ""]:
        """How many tokens follow the last marked one."""

        def find(last: Array, places: Array, token_ids: Array) -> Array:
            return jnp.where((token_ids >= 0) & is_marked(token_ids), places, last).max()

        return self.length - 1 - self._fold(find, jnp.int32(-1))

    def worst_repeats(
        self,
        cost: Callable[[Int[Array, " n"], Int[Array, " n"]], Float[Array, " n"]],
        longest: Int[Array, ""],
        vocab: Vocab,
    ) -> Float[Array, " width"]:
        """For each token, the highest `cost(token, length)` of a run that it followed and that the history
        now ends with. Runs are measured up to `longest`. A token that is not in the history costs 0."""

        def add(costs: Array, places: Array, followers: Array) -> Array:
            def extend(runs: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                back, growing, lengths = runs
                growing &= (places >= back) & (self._at(places - back) == self._at(self.length - back))
                return back + 1, growing, lengths + growing

            start = vary_like((jnp.int32(1), followers >= 0, jnp.zeros(CHUNK, jnp.int32)), self)
            *_, lengths = lax.while_loop(lambda runs: runs[1].any() & (runs[0] <= longest), extend, start)
            return costs.at[vocab.columns(followers)].max(cost(followers, lengths), mode="drop")

        return self._fold(add, vary_like(jnp.zeros(vocab.width, jnp.float32), vocab.first_id))

    def _at(self, places: Int[Array, "..."]) -> Int[Array, "..."]:
        return self.tokens.at[places].get(mode="fill", fill_value=-1, wrap_negative_indices=False)

    def _fold(
        self, visit: Callable[[Array, Int[Array, " n"], Int[Array, " n"]], Array], start: Array
    ) -> Array:
        """Visits the places and tokens of each chunk in turn. Tokens beyond the end are -1."""

        def visit_chunk(chunk: Array, result: Array) -> Array:
            places = chunk * CHUNK + jnp.arange(CHUNK, dtype=jnp.int32)
            return visit(result, places, jnp.where(places < self.length, self._at(places), -1))

        chunks = -(-jnp.minimum(self.length, len(self.tokens)) // CHUNK)
        return lax.fori_loop(jnp.zeros_like(chunks), chunks, visit_chunk, vary_like(start, self))
