"""Where results go: never into a file that the run reads, nor into one that another run is writing."""

import contextlib
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, BinaryIO

from jax_sampling._util import text_files
from jax_sampling.cli.messages import describe, report

type Place = Path | IO[Any]
_REQUEST_KEY = re.compile(r'"(prompt|messages)"\s*:')
_RESULT_KEY = re.compile(r'"digest"|"id": "batch_req_')


def refuse_inputs(path: Path | None, inputs: Mapping[Place, str]) -> None:
    """Raises if the output, or else standard output, is one of these files under any name or redirect."""
    if written := _regular_file(path or sys.stdout):
        for place, role in inputs.items():
            if (read := _regular_file(place)) and os.path.samestat(read, written):
                name = "standard output" if path is None else "--output"
                raise ValueError(f"{name} must not be {role}" + (f", got {path}" if path else ""))


def refuse_piped_input(path: Path, source: Place) -> None:
    """A pipe does not tell which file fills it, so a file of requests is not replaced while one is read."""
    if _regular_file(source) or not _regular_file(path):
        return
    with path.open("rb") as file:
        start = "".join(text_files.lines(file.read(2**20)))
    if _REQUEST_KEY.search(start) and not _RESULT_KEY.search(start):
        raise ValueError(
            f"--output must not be the input file, and {path} holds requests, which may be those that were "
            "piped in; name another file"
        )


def _regular_file(place: Place) -> os.stat_result | None:
    try:
        status = os.stat(place if isinstance(place, Path) else place.fileno())
    except (OSError, ValueError):  # Absent, or a stream in memory.
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def is_file(place: Place) -> bool:
    return _regular_file(place) is not None


def stored_bytes(results: BinaryIO) -> int:
    """The size of a file. A device or a pipe stores nothing."""
    status = _regular_file(results)
    return status.st_size if status else 0


@contextlib.contextmanager
def open_results(path: Path | None) -> Iterator[BinaryIO]:
    """Opens for appending, and keeps other runs out until this one ends, however it ends."""
    if path is None:
        yield sys.stdout.buffer
    elif path.exists() and not path.is_file():
        with path.open("ab") as device:
            yield device
    else:
        with path.open("a+b") as file:
            _lock(file)
            yield file


def _lock(file: BinaryIO) -> None:
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(
            f"another run is writing {file.name}; when that has ended, --resume does what is left"
        ) from None
    except (ImportError, OSError) as error:
        report("warning", f"{file.name} cannot be locked ({describe(error)}); start no second run on it")


def numbered_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    file.seek(0)
    return enumerate((piece for chunk in file for piece in chunk.splitlines(keepends=True)), start=1)


def drop_lines(results: BinaryIO, numbers: Collection[int]) -> None:
    """Puts a copy without these lines in the file's place, so a kill loses nothing. Open it again after."""
    path = Path(results.name).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".resume-") as folder:
        with Path(folder, path.name).open("wb") as copy:
            copy.writelines(data for number, data in numbered_lines(results) if number not in numbers)
            copy.flush()
            os.fsync(copy.fileno())
        shutil.copymode(path, copy.name)
        if os.name == "nt":
            results.close()  # Windows replaces no file that is open.
        os.replace(copy.name, path)


def write(results: BinaryIO, data: bytes) -> None:
    """One write and flush, so that an interruption can spoil nothing that was written before."""
    try:
        results.write(data)
        results.flush()
    except BrokenPipeError:
        raise  # The reader has had enough, and Typer ends quietly.
    except OSError as error:
        with contextlib.suppress(OSError):
            results.close()  # Or a later flush would fail again, and hide this message.
        if results is sys.stdout.buffer:
            raise OSError(f"cannot write to standard output: {describe(error)}") from None
        raise OSError(
            f"cannot write to {results.name}: {describe(error)}; once that is mended, --resume does the rest"
        ) from None
