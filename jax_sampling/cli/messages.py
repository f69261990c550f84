"""What the command says on standard error: always one short line, with nothing that a terminal would obey."""

import collections
import contextlib
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator

_LONGEST = 500
_MOST_REPEATS = 3
_NOTICES = "jax_sampling"
"""The logger on which the library says that it is compiling."""


def report(kind: str, message: object) -> None:
    say(as_one_line(message, f"{kind}: "))


def say(line: str) -> None:
    """A log that is closed, full or no longer read must not cost a result."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            sys.stderr.write(line + "\n")  # One write, so that no other thread's line lands within it.


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def as_one_line(message: object, prefix: str = "") -> str:
    # Cut first too, so that a huge value is not escaped whole.
    text = _shortened(describe(message), 4 * _LONGEST)
    return _shortened(_escaped(" ".join((prefix + text).split())), _LONGEST)


def report_crash(error: BaseException) -> None:
    """The traceback of an error that is no mistake of the user's. Its message may still quote their data."""
    for line in "".join(traceback.format_exception(error)).splitlines():
        say(_shortened(_escaped(_shortened(line, _LONGEST)), _LONGEST))


def describe(message: object) -> str:
    """A refusal's own words. Any other error makes no sense without its class."""
    if isinstance(message, OSError) and message.strerror:
        return f"{message.filename}: {message.strerror}" if message.filename else message.strerror
    if isinstance(message, RecursionError):
        return "it nests too deep to be read"
    if not isinstance(message, BaseException):
        return str(message)
    if isinstance(message, ValueError | TypeError | OSError) and str(message):
        return str(message)
    return f"{type(message).__name__}: {message}".removesuffix(": ")


def _escaped(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _shortened(text: str, longest: int) -> str:
    """Cuts out the middle, since a message ends in its advice."""
    return text if len(text) <= longest else f"{text[: longest // 2]} ... {text[-longest // 2 + 5 :]}"


class _Warnings(logging.Handler):
    """Reports warnings and log records. One that holds for a whole batch must not bury the other messages."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.line: int | None = None
        self._counts: collections.Counter[str] = collections.Counter()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == _NOTICES:  # These are about no line, and nothing is wrong.
            report("note", record.getMessage())
            return
        cause = record.exc_info and record.exc_info[1]
        self.show(f"{record.getMessage()}: {describe(cause)}" if cause else record.getMessage())

    def show(self, message: object, *where: object, **more: object) -> None:
        text = str(message)
        self._counts[text] += 1
        if self._counts[text] > _MOST_REPEATS:
            return
        if self.line is None:
            self._counts[text] = _MOST_REPEATS
            report("warning", text)
        else:
            is_last = self._counts[text] == _MOST_REPEATS
            report(f"warning: line {self.line}", f"{text} (not shown for later lines)" if is_last else text)


@contextlib.contextmanager
def reporting_warnings() -> Iterator[None]:
    handler, earlier = _Warnings(), logging.lastResort
    logging.lastResort = handler
    try:
        with warnings.catch_warnings():
            warnings.showwarning = handler.show
            yield
    finally:
        logging.lastResort = earlier


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    def drop(record: logging.LogRecord) -> bool:
        return False

    logging.getLogger(_NOTICES).addFilter(drop)
    try:
        yield
    finally:
        logging.getLogger(_NOTICES).removeFilter(drop)


@contextlib.contextmanager
def naming_line(number: int) -> Iterator[None]:
    """Within `reporting_warnings`, says which line of a batch the warnings are about."""
    handler = logging.lastResort
    assert isinstance(handler, _Warnings)
    handler.line = number
    try:
        with warnings.catch_warnings():  # Or Python would drop those that an earlier line has raised.
            yield
    finally:
        handler.line = None
