"""How eight rows lie in a TPU's registers, each of which has 8 sublanes of 128 lanes.

A register holds one block of every row. A tile is 16 consecutive blocks, and a segment 128 tiles. A number
for each block of a segment takes 16 registers: the lane is its tile, and the register its place in it.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, Shaped

ROWS, LANES = 8, 128
TILE = LANES // ROWS
SEGMENT = LANES * TILE

Register = Shaped[Array, "8 128"]


def iota(shape: tuple[int, ...], axis: int) -> Int[Array, "..."]:
    return lax.broadcasted_iota(jnp.int32, shape, axis % len(shape))


def at_lanes(values: Shaped[Array, "n 128"], lanes: Int[Array, "n 128"]) -> Shaped[Array, "n 128"]:
    return jnp.take_along_axis(values, lanes, 1, mode="promise_in_bounds")
