"""Says that JAX is compiling, while the user is still waiting for it.

JAX tells its monitoring listeners when it starts and ends tracing, lowering or compiling a program. A call
whose programs are all compiled causes no such event, so none of the work here falls on it.
"""

import functools
import logging
import math
import threading
import time

import jax

_log = logging.getLogger("jax_sampling")

_COMPILE_EVENTS = "/jax/core/compile/"

_PATIENCE_SECONDS = 2.0
"""This much compiling gets a notice, whether it is one program or many small ones."""

_SECONDS_BETWEEN_NOTICES = 10.0


class _Watched(threading.local):
    notices: "CompileNotices | None" = None


_WATCHED = _Watched()


class CompileNotices:
    """Within `with notices:`, long compiling on this thread is logged. It keeps its totals between uses."""

    def __init__(self) -> None:
        _listen()
        self._seconds = self._seconds_at_last_notice = 0.0
        self._last_notice = -math.inf
        self._outer: list[CompileNotices | None] = []
        self._depth = 0  # Tracing one program traces those within it.
        self._started, self._ended = 0.0, threading.Event()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._outer.append(_WATCHED.notices)
        _WATCHED.notices = self

    def __exit__(self, *_: object) -> None:
        _WATCHED.notices = self._outer.pop()
        if self._depth:  # Ctrl-C came between an event's start and its end.
            self._depth = 0
            self._ended.set()

    def note_start(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._started, self._ended = time.monotonic(), threading.Event()
            arguments = (self._ended, self._started - self._seconds)
            threading.Thread(
                target=self._announce, args=arguments, name="compile notices", daemon=True
            ).start()

    def note_end(self) -> None:
        if self._depth == 1:
            self._ended.set()
            self._seconds += time.monotonic() - self._started
        self._depth = max(self._depth - 1, 0)

    def _announce(self, ended: threading.Event, origin: float) -> None:
        """Runs beside the compiler. `origin` is when it would have begun, had it never paused."""
        while not ended.wait(max(self._seconds_until_due(origin), 0)):
            with self._lock:  # The last compilation's thread may just have given this notice.
                if self._seconds_until_due(origin) <= 0:
                    self._give_notice(origin)

    def _seconds_until_due(self, origin: float) -> float:
        after_more_compiling = origin + self._seconds_at_last_notice + _PATIENCE_SECONDS
        return max(after_more_compiling, self._last_notice + _SECONDS_BETWEEN_NOTICES) - time.monotonic()

    def _give_notice(self, origin: float) -> None:
        is_first, self._last_notice = self._last_notice == -math.inf, time.monotonic()
        self._seconds_at_last_notice = self._last_notice - origin
        # As a warning, since Python shows nothing lower to a program that has not set up logging.
        _log.warning(
            "jax_sampling is compiling (%.0f s so far).%s",
            self._seconds_at_last_notice,
            _explanation() if is_first else "",
        )


def _explanation() -> str:
    has_cache = jax.config.values["jax_compilation_cache_dir"]
    advice = "" if has_cache else " Set JAX_COMPILATION_CACHE_DIR to a folder to shorten later runs."
    return f" Each new shape of batch compiles once.{advice}"


@functools.cache
def _listen() -> None:
    jax.monitoring.register_scalar_listener(_on_start)
    jax.monitoring.register_event_duration_secs_listener(_on_end)


def _on_start(event: str, value: float, **_: str | int) -> None:
    if _WATCHED.notices is not None and event.startswith(_COMPILE_EVENTS):
        _WATCHED.notices.note_start()


def _on_end(event: str, duration_secs: float, **_: str | int) -> None:
    if _WATCHED.notices is not None and event.startswith(_COMPILE_EVENTS):
        _WATCHED.notices.note_end()
