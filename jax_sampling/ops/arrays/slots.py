"""Finding the state rows that belong to a step's logits rows, without copying the state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jax_sampling.ops.arrays.rows import Select, all_rows, take_rows
from jax_sampling.ops.arrays.sharding import Split


class Slots(NamedTuple):
    indices: Int[Array, " rows"] | None
    """Each logits row's row in this device's part of the state. None if they are the same."""

    split: Split | None = None
    """Given if a row's slot may be on another device."""

    all_local: Bool[Array, ""] | None = None

    @classmethod
    def of(cls, rows: Int[Array, " rows"] | None, local_slots: int, split: Split) -> "Slots":
        if rows is None or split.row_shards == 1:
            return cls(rows)
        indices = rows - split.first_row(local_slots)
        elsewhere = (rows >= 0) & ((indices < 0) | (indices >= local_slots))
        return cls(indices, split, lax.psum(elsewhere.sum(), split.row_axes) == 0)

    def repeated(self, num_rows: int, times: int) -> "Slots":
        """For logits with several positions in each row."""
        indices = jnp.arange(num_rows, dtype=jnp.int32) if self.indices is None else self.indices
        return self._replace(indices=jnp.repeat(indices, times))

    def are_elsewhere(self, local_slots: int) -> Bool[Array, " rows"] | bool:
        """Whether each row's slot is on another device, or nowhere."""
        if self.indices is None or self.split is None:
            return False
        return (self.indices < 0) | (self.indices >= local_slots)

    def load(self, tree: Any, select: Select = all_rows) -> Any:
        """A row with no slot is empty."""
        if self.indices is None:
            return select(tree)
        indices, split = select(self.indices), self.split
        if split is None:
            return take_rows(tree, indices)

        def fetch(rows: Array) -> Array:
            first = split.first_row(len(rows))
            wanted = lax.all_gather(indices + first, split.row_axes, tiled=True)
            found = take_rows(rows.astype(jnp.uint8) if rows.dtype == bool else rows, wanted - first)
            return lax.psum_scatter(found, split.row_axes, tiled=True).astype(rows.dtype)

        return lax.cond(self.all_local, lambda: take_rows(tree, indices), lambda: jax.tree.map(fetch, tree))
