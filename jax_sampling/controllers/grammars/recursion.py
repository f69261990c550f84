"""Finds the parts of a grammar that can never end, such as an object that requires itself.

llguidance accepts them. If they leave no choice, it then follows their forced text for ever.
"""

import collections
import re
from collections.abc import Hashable

type Way = tuple[Hashable, list[Hashable]]
"""One way to write a part: the part, and those that it must then contain."""

_LARK_RULE = re.compile(r"^[ \t]*[?!]?([A-Za-z_][\w-]*)(?:\.-?\d+)?(?:\[[^\]]*\])?[ \t]*:", re.MULTILINE)
_LARK_SYMBOL = re.compile(r"(?P<optional>[?*]|\{\s*0*\s*[,}]|~\s*0+\b)|[()\[\]|]|[\w-]+")


def check_lark(outline: str) -> None:
    """Raises `ValueError` at an endless rule. `outline` has 0 for each literal, and no comments."""
    if "::" in outline or "%lark" in outline:  # Parameters and inner grammars are left to the time limit.
        return
    _, *pieces = _LARK_RULE.split(re.sub(r"(?m)^[ \t]*%.*|<[^<>\s]*>|->[ \t]*\w+", " 0 ", outline))
    rules = dict(zip(pieces[::2], pieces[1::2], strict=True))
    stuck = endless([way for name, body in rules.items() for way in _ways_of_rule(name, body)])
    if name := next((name for name in reversed(rules) if name in stuck), ""):
        raise ValueError(f"the rule {name!r} could never end, since each of its alternatives recurses")


def endless(ways: list[Way]) -> set[Hashable]:
    """The parts with no way to be written in full. A part with no ways at all counts as a leaf."""
    stuck = {part for part, _ in ways}
    lacking = [(part, stuck.intersection(needs)) for part, needs in ways]
    needed_by = collections.defaultdict(list)
    for part, needs in lacking:
        for need in needs:
            needed_by[need].append((part, needs))
    ending = [part for part, needs in lacking if not needs]
    while ending:
        stuck.discard(done := ending.pop())
        for part, needs in needed_by.pop(done, ()):
            needs.remove(done)
            if not needs:
                ending.append(part)
    return stuck


def _ways_of_rule(name: str, body: str) -> list[Way]:
    ways: list[Way] = [(name, [])]
    open_ways = [ways[0]]
    for symbol in _LARK_SYMBOL.finditer(body):
        group, needs = open_ways[-1]
        if symbol["optional"]:
            del needs[-1:]
        elif symbol[0] in "([":
            inner = (name, symbol.start())
            needs.append(inner if symbol[0] == "(" else None)
            open_ways.append((inner, []))
            ways.append(open_ways[-1])
        elif symbol[0] == "|":
            open_ways[-1] = (group, [])
            ways.append(open_ways[-1])
        elif symbol[0] not in ")]":
            needs.append(symbol[0])
        elif len(open_ways) > 1:
            open_ways.pop()
    return ways
