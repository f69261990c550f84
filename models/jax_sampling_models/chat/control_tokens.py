"""`sanitize_control_tokens`: keeps the control tokens that a caller wrote apart from the template's own."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from jax_sampling_models.chat.messages import Arguments, Parts

_PRIVATE_USE = range(0xF0000, 0x110000)
type _Piece = tuple[str, bool]


class SanitizedText(str):
    """A rendered chat, with its pieces: each is a text, and whether that only quotes a control token."""

    pieces: tuple[_Piece, ...]


class Quotation:
    """Puts marks around the control tokens in a template's inputs, and finds them again in its output."""

    def __init__(self, control_tokens: Collection[str], inputs: Any) -> None:
        self._tokens = "|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))) or "(?!)"
        self._longest = max(map(len, control_tokens), default=0)
        marks = _unused_marks(_all_text(inputs))
        self._open, self._close = next(marks, ""), next(marks, "")
        if not self._close:
            raise ValueError("a chat that holds every private-use character cannot be sanitized")

    def mark(self, value: Any) -> Any:
        pattern = re.compile(self._tokens)
        return _map_texts(value, lambda text: pattern.sub(rf"{self._open}\g<0>{self._close}", text))

    def resolve(self, rendered: str, unmarked: str) -> SanitizedText:
        """`unmarked` is what the template gives for the same inputs without marks."""
        for mark in (self._open, self._close):
            for escaped in _escapes(mark):
                rendered = rendered.replace(escaped, mark)
        # A template that splits at a token leaves lone marks.
        split = re.split(f"{self._open}({self._tokens}){self._close}|[{self._open}{self._close}]", rendered)
        pieces = [(piece, index % 2 == 1) for index, piece in enumerate(split) if piece]
        pieces = self._rejoined(_with_whitespace_of(unmarked, pieces))
        text = SanitizedText("".join(piece for piece, _ in pieces))
        text.pieces = tuple(pieces)
        return text

    def _rejoined(self, pieces: list[_Piece]) -> list[_Piece]:
        """The two sides of a lone mark stay apart only where together they would spell a control token."""
        pattern, tail = re.compile(self._tokens), ""
        runs: list[tuple[list[str], bool]] = []
        for piece, is_quoted in pieces:
            window = tail + piece[: self._longest]
            found = filter(None, (pattern.match(window, start) for start in range(len(tail))))
            if not tail or is_quoted or any(token.end() > len(tail) for token in found):
                runs.append(([], is_quoted))
                tail = ""
            runs[-1][0].append(piece)
            tail = "" if is_quoted else (tail + piece)[-self._longest :]
        return [("".join(texts), is_quoted) for texts, is_quoted in runs]


def _with_whitespace_of(unmarked: str, pieces: list[_Piece]) -> list[_Piece]:
    """Cuts the unmarked text into the same pieces, since a mark shields the whitespace that a template trims.

    If the two differ in more than that, the template branched on a quoted token, and the marked text stands.
    """
    marked = "".join(piece for piece, _ in pieces)
    if marked == unmarked or "".join(marked.split()) != "".join(unmarked.split()):
        return pieces
    cut: list[_Piece] = []
    end = 0
    for piece, is_quoted in pieces:
        visible = len("".join(piece.split()))
        pattern = rf"(\s*?){re.escape(piece)}" if is_quoted else rf"((?:\s*+\S){{{visible}}}+)"
        if not (found := re.compile(pattern).match(unmarked, end)):
            return pieces
        cut += [(found[1], False), (piece if is_quoted else "", True)]
        end = found.end()
    return [piece for piece in (*cut, (unmarked[end:], False)) if piece[0]]


def _escapes(mark: str) -> tuple[str, str]:
    """How the mark comes out of ASCII-only JSON, and out of a printed list or dict."""
    return json.dumps(mark)[1:-1], ascii(mark)[1:-1]


def _unused_marks(text: str) -> Iterator[str]:
    """Characters that the text holds in no spelling, so that it can neither forge a mark nor lose one."""
    used = set(re.findall(r"[\U000f0000-\U0010ffff]|\\U00[0-9a-f]{6}|\\udb[0-9a-f]{2}\\ud[0-9a-f]{3}", text))
    return (mark for mark in map(chr, _PRIVATE_USE) if used.isdisjoint((mark, *_escapes(mark))))


def _all_text(value: Any) -> str:
    texts = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    _map_texts(value, collect)
    return "".join(texts)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if hasattr(value, "model_dump"):
        return _map_texts(value.model_dump(), change)
    if isinstance(value, Mapping):
        mapping = {_map_texts(key, change): _map_texts(item, change) for key, item in value.items()}
        if isinstance(value, Arguments):
            mapping = Arguments(mapping)
            mapping.as_text = change(value.as_text)
        return mapping
    if isinstance(value, list | tuple):
        items = [_map_texts(item, change) for item in value]
        return Parts(items) if isinstance(value, Parts) else tuple(items) if type(value) is tuple else items
    return value
