"""Blocks as a TPU stores them: a tile holds the same block of eight rows.

Split into blocks row by row, the logits are copied for every reduction and gather. Viewed by tiles, they
are read where they lie.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Shaped

ROWS = 8

type Blocks = Float[Array, "rows blocks 128"]


def on_tpu(
    tiled: Callable[..., Array], plain: Callable[..., Array], values: Array, *rest: Array | None
) -> Array:
    """`tiled` on a TPU if the rows fill whole tiles, and otherwise `plain`, which gives the same."""
    if values.ndim != 3 or len(values) % ROWS or not values.size:
        return plain(values, *rest)
    return lax.platform_dependent(values, *rest, tpu=tiled, default=plain)


def _tiles(values: Shaped[Array, "rows blocks 128"]) -> Shaped[Array, "rows/8 blocks 8 128"]:
    return values.reshape(-1, ROWS, *values.shape[1:]).swapaxes(1, 2)


def reduce_blocks(reduce: Callable[..., Array], values: Blocks) -> Float[Array, "rows blocks"]:
    return lax.optimization_barrier(reduce(_tiles(values), -1).swapaxes(1, 2).reshape(values.shape[:2]))


def take_blocks(
    values: Shaped[Array, "any blocks 128"],
    indices: Int[Array, "rows n"],
    rows: Int[Array, " rows"] | None = None,
) -> Shaped[Array, "rows n 128"]:
    num_rows, num_blocks, lanes = values.shape
    rows = jnp.arange(num_rows) if rows is None else jnp.clip(rows, 0, num_rows - 1)
    group, row = jnp.divmod(rows[:, None], ROWS)
    places = (group * num_blocks + jnp.clip(indices, 0, num_blocks - 1)) * ROWS + row
    return _tiles(values).reshape(-1, lanes).at[places].get(mode="promise_in_bounds")
