"""The brackets, commas and whitespace of arrays and objects."""

from collections.abc import Sequence
from typing import Any

from jax_sampling.automata.languages import regexes
from jax_sampling.automata.languages.expressions import (
    EMPTY_TEXT,
    NOTHING,
    Language,
    Repetition,
    concatenate,
    optional,
    separated,
    union,
)
from jax_sampling.automata.languages.limit import Limit


class Layout:
    def __init__(self, options: dict[str, Any], limit: Limit) -> None:
        self._limit, pattern = limit, options.get("whitespace_pattern")
        self._space = optional(regexes.whole(pattern, limit)) if pattern else EMPTY_TEXT
        self._comma = concatenate(options.get("item_separator", ","), self._space)
        self._colon = concatenate(self._space, options.get("key_separator", ":"), self._space)

    def member(self, key: Language, value: Language) -> Language:
        return concatenate('"', key, '"', self._colon, value)

    def array(self, leading: Sequence[Language], other: Language, least: int, most: int | None) -> Language:
        """The `leading` items in order, as many as there are items, and then `other` ones."""
        leading = leading[:most]
        rest = self._run(other, len(leading), least, most)
        for count in reversed(range(len(leading))):
            step = concatenate(self._comma if count else EMPTY_TEXT, leading[count], self._space, rest)
            rest = optional(step) if count >= least else step
        return concatenate("[", self._space, rest, "]")

    def object(
        self, named: Sequence[tuple[Language, bool]], other: Language, least: int, most: int | None
    ) -> Language:
        """The `named` members in order, each with whether it is required, and then `other` ones."""
        enough = min(len(named), max(least, 1) if most is None else most + 1)
        self._limit.spend(len(named) * enough)
        # What may follow, after each number of members up to the one from which it makes no difference.
        rests = [self._run(other, count, least, most) for count in range(enough + 1)]
        for member, is_required in reversed(named):
            # The first member differs from a later one only by the comma before it, so they share states.
            bodies = [concatenate(member, self._space, rest) for rest in rests]
            steps = [
                concatenate(self._comma if count else EMPTY_TEXT, bodies[min(count + 1, enough)])
                for count in range(enough + 1)
            ]
            rests = steps if is_required else list(map(union, steps, rests))
        return concatenate("{", self._space, rests[0], "}")

    def _run(self, item: Language, written: int, least: int, most: int | None) -> Language:
        """The items that bring the number `written` between `least` and `most`."""
        least, most = max(least - written, 0), None if most is None else most - written
        if most is not None and most < least:
            return NOTHING
        if item is NOTHING or most == 0:
            return NOTHING if least else EMPTY_TEXT
        item = concatenate(item, self._space)
        if least <= 1 and most is None:
            some = separated(item, self._comma)
        else:
            more = Repetition(concatenate(self._comma, item), max(least - 1, 0), most and most - 1)
            some = concatenate(item, more)
        some = concatenate(self._comma, some) if written else some
        return some if least else optional(some)
