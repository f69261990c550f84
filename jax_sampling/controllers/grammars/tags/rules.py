"""Writes tags as rules in llguidance's Lark.

A trigger is a lazy lexeme, or a special token, as in llguidance's own `StructTag`. That class is not used,
since it tells special tokens from text by their look, and knows none in an end marker.
"""

import json
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jax_sampling._util.token_lookups import Tokenizer, cache_by_tokenizer
from jax_sampling.controllers.grammars.formats import lark_string

type Layout = Literal["text and tags", "text and one tag", "tags", "one tag"]

_STARTS: dict[Layout, str] = {
    "text and tags": "tag_after_text* TEXT",
    "text and one tag": "tag_after_text | TEXT",
    "tags": "GAP? (tag GAP?)+",
    "one tag": "GAP? tag",
}
_GAP = r"/[ \n]{1,2}/"
"""What chat templates put around a call. It is bounded, or a model could pad for ever."""
_ANY_BYTES = r"~/[^\s\S]/"
"""After a banned text, this lets llguidance see the dead end at once. With any text in its place, it searches
for a way on, and with some dozens of tools that passes its limits."""
_FIRST_SCHEMA_LINE = 2


class Rule(NamedTuple):
    """One tag. `begin` starts with `trigger`, and `schema` has been prepared for llguidance."""

    trigger: str
    begin: str
    schema: str
    end: str


class _Marker:
    """A marker's text, and the special tokens within it."""

    def __init__(self, text: str, special_ids: dict[str, int]) -> None:
        within = sorted((token for token in special_ids if token in text), key=len, reverse=True)
        self._text, self._special_ids = text, special_ids
        self.tokens = list(re.finditer("|".join(map(re.escape, within)), text)) if within else []

    def symbols(self, start: int = 0) -> str:
        """The marker from `start` on. What is left of a token that starts earlier is text."""
        symbols = []
        for token in self.tokens:
            if token.start() >= start:
                symbols += [_text(self._text[start : token.start()]), f"<[{self._special_ids[token[0]]}]>"]
                start = token.end()
        return " ".join([*symbols, _text(self._text[start:])])


def source_of(
    rules: Sequence[Rule], layout: Layout, never_in_text: Sequence[str], tokenizer: Tokenizer | None
) -> str:
    """The grammar in llguidance's form. Without a tokenizer, every marker is taken for plain text."""
    special_ids = {} if tokenizer is None else _special_ids(tokenizer)
    lines = [f"start: {_STARTS[layout] if rules else 'TEXT'}"]
    lines += [f"json_{index}: %json {rule.schema}" for index, rule in enumerate(rules)]
    for index, rule in enumerate(rules):
        lines.append(f"body_{index}: json_{index} {_Marker(rule.end, special_ids).symbols()}")
    begins = [_Marker(rule.begin, special_ids) for rule in rules]
    if layout in ("tags", "one tag"):
        ways = [f"{begin.symbols()} body_{index}" for index, begin in enumerate(begins)]
        lines += [f"tag: {' | '.join(ways)}", f"GAP: {_GAP}"]
    else:
        # A tag's trigger ends the text before it anyway. Banning all before each would be quadratic.
        triggers = {rule.trigger for rule in rules}
        others = [text for text in never_in_text if text not in triggers]
        lines += ["ANY: /(?s:.*)/", f"TEXT: {_without(never_in_text)}", f"BEFORE: {_without(others)}"]
        lines += _tags_after_text(rules, begins)
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}]})


def schema_at_fault(message: str, num_rules: int) -> tuple[int, str] | None:
    """The index of the rule whose schema llguidance's message is about, and the rest of that message."""
    found = re.match(r"at (\d+)\(\d+\): (?:failed to compile JSON schema: )?(.*)", message)
    if found and (index := int(found[1]) - _FIRST_SCHEMA_LINE) in range(num_rules):
        return index, found[2]
    return None


def _tags_after_text(rules: Sequence[Rule], begins: Sequence[_Marker]) -> list[str]:
    triggers: dict[str, int] = {}
    leads: dict[str, int] = {}
    ways = []
    for index, (rule, begin) in enumerate(zip(rules, begins, strict=True)):
        # Even a special token may be spelled out, and that must not be a way around the schema.
        number = triggers.setdefault(rule.trigger, len(triggers))
        ways.append(f"trigger_{number} {begin.symbols(len(rule.trigger))} body_{index}")
        if begin.tokens and (start := begin.tokens[0].start()) < len(rule.trigger):
            number = leads.setdefault(rule.begin[:start], len(leads))
            ways.append(f"LEAD_{number} {begin.symbols(start)} body_{index}")
    return [
        *(f"trigger_{number}[lazy]: BEFORE {_text(trigger)}" for trigger, number in triggers.items()),
        *(f"LEAD_{number}: TEXT {_text(lead)}" for lead, number in leads.items()),
        *([f"tag_after_text: {' | '.join(ways)}"] if ways else []),
    ]


def _without(texts: Sequence[str]) -> str:
    return f"ANY & ~(ANY ({' | '.join(map(lark_string, texts))}) {_ANY_BYTES})" if texts else "ANY"


def _text(text: str) -> str:
    return lark_string(text) if text else ""


@cache_by_tokenizer(1)
def _special_ids(tokenizer: Tokenizer) -> dict[str, int]:
    pieces = ((tokenizer.token_bytes[i], i) for i in sorted(tokenizer.special_token_ids))
    return {piece.decode(errors="replace"): token_id for piece, token_id in pieces if piece}
