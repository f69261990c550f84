"""Status: whether a row gave a token, and if not, why."""

import enum

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int


class Status(enum.IntEnum):
    """Whether a row gave a token, and if not, why. Every status but `OK` comes with token -1."""

    OK = 0
    EMPTY = 1
    """A padding row, or a position that `verify` did not reach."""

    NO_TOKEN = 2
    """No token is allowed."""

    NON_FINITE = 3
    """An allowed token has a logit of NaN or +inf."""

    OVERFLOW = 4
    """A history or count that a penalizer needs no longer fits."""


def status_of(
    top: Float[Array, " rows"], overflowed: Bool[Array, " rows"] | bool = False
) -> Int[Array, " rows"]:
    """From each row's highest allowed logit."""
    status = jnp.where(
        top == -jnp.inf, Status.NO_TOKEN, jnp.where(top < jnp.inf, Status.OK, Status.NON_FINITE)
    )
    return jnp.where(overflowed, Status.OVERFLOW, status).astype(jnp.int32)
