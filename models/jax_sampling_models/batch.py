"""Checks a batch on the host, since the device would clamp or drop a bad index without a word."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike


def indices(name: str, values: ArrayLike, low: int, high: int) -> np.ndarray:
    """A private int32 copy of `values`, which the caller may reuse while the device still works."""
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a list of integers, not {array.dtype} of shape {array.shape}")
    outside = array[(array < low) | (array >= high)]
    if outside.size:
        raise ValueError(f"{name} must be from {low} to {high - 1}, not {outside[0]}")
    return array.astype(np.int32)


def tokens(token_ids: ArrayLike, width: int, weights: jax.Array) -> np.ndarray | jax.Array:
    """Like `indices`, but an array on a device is not read, since it may still be being computed."""
    if not isinstance(token_ids, jax.Array):
        return indices("token_ids", token_ids, 0, width)
    if token_ids.ndim != 1 or token_ids.dtype.kind not in "iu":
        raise ValueError(
            f"token_ids must be a list of integers, not {token_ids.dtype} of shape {token_ids.shape}"
        )
    return beside(weights, token_ids)


def traceable_indices(name: str, values: Any, high: int) -> np.ndarray | jax.Array:
    """Integers of any shape from -1 to below `high`. Those of a JAX array are not read, so not checked."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        array = jnp.asarray(values)
        if array.dtype.kind not in "iu":
            raise ValueError(f"{name} must be integers, not {array.dtype}")
        return array
    try:
        on_host = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must have rows of one length: pad them with -1") from None
    return indices(name, on_host.ravel(), -1, high).reshape(on_host.shape)


def beside(weights: jax.Array, array: jax.Array) -> jax.Array:
    """On the device of the weights: an array on a mesh would draw the whole model onto that mesh."""
    is_there = array.sharding.device_set == weights.sharding.device_set
    return array if is_there else jax.device_put(array, weights.sharding)


def check_layout(token_ids: np.ndarray | jax.Array, slots: np.ndarray, positions: np.ndarray) -> None:
    """Each slot has one run of consecutive positions, and padding comes last."""
    if not len(token_ids) == len(slots) == len(positions) > 0:
        raise ValueError(
            "token_ids, slots and positions must have one length of at least 1, "
            f"not {len(token_ids)}, {len(slots)} and {len(positions)}"
        )
    num_real = np.count_nonzero(slots >= 0)
    slots, positions = slots[:num_real], positions[:num_real]
    if (slots < 0).any():
        raise ValueError("padding tokens (slot -1) must come last")
    continues = slots[1:] == slots[:-1]
    if num_real - np.count_nonzero(continues) != len(set(slots.tolist())):
        raise ValueError("the tokens of a slot must be adjacent")
    if (np.diff(positions)[continues] != 1).any():
        raise ValueError("the tokens of a slot must be at consecutive positions")
