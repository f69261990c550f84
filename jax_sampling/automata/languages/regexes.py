"""Reads the structure of a regex that llguidance has accepted. Its syntax is that of Rust's `regex`."""

import re
import unicodedata
from collections.abc import Callable

from jax_sampling.automata.languages.characters import character_class
from jax_sampling.automata.languages.expressions import (
    EMPTY_TEXT,
    Branch,
    Concatenation,
    Language,
    Repetition,
    Union,
    literal,
)
from jax_sampling.automata.languages.limit import Limit

_GROUP = re.compile(r"\((?:\?P?<[^>]+>|\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?(?P<end>[:)]))?")
_COUNT = re.compile(r"(?:(?P<sign>[*+?])|\{\s*(?P<least>\d+)\s*(?P<comma>,\s*(?P<most>\d*)\s*)?\})\??")
_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP].|x..|u....|U........|.)"
_ATOM = re.compile(f"{_ESCAPE}|.", re.DOTALL)
_IN_CLASS = re.compile(rf"\[:\^?[a-z]+:\]|(?P<open>\[\^?\]?)|(?P<close>\])|{_ESCAPE}|.", re.DOTALL)
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_START, _END = Branch([], may_end=True), Branch([], may_end=True)
_ANCHORS = {"^": _START, r"\A": _START, "$": _END, r"\z": _END}

type Spelling = Callable[[Branch], Language]
"""How a set of characters is written."""


def whole(pattern: str, limit: Limit) -> Language:
    """The texts that the pattern matches in full."""
    return _anchored(_Parser(pattern, lambda characters: characters, limit).union(), EMPTY_TEXT, EMPTY_TEXT)


def found_within(pattern: str, spell: Spelling, limit: Limit) -> Language:
    """The texts in which the pattern finds a match, as in a JSON Schema."""
    anything = Repetition(spell(character_class("(?s:.)", limit)))
    return _anchored(_Parser(pattern, spell, limit).union(), anything, anything)


def _anchored(language: Language, before: Language | None, after: Language | None) -> Language:
    """Puts `before` and `after` wherever no anchor forbids them. Each is None away from the pattern's end."""
    if not _has_anchor(language):
        return Concatenation([before or EMPTY_TEXT, language, after or EMPTY_TEXT])
    if language is _START and before:
        return after or EMPTY_TEXT
    if language is _END and after:
        return before or EMPTY_TEXT
    if isinstance(language, Union):
        return Union([_anchored(option, before, after) for option in language.options])
    if isinstance(language, Concatenation):
        parts = list(language.parts)
        while before and parts[:1] == [_START]:
            parts, before = parts[1:], EMPTY_TEXT
        while after and parts[-1:] == [_END]:
            parts, after = parts[:-1], EMPTY_TEXT
        last = max(len(parts) - 1, 0)
        return Concatenation(
            [
                _anchored(part, before if index == 0 else None, after if index == last else None)
                for index, part in enumerate(parts or [EMPTY_TEXT])
            ]
        )
    raise ValueError("it has an anchor (^ or $) that is repeated, or not at an end of the pattern")


def _has_anchor(language: Language) -> bool:
    if isinstance(language, Branch):
        return language in (_START, _END)
    if isinstance(language, Repetition):
        return _has_anchor(language.item)
    return any(map(_has_anchor, language.options if isinstance(language, Union) else language.parts))


class _Parser:
    def __init__(self, pattern: str, spell: Spelling, limit: Limit) -> None:
        self._pattern, self._spell, self._limit, self._position = pattern, spell, limit, 0
        self._flags: frozenset[str] = frozenset()

    def union(self) -> Language:
        options: list[list[Language]] = [[]]
        while (character := self._pattern[self._position : self._position + 1]) not in ("", ")"):
            if character == "|":
                self._position += 1
                options.append([])
            elif count := self._take(_COUNT):
                options[-1].append(Repetition(options[-1].pop(), *_bounds(count)))
            elif group := self._take(_GROUP):
                options[-1] += self._group(group)
            else:
                options[-1].append(self._atom())
        return Union([Concatenation(parts) for parts in options])

    def _take(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if found := syntax.match(self._pattern, self._position):
            self._position = found.end()
        return found

    def _group(self, opening: re.Match[str]) -> list[Language]:
        outer, on, off = self._flags, set(opening["on"] or ""), set(opening["off"] or "")
        if "x" in on or "u" in off:
            raise ValueError(f"the flag {'x' if 'x' in on else '-u'} in {opening[0]!r} is not supported")
        self._flags = (outer | on) - off
        if opening["end"] == ")":  # The flags hold for the rest of the group around it.
            return []
        inner = self.union()
        self._position, self._flags = self._position + 1, outer
        return [inner]

    def _atom(self) -> Language:
        start = self._position
        if self._pattern[start] == "[":
            depth = 0
            while (part := self._take(_IN_CLASS)) and (depth := depth + _nesting(part)):
                pass
        else:
            self._take(_ATOM)
        text = self._pattern[start : self._position]
        if text in _ANCHORS:
            return _ANCHORS[text]
        if re.fullmatch(r"[^.]|\\[^\w<>]", text) and ("i" not in self._flags or _is_uncased(text[-1])):
            return self._spell(literal(text[-1]))
        return self._spell(character_class(f"(?{''.join(sorted(self._flags))}:{text})", self._limit))


def _is_uncased(character: str) -> bool:
    """llguidance's Unicode may be newer, and pair a letter that is alone or unassigned in Python's."""
    may_gain_a_pair = unicodedata.category(character) in ("Ll", "Lu", "Lt", "Cn")
    return character.lower() == character.upper() and not may_gain_a_pair


def _nesting(part: re.Match[str]) -> int:
    return bool(part["open"]) - bool(part["close"])


def _bounds(count: re.Match[str]) -> tuple[int, int | None]:
    if count["sign"]:
        return _SIGNS[count["sign"]]
    least = int(count["least"])
    return least, int(count["most"]) if count["most"] else None if count["comma"] else least
