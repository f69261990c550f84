"""JSON numbers within bounds, by comparing them with each bound digit by digit.

Near a bound the host refuses some spellings of good values, such as 2.50 under a maximum of 2.5. So it is
asked about one number for each move of the automaton, and a state may end the number only if it takes all.
"""

import json
import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from jax_sampling.automata.languages import regexes
from jax_sampling.automata.languages.characters import acceptor
from jax_sampling.automata.languages.determinize import determinize
from jax_sampling.automata.languages.expressions import Branch, Language, literal, union
from jax_sampling.automata.languages.limit import Limit

KEYWORDS = {"minimum": (0, 1), "maximum": (-1, 0), "exclusiveMinimum": (1,), "exclusiveMaximum": (-1,)}
"""How a value may compare with each kind of bound."""

type Rule = tuple[str, float]


def language(rules: Sequence[Rule], is_integer: bool, limit: Limit) -> Language:
    """`rules` has bounds and `multipleOf`s."""
    if not rules:
        fraction = "" if is_integer else r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
        return regexes.whole(f"-?(0|[1-9][0-9]*){fraction}", limit)
    schema = {"type": "integer" if is_integer else "number", "allOf": [dict([rule]) for rule in rules]}
    accepts = acceptor(json.dumps({"grammars": [{"json_schema": schema}]}))
    for keyword, value in rules:
        if keyword == "minimum" and ("maximum", value) in rules:
            text = format(Decimal(repr(value + 0)).normalize(), "f")
            return union(*[literal(text)] * accepts(text.encode()))
    options = []
    for sign in ("", "-"):
        reader = _Reader(rules, is_integer, is_negative=bool(sign))
        states, examples = {reader.start: Branch([])}, [(reader.start, sign)]
        for reading, text in examples:
            limit.spend(30, len(states))
            for character in reader.options(reading):
                after, longer = reader.after(reading, character), text + character
                if after not in states:
                    states[after] = Branch([], may_end=reader.is_valid(after))
                    examples.append((after, longer))
                states[after].may_end = states[after].may_end and accepts(longer.encode())
                states[reading].edges.append((1 << ord(character), states[after]))
        options.append(Branch([(1 << ord(sign), states[reader.start])]) if sign else states[reader.start])
    return determinize(union(*options), limit)


class _Bound(NamedTuple):
    """On a number's magnitude."""

    whole: str
    fraction: str
    allowed: tuple[int, ...]


class _Reading(NamedTuple):
    """What matters of the digits so far."""

    length: int
    """Of the whole part, or after the point of the fraction. It stops counting beyond the longest bound."""
    orders: tuple[int, ...]
    """How the digits compare with as many of each bound's."""
    remainder: int = 0
    is_zero: bool = False
    """Whether the last digit is a 0 that the host may care about."""
    ties: tuple[bool, ...] | None = None
    """After the point: whether the whole part is each bound's."""


class _Reader:
    """Reads the digits of the numbers of one sign."""

    def __init__(self, rules: Sequence[Rule], is_integer: bool, is_negative: bool) -> None:
        sign = -1 if is_negative else 1
        self._bounds = [_Bound("0", "", (1,) if is_negative else (0, 1))]
        self._is_possible, steps = True, []
        for keyword, value in rules:
            size = Decimal(repr(sign * value))
            if keyword == "multipleOf":
                steps.append(Fraction(abs(size)))
            elif size < 0:
                self._is_possible &= sign in KEYWORDS[keyword]
            else:
                whole, _, fraction = format(abs(size), "f").partition(".")
                allowed = tuple(sign * order for order in KEYWORDS[keyword])
                self._bounds.append(_Bound(whole, fraction.rstrip("0"), allowed))
        self._places = 0 if is_integer or steps else None
        """The most digits after the point."""
        self._modulus = 1
        if steps:
            self._places = next(n for n in range(400) if all((step * 10**n) % 1 == 0 for step in steps))
            self._modulus = math.lcm(*(int(step * 10**self._places) for step in steps))
        self._has_fraction = not is_integer and self._places != 0
        self._longest_whole = max(len(bound.whole) for bound in self._bounds)
        self._longest_fraction = max(self._places or 0, *(len(bound.fraction) for bound in self._bounds))
        self.start = _Reading(0, (0,) * len(self._bounds))

    def options(self, reading: _Reading) -> str:
        if not self._is_possible:
            return ""
        if reading.ties is not None:
            return "0123456789" * (reading.length != self._places)
        return "0123456789" * (not reading.is_zero) + "." * (self._has_fraction and reading.length > 0)

    def after(self, reading: _Reading, character: str) -> _Reading:
        if character == ".":
            orders = self._whole_orders(reading)
            return _Reading(0, orders, reading.remainder, ties=tuple(order == 0 for order in orders))
        position, remainder = reading.length, (reading.remainder * 10 + int(character)) % self._modulus
        in_fraction = reading.ties is not None
        digits = (bound.fraction if in_fraction else bound.whole for bound in self._bounds)
        orders = tuple(
            order or _compare(character, own[position : position + 1] or "0")
            for order, own in zip(reading.orders, digits, strict=True)
        )
        length = min(position + 1, 1 + (self._longest_fraction if in_fraction else self._longest_whole))
        is_zero = character == "0" and (any(reading.ties or ()) if in_fraction else position == 0)
        return _Reading(length, orders, remainder, is_zero, reading.ties)

    def is_valid(self, reading: _Reading) -> bool:
        if reading.ties is None:
            orders, places = self._whole_orders(reading), 0
        else:
            orders, places = reading.orders, reading.length
        is_multiple = reading.remainder * 10 ** max((self._places or 0) - places, 0) % self._modulus == 0
        is_within = all(
            (order or -(places < len(bound.fraction))) in bound.allowed
            for order, bound in zip(orders, self._bounds, strict=True)
        )
        return reading.length > 0 and is_multiple and is_within

    def _whole_orders(self, reading: _Reading) -> tuple[int, ...]:
        pairs = zip(reading.orders, self._bounds, strict=True)
        return tuple(_compare(reading.length, len(bound.whole)) or order for order, bound in pairs)


def _compare(one: Any, other: Any) -> int:
    return (one > other) - (one < other)
