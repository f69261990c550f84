"""JSON strings: their escapes, patterns, formats and lengths."""

import functools
import json
import re
from collections.abc import Sequence

from jax_sampling.automata.languages import regexes
from jax_sampling.automata.languages.characters import character_class
from jax_sampling.automata.languages.determinize import determinize, intersect
from jax_sampling.automata.languages.expressions import (
    NOTHING,
    Branch,
    Language,
    Repetition,
    byte_set,
    concatenate,
    literal,
    one_of,
    union,
)
from jax_sampling.automata.languages.limit import Limit
from jax_sampling.automata.schemas.alternatives import TEXT, Part, stated

_CONTROLS = [*range(0x20), 0x7F]
_ESCAPED = [*_CONTROLS, *b'"\\']
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]"}
"""In a schema's pattern, unlike in a `Regex`, these know ASCII alone."""

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,60}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_IN_PATH = "([a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LONGEST_HOSTNAME = 251


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_FORMATS = {
    "duration": rf"P(\d+W|{_CLOCK}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?)",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,3}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//[\w.~-]*(:\d+)?|{_IN_PATH}+)(/{_IN_PATH}*)*"
    rf"(\?({_IN_PATH}|[/?])*)?(#({_IN_PATH}|[/?])*)?",
}
"""The usual forms of the formats that llguidance knows itself. The host has made patterns of the others."""


class Strings:
    """The insides of strings, without their quotes."""

    def __init__(self, has_long_escapes: bool, limit: Limit) -> None:
        self._has_long_escapes, self._limit = has_long_escapes, limit
        self._spell, self.matching = functools.cache(self._spelled), functools.cache(self._matching)
        self._character = self._spell(character_class("(?s:.)", limit))
        self.any = Repetition(self._character)

    def language(self, parts: Sequence[Part]) -> Language:
        least, most = (
            max(stated(parts, "minLength"), default=0),
            min(stated(parts, "maxLength"), default=None),
        )
        if most is not None and most < least:
            return NOTHING
        formats, texts = stated(parts, "format"), stated(parts, TEXT)
        if unknown := [name for name in formats if name not in _FORMATS]:
            raise ValueError(f"the format {unknown[0]!r} is not supported")
        patterns = [*stated(parts, "pattern"), *(f"^(?:{_FORMATS[name]})$" for name in formats)]
        languages = [*map(self.exactly, texts), *map(self.matching, patterns)]
        if "hostname" in formats and most is not None and most >= _LONGEST_HOSTNAME:
            most = None
        if least or most is not None or not languages:
            languages.append(Repetition(self._character, least, most))
        return intersect(languages, self._limit)

    def exactly(self, text: str) -> Language:
        """With each way to escape it."""
        if text.isprintable():
            return literal(json.dumps(text, ensure_ascii=False)[1:-1])
        return concatenate(*(self._spelled(literal(character)) for character in text))

    def _matching(self, pattern: str) -> Language:
        pattern = re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), pattern)
        return regexes.found_within(pattern, self._spell, self._limit)

    def _spelled(self, characters: Branch) -> Language:
        first_bytes, escaped = sum(each for each, _ in characters.edges), byte_set(_ESCAPED)
        if not first_bytes & escaped:
            return characters
        plain = Branch([(each & ~escaped, rest) for each, rest in characters.edges if each & ~escaped])
        return union(plain, _escapes(first_bytes & escaped, self._has_long_escapes))


@functools.lru_cache(256)
def _escapes(characters: int, may_be_long: bool) -> Language:
    codes = [code for code in _ESCAPED if characters >> code & 1]
    options = [concatenate(short) for code in codes if len(short := json.dumps(chr(code))[1:-1]) == 2]
    for row in {code >> 4 for code in codes if code in _CONTROLS and may_be_long}:
        digits = "".join(f"{code & 15:x}{code & 15:X}" for code in codes if code >> 4 == row)
        options.append(concatenate(rf"\u00{row}", one_of(digits.encode())))
    return determinize(union(*options), Limit(1_000))
