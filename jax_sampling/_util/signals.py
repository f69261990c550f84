"""Keeps signal handlers, which can raise anywhere as Ctrl-C's does, out of code that must run whole.

Python runs handlers on the main thread alone, so on other threads all of this does nothing.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

type _Handler = Callable[[int, FrameType | None], Any]

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_NUMBERS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_LONGEST_HOLD_SECONDS = 2.0
"""A signal that comes again after waiting this long goes through, so that code that hangs can be ended."""


class _Gate:
    """Stands between the signals and their handlers. Those that come while it is shut wait."""

    def __init__(self) -> None:
        self.is_shut = self.is_installed = False
        self.interruption: BaseException | None = None
        self._handlers: dict[int, _Handler] = {}
        self._waiting: dict[int, tuple[float, FrameType | None]] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        since, _ = self._waiting.setdefault(number, (time.monotonic(), frame))
        if not self.is_shut or time.monotonic() - since > _LONGEST_HOLD_SECONDS:
            self._deliver(number)

    def install(self) -> None:
        self.is_shut = self.is_installed = True
        for number in _NUMBERS:
            handler = signal.getsignal(number)
            if callable(handler) and handler is not self:
                self._handlers[number] = handler
                signal.signal(number, self)

    def uninstall(self) -> None:
        # In this order, a signal that comes half way finds either its own handler or an open gate.
        self.is_installed = False
        try:
            self.open()
        finally:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) is self:
                    signal.signal(number, handler)
            self.interruption = None  # Its traceback holds the engine.

    def open(self) -> None:
        self.is_shut = False
        if self._waiting:
            with contextlib.ExitStack() as calls:  # Each handler runs, even if another raises.
                for number in reversed(list(self._waiting)):
                    calls.callback(self._deliver, number)

    def _deliver(self, number: int) -> None:
        # If the handler raises, the gate stays shut for the clean-up that follows.
        was_shut, self.is_shut = self.is_shut, self.is_installed
        if arrival := self._waiting.pop(number, None):
            try:
                self._handlers[number](number, arrival[1])
            except (KeyboardInterrupt, SystemExit) as interruption:
                self.interruption = interruption
                raise
        self.is_shut = was_shut


_GATE = _Gate()


class held:
    """Within this, signals wait. Their handlers run at its end, or at the next `let_through`."""

    def __enter__(self) -> None:
        self._undo: Callable[[], None] | None = None
        if not _on_main_thread():
            return
        if not _GATE.is_installed:
            try:
                self._undo = _GATE.uninstall
                _GATE.install()
            except BaseException:  # A handler that was not yet behind the gate has raised.
                _GATE.uninstall()
                raise
        elif not _GATE.is_shut:
            _GATE.is_shut, self._undo = True, _GATE.open

    def __exit__(self, *_: object) -> None:
        if self._undo is not None:
            self._undo()


class let_through:
    """Within `held`, a part that may take long, and that is safe to break off anywhere.

    An interruption always comes out of it as itself. Python drops one that is raised in a callback of the
    garbage collector, and JAX turns one into a `ValueError` while it compares static arguments.
    """

    def __enter__(self) -> None:
        self._shuts_again = _GATE.is_shut and _on_main_thread()
        if self._shuts_again:
            _GATE.interruption = None
            _GATE.open()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._shuts_again:
            _GATE.is_shut = True
            if _GATE.interruption is not None and isinstance(error, Exception | None):
                raise _GATE.interruption from None


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
