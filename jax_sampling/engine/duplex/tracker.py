"""DuplexTracker: tells a model which rows of a step are duplex streams. It needs no Engine."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jax_sampling._util import reprs


@dataclasses.dataclass(frozen=True, kw_only=True)
class DuplexRow:
    """One duplex stream in one step. An optional field that is missing or malformed is None."""

    row_idx: int
    request_id: str
    session_id: str | None
    seq: int | None
    payload: Any
    max_tokens: int | None


class DuplexTracker:
    """Calls a model's `prepare_duplex_sampling(logits, state, rows)`, if it has one, when it is due.

    >>> class Model:
    ...     def prepare_duplex_sampling(self, logits, state, rows):
    ...         print([(row.row_idx, row.request_id, row.seq) for row in rows])
    ...         return logits
    >>> tracker, logits = DuplexTracker(Model()), np.zeros((2, 8))
    >>> tracker.track("call", seq=3)
    >>> for request_ids in (["essay", "call"], ["essay"], ["essay"]):
    ...     logits = tracker.prepare(logits, None, request_ids)
    [(1, 'call', 3)]
    []
    """

    def __init__(self, model: object) -> None:
        self._streams: dict[Hashable, DuplexRow] = {}
        self._hook: Callable[..., Any] | None = None
        self._owes_last_call = False
        self.attach(model)

    def __repr__(self) -> str:
        return reprs.call(self, streams=len(self._streams), has_hook=self.has_hook)

    def attach(self, model: object) -> None:
        """Looks for the hook again, after a model is loaded."""
        if (hook := getattr(model, "prepare_duplex_sampling", None)) != self._hook:
            self._hook, self._owes_last_call = hook, False

    @property
    def has_hook(self) -> bool:
        return self._hook is not None

    @property
    def owes_last_call(self) -> bool:
        """Whether the hook's last call had rows, so that it is still to be called with none."""
        return self._owes_last_call

    def track(
        self,
        key: Hashable,
        *,
        request_id: str | None = None,
        session_id: Any = None,
        seq: Any = None,
        payload: Any = None,
        max_tokens: Any = None,
    ) -> None:
        """Makes a request duplex, or replaces what is known of it. `request_id` is the key by default."""
        self._streams[key] = DuplexRow(
            row_idx=-1,
            request_id=str(key) if request_id is None else request_id,
            session_id=session_id if isinstance(session_id, str) and session_id else None,
            seq=_integer_or_none(seq, 0),
            payload=payload,
            max_tokens=_integer_or_none(max_tokens, 1),
        )

    def discard(self, key: Hashable) -> None:
        """Forgets a request that has ended or is no longer duplex."""
        self._streams.pop(key, None)

    def clear(self) -> None:
        """Forgets every request."""
        self._streams.clear()

    def prepare(
        self, logits: Float[Array, "rows width"], state: Any, keys: Sequence[Hashable | None]
    ) -> Float[Array, "rows width"]:
        """The logits to sample from. `keys` has each row's request, or None if the row draws nothing."""
        if self._hook is None:
            return logits
        rows = tuple(
            dataclasses.replace(self._streams[key], row_idx=row_idx)
            for row_idx, key in enumerate(keys)
            if key in self._streams
        )
        if not rows and not self._owes_last_call:
            return logits
        self._owes_last_call = bool(rows)
        prepared = self._hook(logits, state, rows)
        if prepared is None:
            return logits
        if (shape := getattr(prepared, "shape", None)) != logits.shape:
            given = type(prepared).__name__ if shape is None else f"shape {shape}"
            raise ValueError(
                f"prepare_duplex_sampling must return None or logits of shape {logits.shape}, got {given}"
            )
        return prepared


def _integer_or_none(value: Any, low: int) -> int | None:
    """A whole number, in whichever form a request's metadata has brought it: 3, "3" or 3.0."""
    if value is None or isinstance(value, bool | np.bool_):
        return None
    try:
        number = int(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if number >= low and (isinstance(value, str | bytes) or number == value) else None
