"""Checks of array arguments. Shapes and dtypes are always known; values only when they come from the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sampling.ops.arrays.vocab import MAX_WIDTH
from jax_sampling.params.truncations import Parameter

ArrayInput = Any
"""A JAX or NumPy array, a number, or lists of numbers."""

type Shape = tuple[int | str, ...]
"""A name stands for any size."""


def is_on_host(value: Any) -> bool:
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


@functools.cache
def _is_of_kind(dtype: Any, kinds: tuple[Any, ...]) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in kinds)


@functools.lru_cache(1024)
def _fits(given: tuple[int, ...], shapes: tuple[Shape, ...]) -> bool:
    return any(
        len(shape) == len(given)
        and all(isinstance(a, str) or a == b for a, b in zip(shape, given, strict=True))
        for shape in shapes
    )


def _array(name: str, value: Any, kinds: tuple[Any, ...], wanted: str, shapes: tuple[Shape, ...]) -> Any:
    if not isinstance(value, np.ndarray | jax.Array):
        try:
            value = np.asarray(value) if is_on_host(value) else jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array, got {value!r}") from error
    if value.size and not _is_of_kind(value.dtype, kinds):
        given = f"{value.tolist()!r:.100}" if value.dtype == object else f"dtype {value.dtype}"
        raise TypeError(f"{name} must hold {wanted}, got {given}")

    if shapes and not _fits(value.shape, shapes):
        expected = " or ".join(str(shape).replace("'", "") for shape in shapes)
        raise ValueError(f"{name} must have shape {expected}, got {value.shape}")
    return value


def floats(name: str, value: Any, *shapes: Shape) -> Any:
    return _array(name, value, (jnp.floating,), "floats", shapes)


def logits(value: Any) -> Any:
    """Logits with any leading axes."""
    value = floats("logits", value)
    if not (value.ndim and 0 < value.shape[-1] <= MAX_WIDTH):
        raise ValueError(
            f"logits must have shape (..., width) with a width in [1, {MAX_WIDTH}], got {value.shape}"
        )
    return value


def flags(name: str, value: Any, *shapes: Shape) -> Any:
    return _array(name, value, (jnp.bool_,), "booleans", shapes)


def words(name: str, value: Any, *shapes: Shape) -> Any:
    """32-bit words, as in a bitmask or a seed."""
    if isinstance(value, list | tuple) and is_on_host(value):
        listed = _array(name, value, (jnp.integer,), "32-bit words", shapes)
        require(name, listed, "32-bit words", lambda listed: (listed >= -(2**31)) & (listed < 2**32))
        return listed.astype(np.int32)
    return _array(name, value, (jnp.int32, jnp.uint32), "32-bit words (int32 or uint32)", shapes)


def numbers(name: str, value: Any, *shapes: Shape) -> Any:
    return _array(name, value, (jnp.floating, jnp.integer), "numbers", shapes)


def integers(name: str, value: Any, *shapes: Shape) -> Any:
    return _array(name, value, (jnp.integer,), "integers", shapes)


def indices(name: str, value: Any, stop: int, *shapes: Shape, distinct: bool = False) -> Any:
    """Integers below `stop`, or -1. On a device, where nothing can raise, others count as -1."""
    value = integers(name, value, *shapes)
    require(name, value, f"in [0, {stop - 1}], or -1", lambda value: (value >= -1) & (value < stop))
    if distinct and isinstance(value, np.ndarray) and len(set(value[value >= 0])) < (value >= 0).sum():
        raise ValueError(f"{name} must not name a row twice, got {value.tolist()}")
    return value if value.dtype == np.int32 else value.astype(np.int32)


def require(name: str, value: Any, allowed: str, is_valid: Callable[[Any], Any]) -> None:
    """Refuses bad values, if they are on the host."""
    if isinstance(value, np.ndarray) and not (valid := is_valid(value)).all():
        raise ValueError(f"{name} must be {allowed}, got {value[~valid].flat[0]}")


def per_row(parameter: Parameter, value: Any, leading: tuple[int, ...]) -> Any:
    """A scalar or one value for each row, refused if it is on the host and out of range."""
    name, allowed = parameter.name, parameter.range
    if allowed.is_integer and type(value) is not bool and isinstance(value, int):
        value = min(value, MAX_WIDTH)
    value = (integers if allowed.is_integer else numbers)(name, value, (), leading)
    if not isinstance(value, np.ndarray):
        return value
    require(name, value, str(allowed), allowed.holds)
    if allowed.is_integer:
        return np.minimum(value, np.int64(MAX_WIDTH)).astype(np.int32)
    return allowed.to_float32(value)
