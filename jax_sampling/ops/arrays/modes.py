"""JAX's strict modes are the caller's: they check its code and its arrays, and change no program here."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

_callers: contextvars.ContextVar[tuple[str, str] | None] = contextvars.ContextVar("promotion", default=None)
"""The caller's rank and dtype promotion, while the library's own are in force."""


@contextlib.contextmanager
def _promoting(rank: str, dtype: str, callers: tuple[str, str] | None) -> Iterator[None]:
    token = _callers.set(callers)
    try:
        with jax.numpy_rank_promotion(rank), jax.numpy_dtype_promotion(dtype):
            yield
    finally:
        _callers.reset(token)


def standard_promotion[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For each way into traced code, whose formulas broadcast over any leading axes. It goes under `jit`."""

    @functools.wraps(function)
    def promoting(*args: P.args, **kwargs: P.kwargs) -> T:
        callers = _callers.get() or (jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value)
        with _promoting("allow", "standard", callers):
            return function(*args, **kwargs)

    return promoting


def callers_promotion() -> contextlib.AbstractContextManager[None]:
    """For a call back into the caller's code, such as a penalizer or a model."""
    callers = _callers.get()
    return contextlib.nullcontext() if callers is None else _promoting(*callers, None)


def sending(*arrays: Any) -> contextlib.AbstractContextManager[Any]:
    """Lets numbers and parameters go to the device, as explicit transfers.

    If one of the caller's `arrays` is on the host, that is what a transfer guard is there to find.
    """
    guard = jax.config.jax_transfer_guard_host_to_device
    if guard not in ("log", "disallow") or any(isinstance(each, np.ndarray) and each.ndim for each in arrays):
        return contextlib.nullcontext()
    return jax.transfer_guard_host_to_device("allow")
