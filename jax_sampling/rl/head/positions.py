"""Positions: a trainer's inputs as one flat list, and a loop over chunks of those that need some work."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_sampling.ops.arrays.rows import take_rows
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.draw.kept_sets import KeptSets


class Positions(NamedTuple):
    hidden: Float[Array, "positions d"]
    token_ids: Int[Array, " positions"]
    temperature: Float[Array, " positions"]
    kept: KeptSets | None

    @property
    def listed(self) -> Bool[Array, " positions"]:
        """Those whose softmax is over the ids in their kept set."""
        return (self.token_ids >= 0) & (False if self.kept is None else ~self.kept.overflowed)

    @property
    def unlisted(self) -> Bool[Array, " positions"]:
        """Those that take the head's whole width. Padding is neither."""
        return (self.token_ids >= 0) & ~self.listed

    def take(self, indices: Int[Array, " chunk"]) -> "Positions":
        """An index past the end gives padding, with a hidden state of zeros."""
        taken, inside = take_rows(self, indices), indices < len(self.hidden)
        return taken._replace(
            token_ids=jnp.where(inside, taken.token_ids, -1),
            temperature=jnp.where(inside, taken.temperature, 1),
        )


def for_chunks[T](
    wanted: Bool[Array, " positions"], size: int, body: Callable[[Int[Array, " size"], T], T], start: T
) -> T:
    """Gives `body` the indices of the wanted positions, `size` at a time, and last some past the end."""
    count = len(wanted)
    (indices,) = jnp.nonzero(wanted, size=-(-count // size) * size, fill_value=count)
    chunks, needed = indices.astype(jnp.int32).reshape(-1, size), -(-wanted.sum(dtype=jnp.int32) // size)
    return lax.fori_loop(0, needed, lambda turn, carry: body(chunks[turn], carry), vary_like(start, wanted))


def even_size(count: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of about `most` that cover `count`, so that little is left over."""
    parts = -(-count // most)
    return min(count, -(-count // (parts * multiple)) * multiple)
