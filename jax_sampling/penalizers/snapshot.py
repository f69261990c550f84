"""Snapshot: a user's penalizer as it was when a sampler was built.

Its attributes become constants of programs that equal samplers share. So they are part of what makes
samplers equal, and a program that is traced later must still see them as they were.
"""

import collections
import dataclasses
import io
import pickle
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

_OWNER = -1
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (tuple, list, dict, set, frozenset, bytearray, collections.deque, SimpleNamespace)


class Snapshot[T]:
    """Numbers, containers, NumPy arrays and plain objects are recorded, at any depth. Anything else, such as
    a function, a JAX array or a lock, is held as it is."""

    def __init__(self, original: T) -> None:
        self.original = original
        self._held: list[Any] = []
        stream = io.BytesIO()
        try:
            _Recorder(stream, original, self._held).dump((object.__getstate__(original), _of_class(original)))
            self._record: bytes | None = stream.getvalue()
        except RecursionError:  # Too deep to record, so it equals no other and shares no program.
            self._record = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Snapshot):
            return NotImplemented
        if self._record is None:
            return self is other
        is_value = type(self.original).__eq__ is not object.__eq__
        return (
            type(self.original) is type(other.original)
            and (is_value or self.original is other.original)
            and self._record == other._record
            and all(map(_is_same, self._held, other._held))
        )

    def __hash__(self) -> int:
        return hash(self._record)

    def as_it_was(self) -> T:
        """The original itself, unless that has changed."""
        if self._record is None or Snapshot(self.original) == self:
            return self.original
        copied = object.__new__(type(self.original))
        state, of_class = _Reader(io.BytesIO(self._record), copied, self._held).load()
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(copied).update(of_class | (attributes or {}))
        for name, value in slots.items():
            object.__setattr__(copied, name, value)
        return copied


class _Recorder(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, owner: Any, held: list[Any]) -> None:
        super().__init__(stream, protocol=4)
        self._owner, self._held = owner, held

    def persistent_id(self, value: Any) -> int | None:
        if value is self._owner:
            return _OWNER
        if _is_data(value):
            return None
        self._held.append(value)
        return len(self._held) - 1


class _Reader(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, owner: Any, held: list[Any]) -> None:
        super().__init__(stream)
        self._owner, self._held = owner, held

    def persistent_load(self, index: Any) -> Any:
        return self._owner if index == _OWNER else self._held[index]


def _is_data(value: Any) -> bool:
    kind = type(value)
    if kind in _SCALARS or kind in _CONTAINERS or isinstance(value, np.ndarray | np.generic):
        return True
    # A copy of an object with `__del__` would close what the original still uses.
    if isinstance(value, type | jax.Array) or hasattr(kind, "__del__"):
        return False
    is_plain = (hasattr(value, "__dict__") or hasattr(kind, "__slots__")) and all(
        getattr(kind, hook) is getattr(object, hook)
        for hook in ("__reduce__", "__reduce_ex__", "__getstate__")
    )
    if not (is_plain or isinstance(value, _CONTAINERS) or dataclasses.is_dataclass(value)):
        return False
    try:
        value.__reduce_ex__(4)
    except (TypeError, pickle.PicklingError):  # Part of its state is an extension's.
        return False
    return True


def _of_class(value: Any) -> dict[str, Any]:
    """Its class's attributes, but for methods and properties."""
    found = collections.ChainMap(*(dict(vars(kind)) for kind in type(value).__mro__))
    return {
        name: each
        for name, each in found.items()
        if not name.startswith(("__", "_abc_")) and not hasattr(type(each), "__get__")
    }


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (
        type(first) is type(second) and isinstance(first, Hashable) and (first == second) is True
    )
