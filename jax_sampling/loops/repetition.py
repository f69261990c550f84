"""Repeats a step so many times, or until no row is left running."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from jax_sampling._util import checks
from jax_sampling.ops.arrays.varying import vary_like


def any_row(flags: Bool[Array, " rows"]) -> Bool[Array, ""]:
    """Also across a caller's `shard_map`: a model's collectives would hang if one device left early."""
    if not (axes := tuple(jax.sharding.get_abstract_mesh().manual_axes)):
        return flags.any()
    # Newer JAX reduces only over axes that are marked alike, and rows do not vary along the vocabulary's.
    return lax.pmax(vary_like(flags.any().astype(jnp.int32), lax.axis_index(axes)), axes) > 0


def repeat[T](
    advance: Callable[[Int[Array, ""], T], T],
    running: Callable[[T], Bool[Array, " rows"]],
    start: T,
    num_steps: int,
    check_every: int | None,
) -> tuple[Int[Array, ""], T]:
    """Returns the number of steps that ran, and what the last gave. `advance` also gets its step's index."""
    if check_every is None:
        return jnp.int32(num_steps), lax.fori_loop(np.int32(0), np.int32(num_steps), advance, start)
    stride = min(checks.integer("check_every, which is static,", check_every, 1), num_steps)

    def goes_on(loop: tuple[Array, T]) -> Array:
        return (loop[0] < num_steps) & any_row(running(loop[1]))

    def until_next_check(loop: tuple[Array, T]) -> tuple[Array, T]:
        index, carry = loop
        if stride == 1:
            return index + 1, advance(index, carry)
        end = jnp.minimum(index + stride, num_steps)
        return end, lax.fori_loop(index, end, advance, carry)

    return lax.while_loop(goes_on, until_next_check, (jnp.int32(0), start))
