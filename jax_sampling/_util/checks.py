"""Checks of single values. Each returns a plain Python value, or raises naming the field and its range."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jax_sampling._util.advice import adviser

FLOAT32_TINY, FLOAT32_MAX = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be true or false, got {value!r:.100}")
    return bool(value)


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """An integer in [low, high]."""
    allowed = f"an integer of at least {low}" if high is None else f"an integer in [{low}, {high}]"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be {allowed}, got {value!r:.100}")
    if int(value) < low or (high is not None and int(value) > high):
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return int(value)


def interval(low: float, high: float, open_low: bool, open_high: bool) -> str:
    return f"{'(' if open_low else '['}{low:g}, {high:g}{')' if open_high or high == math.inf else ']'}"


def real(
    name: str,
    value: Any,
    low: float,
    high: float = math.inf,
    *,
    open_low: bool = False,
    open_high: bool = False,
) -> float:
    """A finite number in [low, high], without the ends that are open."""
    allowed = f"a number in {interval(low, high, open_low, open_high)}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {allowed}, got {value!r:.100}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    at_open_end = (open_low and number == low) or (open_high and number == high)
    if not (math.isfinite(number) and low <= number <= high) or at_open_end:
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return number


def items(name: str, value: Any, of: str) -> tuple[Any, ...]:
    """The items of a list, tuple, set or array; None has none."""
    if value is None:
        return ()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of {of}, got {value!r:.100}")
    if getattr(value, "ndim", None) == 0:
        raise TypeError(f"{name} must be a list of {of}, got the scalar {value}")
    return tuple(value.tolist() if hasattr(value, "tolist") else value)


def token_ids(name: str, value: Any, vocab_size: int | None = None) -> tuple[int, ...]:
    """Token ids, below `vocab_size` if that is known."""
    ids = items(name, value, "token ids")
    high = None if vocab_size is None else vocab_size - 1
    # Prompts are long, so the usual case avoids a call for each id.
    if set(map(type, ids)) == {int} and min(ids) >= 0 and (high is None or max(ids) <= high):
        return ids
    return tuple(integer(f"each id in {name}", token_id, 0, high) for token_id in ids)


def token_sequences(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    sequences = tuple(token_ids(f"each of {name}", ids) for ids in items(name, value, "lists of token ids"))
    if () in sequences:
        raise ValueError(f"each of {name} must hold at least one token id, got an empty one")
    return sequences


def strings(name: str, value: Any) -> tuple[str, ...]:
    """Non-empty strings. One alone counts as a list of one."""
    texts = (value,) if isinstance(value, str) else items(name, value, "strings")
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"each of {name} must be a string, got {text!r:.100}")
        if not text:
            raise ValueError(f"each of {name} must hold at least one character, got ''")
    return texts


def biases(name: str, value: Any) -> dict[int, float]:
    """Token ids to float32 numbers, or to -inf."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must map token ids to numbers, got {value!r:.100}")
    return {
        integer(f"each id in {name}", token_id, 0): (
            -math.inf
            if isinstance(bias, numbers.Real) and bias == -math.inf
            else real(f"{name}[{token_id}], unless -inf,", bias, -FLOAT32_MAX, FLOAT32_MAX)
        )
        for token_id, bias in value.items()
    }


def at_most(name: str, size: int, limit_name: str, limit: int) -> None:
    if size > limit:
        advice = adviser().raise_limit("Limits", limit_name)
        raise ValueError(f"{name} is {size}, over the limit of {limit}; {advice}")
