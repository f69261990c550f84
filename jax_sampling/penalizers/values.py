"""A request's values as NumPy arrays of fixed shapes and 32-bit types."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from jax_sampling._util.checks import FLOAT32_MAX, FLOAT32_TINY


def padded(ids: Any, length: int) -> Int[np.ndarray, " length"]:
    array = np.full(length, -1, np.int32)
    array[: len(ids)] = ids
    return array


def float32(value: float) -> np.float32:
    """Values beyond float32 act like its extremes, and never become 0 or inf."""
    return np.float32(value and (1 if value > 0 else -1) * min(max(abs(value), FLOAT32_TINY), FLOAT32_MAX))


def int32(value: int) -> np.int32:
    """Lengths beyond int32 are never reached."""
    return np.int32(min(value, 2**31 - 1))


def conform(name: str, value: PyTree, default: PyTree) -> PyTree:
    """A user's value as arrays like `default`."""

    def conform_leaf(like: Any, given: Any) -> np.ndarray:
        like = np.asarray(like)
        dtype = np.dtype({"f": np.float32, "i": np.int32, "u": np.uint32}.get(like.dtype.kind, like.dtype))
        allowed = f"{name} must be {dtype} of shape {like.shape}, got {given!r}"
        try:
            array = np.asarray(given)
        except ValueError as error:
            raise ValueError(allowed) from error
        if array.dtype.kind not in {"f": "fiu", "i": "iu", "u": "iu"}.get(dtype.kind, "b"):
            raise TypeError(allowed)
        with np.errstate(over="ignore"):
            converted = array.astype(dtype)
        intact = (
            np.allclose(converted, array, rtol=1e-6, atol=1e-37)
            if dtype.kind == "f"
            else (converted == array).all()
        )
        if array.shape != like.shape or not intact:
            raise ValueError(allowed)
        return converted

    try:
        jax.tree.map(lambda like, given: None, default, value)
    except ValueError as error:
        raise ValueError(f"{name} must have the structure of {default!r}, got {value!r}") from error
    return jax.tree.map(conform_leaf, default, value)
