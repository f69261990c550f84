"""A batch's two files: JSON Lines as people save them, and results from which a run can resume."""

import codecs
import collections
import contextlib
import dataclasses
import hashlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from jax_sampling._util import text_files
from jax_sampling.cli import output


@dataclasses.dataclass(frozen=True)
class Line:
    number: int
    text: str

    def parse(self) -> Any:
        try:
            return json.loads(text_files.check(self.text), object_pairs_hook=_without_duplicates)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
            ) from None
        except RecursionError:
            raise ValueError("it nests too deep to be read") from None

    def digest(self) -> str:
        """Names the line by its content, however it is spaced, ordered and encoded. Never change this."""
        canonical = json.dumps(self.parse(), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.100} is given twice")
    return values


def read_lines(path: Path) -> list[Line]:
    """The lines that are not blank, numbered as an editor shows them."""
    texts = text_files.lines(sys.stdin.buffer.read() if path == Path("-") else path.read_bytes())
    lines = [Line(number, text) for number, text in enumerate(map(str.strip, texts), start=1) if text]
    if not lines:
        raise ValueError(f"{path} holds no requests")
    if _is_one_document(lines):
        raise ValueError(
            f"{path} is one JSON document, but JSON Lines are needed: a whole object on each line"
        )
    return lines


def _is_one_document(lines: list[Line]) -> bool:
    if lines[0].text.startswith("{") and lines[0].text.endswith("}"):
        return False  # The usual case, in which the file need not be copied and parsed whole.
    try:
        return isinstance(json.loads("\n".join(line.text for line in lines)), list) or len(lines) > 1
    except (ValueError, RecursionError, MemoryError):
        return False


def finished_lines(file: BinaryIO) -> list[tuple[int, str]]:
    """The number and digest of each result in a file of the command's own format."""
    found = stored_records(file, '{"line": ', lambda record: (int(record["line"]), str(record["digest"])))
    return list(found.values())


def stored_records[Summary](
    file: BinaryIO, record_start: str, summarize: Callable[[Any], Summary]
) -> dict[int, Summary]:
    """A summary of each record in an earlier run's file, by line. The file is left ready for more.

    A last line that was cut short is removed. `summarize` raises for JSON that is no record.
    """
    file.seek(0)
    if any(start := file.read(4)) and not json.detect_encoding(start).startswith("utf-8"):
        raise ValueError(f"cannot resume: results are added in UTF-8, so save {file.name} as UTF-8 first")
    finished: dict[int, Summary] = {}
    data = b"\n"
    for number, data in output.numbered_lines(file):
        try:
            finished[number] = summarize(json.loads(data))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            if not data.endswith((b"\n", b"\r")) and _was_cut_short(data, record_start):
                file.truncate(file.seek(-len(data), os.SEEK_END))
                return finished
            if data.removeprefix(codecs.BOM_UTF8).strip():
                raise ValueError(
                    f"cannot resume: line {number} of {file.name} is not a batch result in the input's format"
                ) from None
    if not data.endswith(b"\n"):
        output.write(file, b"\n")
    return finished


def _was_cut_short(data: bytes, record_start: str) -> bool:
    """Whether this is the start of a result and no more. A power cut may leave zeros, and DOS a Ctrl-Z."""
    text = data.decode("utf-8-sig", errors="replace")
    start = text.rstrip("\0\x1a")
    if not record_start.startswith(start[: len(record_start)]):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(start)
    except (ValueError, RecursionError):
        return True
    return end == len(start) < len(text)


def remaining(lines: list[Line], finished: list[tuple[int, str]]) -> list[Line]:
    """The lines with no result. One counts for a line of the same content, even if that line has moved."""
    digests: dict[int, str] = {}
    for line in lines:
        # A line that cannot be read stays, and is reported in its turn.
        with contextlib.suppress(ValueError, RecursionError, MemoryError):
            digests[line.number] = line.digest()
    in_place = {number for number, digest in finished if digests.get(number) == digest}
    moved = collections.Counter(digest for _, digest in finished)
    moved.subtract(digests[number] for number in in_place)
    rest = []
    for line in lines:
        if line.number in in_place:
            continue
        if moved[digest := digests.get(line.number, "")] > 0:
            moved[digest] -= 1
        else:
            rest.append(line)
    return rest
