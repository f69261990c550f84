"""Checked reads of the values in config.json."""

import math
from collections.abc import Mapping
from typing import Any


def count(fields: Mapping[str, Any], name: str, default: int | None = None) -> int:
    """A positive integer; required if there is no default."""
    value = _get(fields, name, default)
    if not _is_number(value) or value < 1 or value != int(value):
        raise ValueError(f"config.json: {name} must be a positive integer, not {value!r}")
    return int(value)


def positive(fields: Mapping[str, Any], name: str, default: float | None = None) -> float:
    """A positive number; required if there is no default."""
    value = _get(fields, name, default)
    if not _is_number(value) or value <= 0:
        raise ValueError(f"config.json: {name} must be a positive number, not {value!r}")
    return float(value)


def flag(fields: Mapping[str, Any], name: str, default: bool = False) -> bool:
    """True or false."""
    value = _get(fields, name, default)
    if not isinstance(value, bool):
        raise ValueError(f"config.json: {name} must be true or false, not {value!r}")
    return value


def _get(fields: Mapping[str, Any], name: str, default: Any) -> Any:
    value = default if fields.get(name) is None else fields[name]
    if value is None:
        raise ValueError(f"config.json: {name} is missing")
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
