"""The subset construction, within a limit, and the operations that need a deterministic automaton."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from jax_sampling.automata.languages.expressions import (
    EMPTY_TEXT,
    NOTHING,
    Branch,
    Concatenation,
    Language,
    Repetition,
    Union,
)
from jax_sampling.automata.languages.limit import Limit

_END = 0

type Edges = list[tuple[int, Any]]


class Table(NamedTuple):
    """A deterministic automaton. State 0 is dead, and from every other some text leads to an end."""

    targets: Int32[np.ndarray, "states 256"]
    may_end: Bool[np.ndarray, " states"]
    start: int


class _Positions:
    """The nondeterministic automaton, made as it is reached. A position is a language and what follows it."""

    def __init__(self, limit: Limit) -> None:
        self._limit = limit
        self._numbers: dict[tuple[Language, int], int] = {}
        self._meanings: list[tuple[Language, int]] = [(NOTHING, _END)]
        self._skips: dict[int, list[int]] = {_END: []}
        self._edges: dict[int, Edges] = {_END: []}
        self._closures: dict[frozenset[int], frozenset[int]] = {}

    def of(self, language: Language, then: int) -> int:
        if language is EMPTY_TEXT:
            return then
        number = self._numbers.setdefault((language, then), len(self._meanings))
        if number == len(self._meanings):
            self._meanings.append((language, then))
        return number

    def closure(self, positions: frozenset[int]) -> frozenset[int]:
        """The positions that read a byte or end the text, of those that these reach without reading."""
        if positions not in self._closures:
            seen, unvisited = set(positions), list(positions)
            while unvisited:
                position = unvisited.pop()
                if position not in self._skips:
                    self._expand(position)
                new = [skip for skip in self._skips[position] if skip not in seen]
                seen.update(new)
                unvisited += new
            self._limit.spend(len(seen))
            self._closures[positions] = frozenset(p for p in seen if p == _END or self._edges.get(p))
        return self._closures[positions]

    def moves(self, positions: frozenset[int]) -> tuple[Edges, bool]:
        targets: dict[int, list[int]] = {}
        for position in positions:
            for byte_set, target in self._edges[position]:
                targets.setdefault(byte_set, []).append(target)
        groups, edges = list(targets.values()), []
        for byte_set, members in _partition(tuple(targets)):
            reached = [target for member in members for target in groups[member]]
            self._limit.spend(len(reached))
            edges.append((byte_set, self.closure(frozenset(reached))))
        return edges, _END in positions

    def _expand(self, position: int) -> None:
        self._limit.spend(2)
        language, then = self._meanings[position]
        if isinstance(language, Branch):
            self._edges[position] = [(byte_set, self.of(rest, then)) for byte_set, rest in language.edges]
            skips = [then] * language.may_end
        elif isinstance(language, Concatenation):
            skips = [functools.reduce(lambda rest, part: self.of(part, rest), language.parts[::-1], then)]
        elif isinstance(language, Union):
            skips = [self.of(option, then) for option in language.options]
        else:
            item, least, most = language.item, language.least, language.most
            if most is None and least <= 1:
                rest = self.of(Union([language, EMPTY_TEXT]), then) if least else position
            else:
                rest = self.of(Repetition(item, max(least - 1, 0), most and most - 1), then)
            skips = [then] * (least == 0) + [self.of(item, rest)] * (most != 0)
        self._skips[position] = skips


@functools.lru_cache(4096)
def _partition(byte_sets: tuple[int, ...]) -> list[tuple[int, tuple[int, ...]]]:
    """Disjoint sets of bytes, each with the indices of the given sets that hold it."""
    parts: list[tuple[int, tuple[int, ...]]] = []
    covered = 0
    for index, given in enumerate(byte_sets):
        if given & covered:
            inside = [(part & given, (*members, index)) for part, members in parts if part & given]
            parts = inside + [(part & ~given, members) for part, members in parts if part & ~given]
        if given & ~covered:
            parts.append((given & ~covered, (index,)))
        covered |= given
    return parts


def explore(start: Hashable, moves: Callable[[Any], tuple[Edges, bool]], limit: Limit) -> Branch:
    """The deterministic automaton that `moves` describes, without the states that cannot reach an end."""
    states, order = {start: Branch([])}, [start]
    sources: dict[Branch, list[Branch]] = {states[start]: []}
    for key in order:
        state = states[key]
        edges, state.may_end = moves(key)
        limit.spend(len(edges), len(order))
        for byte_set, target in edges:
            if target not in states:
                states[target] = Branch([])
                sources[states[target]] = []
                order.append(target)
            state.edges.append((byte_set, states[target]))
            sources[states[target]].append(state)
    live = set(_reached([state for state in sources if state.may_end], sources.__getitem__))
    if len(live) < len(states):
        for state in live:
            state.edges = [edge for edge in state.edges if edge[1] in live]
    return states[start] if states[start] in live else NOTHING


def _reached(starts: Sequence[Any], neighbours: Callable[[Any], Iterable[Any]]) -> list[Any]:
    order, seen = list(starts), set(starts)
    for state in order:
        for neighbour in neighbours(state):
            if neighbour not in seen:
                seen.add(neighbour)
                order.append(neighbour)
    return order


def determinize(language: Language, limit: Limit) -> Branch:
    positions = _Positions(limit)
    return explore(positions.closure(frozenset([positions.of(language, _END)])), positions.moves, limit)


def intersect(languages: Sequence[Language], limit: Limit, without: Language = NOTHING) -> Language:
    """The texts that are in all of `languages`, and not in `without`."""
    if len(languages) == 1 and without is NOTHING:
        return languages[0]
    positions = _Positions(limit)
    moves_of = functools.cache(positions.moves)

    def moves(sides: tuple[frozenset[int], ...]) -> tuple[Edges, bool]:
        *kept, (excluded, is_excluded) = map(moves_of, sides)
        others = ~sum(byte_set for byte_set, _ in excluded)
        edges: Edges = [(-1, ())]
        outside: Edges = [*excluded, (others, frozenset())]
        for own in [*(own for own, _ in kept), outside]:
            edges = [(a & b, (*before, target)) for a, before in edges for b, target in own if a & b]
        return edges, all(may_end for _, may_end in kept) and not is_excluded

    starts = (positions.closure(frozenset([positions.of(each, _END)])) for each in [*languages, without])
    return explore(tuple(starts), moves, limit)


def tabulate(language: Language, limit: Limit) -> Table:
    start = determinize(language, limit)
    if start is NOTHING:
        raise ValueError("it matches nothing")
    states = _reached([start], lambda state: (target for _, target in state.edges))
    numbers = {state: number for number, state in enumerate(states, 1)}
    by_set: dict[int, list[tuple[int, int]]] = {}
    for state, number in numbers.items():
        for byte_set, target in state.edges:
            by_set.setdefault(byte_set, []).append((number, numbers[target]))
    targets = np.zeros((len(states) + 1, 256), np.int32)
    for byte_set, pairs in by_set.items():
        bits = np.unpackbits(np.frombuffer(byte_set.to_bytes(32, "little"), np.uint8), bitorder="little")
        sources, reached = np.array(pairs).T
        targets[sources[:, None], np.flatnonzero(bits)] = reached[:, None]
    return Table(targets, np.array([False, *(state.may_end for state in states)]), 1)
