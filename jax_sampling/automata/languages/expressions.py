"""Regular languages over bytes, as graphs whose parts may be shared. A set of bytes is a 256-bit integer."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(eq=False, slots=True)
class Branch:
    """One byte out of an edge's set and then that edge's language; or no bytes, if it `may_end`."""

    edges: list[tuple[int, "Language"]]
    may_end: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class Concatenation:
    parts: Sequence["Language"]


@dataclasses.dataclass(eq=False, slots=True)
class Union:
    options: Sequence["Language"]


@dataclasses.dataclass(eq=False, slots=True)
class Repetition:
    item: "Language"
    least: int = 0
    most: int | None = None


type Language = Branch | Concatenation | Union | Repetition

EMPTY_TEXT = Branch([], may_end=True)
NOTHING = Branch([])


def byte_set(values: bytes | Sequence[int]) -> int:
    return sum(1 << value for value in set(values))


def one_of(values: bytes) -> Branch:
    return Branch([(byte_set(values), EMPTY_TEXT)])


def literal(text: str) -> Branch:
    rest = EMPTY_TEXT
    for byte in reversed(text.encode()):
        rest = Branch([(1 << byte, rest)])
    return rest


def concatenate(*parts: Language | str) -> Language:
    if NOTHING in parts:
        return NOTHING
    return Concatenation([literal(part) if isinstance(part, str) else part for part in parts])


def union(*options: Language) -> Language:
    possible = [option for option in options if option is not NOTHING]
    return Union(possible) if possible else NOTHING


def optional(language: Language) -> Language:
    return union(language, EMPTY_TEXT)


def separated(item: Language, separator: Language) -> Language:
    """One or more items. It holds the item's states once, so that nested lists do not double them."""
    rest = Union([])
    whole = Concatenation([item, rest])
    rest.options = [EMPTY_TEXT, Concatenation([separator, whole])]
    return whole
