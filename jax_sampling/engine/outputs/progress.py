"""Shows on standard error how far a blocking call has come. A thread reads the counts, apart from steps."""

import contextlib
import datetime
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from jax_sampling._util import checks
from jax_sampling._util.reprs import plural
from jax_sampling.engine.outputs.statistics import Statistics

type UseTqdm = bool | Callable[..., Any] | None
"""None shows progress on a terminal alone. A callable makes a bar with tqdm's `update` and `close`."""

_REFRESH_SECONDS = 0.25
"""A call that is over before the first refresh draws no bar."""

_SECONDS_BETWEEN_LINES = 10.0

_STREAM_ERRORS = (OSError, ValueError)
"""A reader that has gone away, or a stream that is closed, must not cost the outputs."""


class Job(NamedTuple):
    verb: str
    noun: str
    total: int
    count_done: Callable[[], int]


class _Display(Protocol):
    def show(self, done: int, status: str) -> None: ...

    def close(self, done: int, status: str) -> None: ...


@contextlib.contextmanager
def shown(use_tqdm: UseTqdm, job: Job, statistics: Statistics) -> Iterator[None]:
    if (display := _display_for(use_tqdm, job)) is None:
        yield
        return
    read, is_over = _reader(job, statistics), threading.Event()

    def refresh() -> None:
        with contextlib.suppress(*_STREAM_ERRORS):
            while not is_over.wait(_REFRESH_SECONDS):
                display.show(*read())

    thread = threading.Thread(target=refresh, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        with contextlib.suppress(*_STREAM_ERRORS):
            display.close(*read())


def _display_for(use_tqdm: UseTqdm, job: Job) -> _Display | None:
    if callable(use_tqdm):
        return _CallersBar(use_tqdm, job)
    if (use_tqdm is not None and not checks.boolean("use_tqdm", use_tqdm)) or not job.total:
        return None
    if _is_terminal(sys.stderr) and os.environ.get("TERM") not in ("dumb", "unknown"):
        return _Bar(job)
    return _Lines(job) if use_tqdm and sys.stderr is not None else None


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # There is no stream, or it is closed.
        return False


def _reader(job: Job, statistics: Statistics) -> Callable[[], tuple[int, str]]:
    start = time.monotonic()
    read_before, written_before = statistics.prompt_tokens_computed, statistics.generated_tokens

    def read() -> tuple[int, str]:
        done = job.count_done()
        parts = [f"{done:,}/{job.total:,} {job.noun}"]
        if written := statistics.generated_tokens - written_before:
            parts.append(f"{written:,} {plural('token', written)} generated")
        elif computed := statistics.prompt_tokens_computed - read_before:
            parts.append(f"{computed:,} {plural('token', computed)} read")
        return done, ", ".join([*parts, str(datetime.timedelta(seconds=int(time.monotonic() - start)))])

    return read


class _Bar:
    """Redraws one line of a terminal, and clears it at the end. What is printed meanwhile goes above it."""

    def __init__(self, job: Job) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        self._bar = Progress(
            job.verb,
            BarColumn(bar_width=20),
            "{task.description}",
            console=Console(file=sys.stderr, force_terminal=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=_is_terminal(sys.stdout),  # Or piped output would end up on the terminal.
        )
        self._task = self._bar.add_task("", total=job.total)

    def show(self, done: int, status: str) -> None:
        self._bar.update(self._task, completed=done, description=status)
        self._bar.start()
        self._bar.refresh()

    def close(self, done: int, status: str) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


class _Lines:
    """For a log: a line now and then, and one at the end."""

    def __init__(self, job: Job) -> None:
        self._verb, self._last_line = job.verb, time.monotonic()

    def show(self, done: int, status: str) -> None:
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self.close(done, status)

    def close(self, done: int, status: str) -> None:
        self._last_line = time.monotonic()
        print(f"{self._verb}: {status}", file=sys.stderr, flush=True)


class _CallersBar:
    def __init__(self, make: Callable[..., Any], job: Job) -> None:
        self._bar, self._done = make(total=job.total, desc=job.verb), 0
        if not (hasattr(self._bar, "update") and hasattr(self._bar, "close")):  # Say so before the work.
            raise TypeError(f"use_tqdm must return a bar with update and close, got {self._bar!r:.100}")

    def show(self, done: int, status: str) -> None:
        self._bar.update(done - self._done)
        self._done = done

    def close(self, done: int, status: str) -> None:
        self.show(done, status)
        self._bar.close()
