"""Reprs that fit on a screen, however long the prompt or the list of ids."""

import dataclasses
import enum
import itertools
from collections.abc import Collection, Mapping
from typing import Any

_MOST_ITEMS, _MOST_CHARACTERS, _DEEPEST = 8, 200, 4


def call(owner: object, /, **values: Any) -> str:
    """The owner's class with these values, in the form of a call."""
    return f"{type(owner).__name__}({', '.join(f'{name}={short(each)}' for name, each in values.items())})"


def changed_fields(owner: Any, counted: Collection[str] = ()) -> str:
    """A dataclass, without the fields that have their defaults. Of `counted` lists, only the length shows."""
    parts = [
        f"{field.name}={short(value, 0 if field.name in counted else _DEEPEST)}"
        for field in dataclasses.fields(owner)
        if field.repr and not _is(value := getattr(owner, field.name), field.default)
    ]
    return f"{type(owner).__name__}({', '.join(parts)})"


def plural(noun: str, count: int) -> str:
    """The noun as it reads after this number."""
    return noun if count == 1 else f"{noun}s"


def _is(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, type(default)) and value == default)


def short(value: Any, depth: int = _DEEPEST) -> str:
    """
    >>> short(list(range(100)))
    '[0, 1, 2, 3, 4, 5, 6, 7, ... 92 more]'
    """
    if isinstance(value, enum.StrEnum):
        return repr(value.value)
    if isinstance(value, str) and len(value) > _MOST_CHARACTERS:
        return f"{value[:_MOST_CHARACTERS]!r}... {len(value) - _MOST_CHARACTERS} more"
    if type(value) not in (list, tuple, dict):
        return repr(value)
    first = itertools.islice(value, _MOST_ITEMS if depth else 0)
    if isinstance(value, Mapping):
        parts = [f"{short(key, depth - 1)}: {short(value[key], depth - 1)}" for key in first]
    else:
        parts = [short(item, depth - 1) for item in first]
    if left_out := len(value) - len(parts):
        parts.append(f"... {left_out} more" if parts else f"... {left_out} in all")
    if isinstance(value, tuple):
        return f"({parts[0]},)" if len(value) == 1 else f"({', '.join(parts)})"
    return f"[{', '.join(parts)}]" if isinstance(value, list) else f"{{{', '.join(parts)}}}"
