"""The types of the reductions that the kernel applies to eight rows at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

ByBlock = Array
"""A number for each block of each row, or for each place in its list, in the order of `TpuRows.block_ids`."""


class Reduction(NamedTuple):
    start: float
    combine: Callable[[Array, Array], Array]
    over: Callable[..., Array]


SUM = Reduction(0.0, jnp.add, jnp.sum)
MAX = Reduction(-jnp.inf, jnp.maximum, jnp.max)
MIN = Reduction(jnp.inf, jnp.minimum, jnp.min)

Terms = Callable[[Float[Array, "..."]], list[Float[Array, "..."]]]
"""From some logits to arrays of their shape."""
