"""Puts a thinking block before a machine, by the rules of the host's `ThinkingBudget`.

The block has a few states: one for each token of the opening marker, one for each start of the closing marker
and of a character, and those that finish both once the budget is spent. The count itself is in the node.
"""

import codecs
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_sampling._util import checks
from jax_sampling._util.token_lookups import ids_continuing
from jax_sampling.automata.compiler.machine import Machine, Tokens
from jax_sampling.automata.grammar_tables import FIRST_STATE, TOKEN_EDGES
from jax_sampling.controllers.thinking import Marker, ThinkingBudget, terms_of

_HALF_CHARACTERS = {
    **dict.fromkeys(range(0xC2, 0xE0), b"\xc2"),
    **dict.fromkeys(range(0xE1, 0xF0), b"\xe1"),
    **dict.fromkeys(range(0xF1, 0xF4), b"\xf1"),
    **{lead: bytes([lead]) for lead in (0xE0, 0xED, 0xF0, 0xF4)},
}
"""For each first byte of a character, one that the same bytes may follow."""


class _Progress(NamedTuple):
    written: int
    """Of the closing marker's bytes or ids."""
    half_character: bytes


def _half_after(half: bytes, data: bytes) -> bytes:
    """One example stands for all unfinished characters that can go on in the same ways."""
    data = half + data
    half = data[codecs.utf_8_decode(data, "replace", False)[1] :]
    if len(half) <= 1:
        return half and _HALF_CHARACTERS[half[0]]
    return b"\xe1" if half[0] >= 0xF0 and len(half) == 2 else b"\xc2"


def _written_after(marker: tuple[int, ...], written: int, unit: int) -> int:
    tail = (*marker[:written], unit)
    return next(n for n in range(len(tail), -1, -1) if tail[len(tail) - n :] == marker[:n])


class _Block:
    """Numbers the block's states, and fills in their moves. The answer's states follow them."""

    def __init__(self, opening: Marker, closing: Marker, tokens: Tokens) -> None:
        self._tokens, self._closing = tokens, closing
        self.opening = self._spelled(opening, 0)
        self._whole_closing = self._spelled(self._closing, 0)
        self.progresses = [_Progress(0, b"")]
        self.by_byte: list[list[_Progress | None]] = []
        self.by_token: list[dict[int, _Progress | None]] = []
        for progress in self.progresses:
            self.by_byte.append([self._after_byte(progress, byte) for byte in range(256)])
            self.by_token.append(self._after_ids(progress))
            reached = dict.fromkeys([*self.by_byte[-1], *self.by_token[-1].values()])
            self.progresses += [each for each in reached if each and each not in self.progresses]

    def _after_byte(self, progress: _Progress, byte: int) -> _Progress | None:
        """None once the block is closed."""
        written = _written_after(self._closing.units, progress.written, byte) if self._closing.is_text else 0
        return self._unless_closed(written, _half_after(progress.half_character, bytes([byte])))

    def _after_ids(self, progress: _Progress) -> dict[int, _Progress | None]:
        marker, pieces = self._closing.units, self._tokens.tokenizer.token_bytes
        edges = {
            token_id: self._unless_closed(written, _half_after(progress.half_character, pieces[token_id]))
            for token_id in (() if self._closing.is_text else marker)
            if (written := _written_after(marker, progress.written, token_id))
        }
        if len(edges) > TOKEN_EDGES:
            raise ValueError("the ids of its closing marker overlap themselves too much; give it as text")
        return edges

    def _unless_closed(self, written: int, half_character: bytes) -> _Progress | None:
        return None if written == len(self._closing.units) else _Progress(written, half_character)

    def forced(self, progress: _Progress) -> tuple[int, ...]:
        is_one_token = len(self._whole_closing) == 1
        return self._whole_closing if is_one_token else self._spelled(self._closing, progress.written)

    def overrunning(self, progress: _Progress) -> list[int]:
        """The tokens that would complete the closing marker and go on past it."""
        if not self._closing.is_text:
            return []
        marker = bytes(self._closing.units)
        return [i for i, piece in self._ending if marker in marker[: progress.written] + piece[:-1]]

    @functools.cached_property
    def _ending(self) -> list[tuple[int, bytes]]:
        last = self._closing.units[-1]
        return [(i, piece) for i, piece in enumerate(self._tokens.tokenizer.token_bytes) if last in piece]

    def _spelled(self, marker: Marker, start: int) -> tuple[int, ...]:
        tokenizer = self._tokens.tokenizer
        if not marker.is_text:
            token_ids = checks.token_ids(marker.name, marker.units, len(tokenizer.token_bytes))[start:]
        else:
            token_ids = tuple(marker.spelled(start, tokenizer))
        if not self._tokens.eos_ids.isdisjoint(token_ids):
            raise ValueError(f"its {marker.name} marker holds an EOS id, which would end the output")
        return token_ids


def with_thinking(answer: Machine, budget: ThinkingBudget, tokens: Tokens) -> Machine:
    max_tokens, opening, closing = terms_of(budget)
    block, pool = _Block(opening, closing, tokens), tokens.pool
    first_free = FIRST_STATE + len(block.opening)
    numbers: dict[_Progress | None, int] = {each: i for i, each in enumerate(block.progresses, first_free)}
    numbers[None] = closed = -1  # The answer's first state, whose number is not known yet.
    rows: list[Sequence[int]] = []
    masks: list[int] = []
    edges: dict[int, dict[int, int]] = {}

    def add(mask: np.ndarray, row: Sequence[int], by_token: dict[int, int]) -> int:
        state = FIRST_STATE + len(rows)
        rows.append(row)
        masks.append(pool.add(mask))
        edges[state] = by_token
        return state

    def force(token_id: int, then: int) -> int:
        return add(pool.pack([token_id]), [0] * 256, {token_id: then})

    @functools.cache
    def force_all(token_ids: tuple[int, ...]) -> int:
        return force(token_ids[0], force_all(token_ids[1:])) if token_ids else closed

    for state, token_id in enumerate(block.opening, FIRST_STATE):
        force(token_id, state + 1)
    for progress, by_byte, by_token in zip(block.progresses, block.by_byte, block.by_token, strict=True):
        banned = tokens.eos | pool.pack(block.overrunning(progress))
        add(
            tokens.all & ~banned,
            [numbers[each] for each in by_byte],
            {i: numbers[each] for i, each in by_token.items()},
        )
    num_thinking, when_spent = len(rows), {}
    for state, progress in enumerate(block.progresses, first_free):
        half, index = progress.half_character, state - FIRST_STATE
        endings = pool.pack(ids_continuing(tokens.tokenizer, half) if half else ()) & pool.masks[masks[index]]
        when_spent[state] = (
            add(endings, rows[index], edges[state]) if endings.any() else force_all(block.forced(progress))
        )

    start = answer.start + len(rows)
    later = answer.targets + len(rows) * (answer.targets >= FIRST_STATE)
    return Machine(
        np.insert(later, [FIRST_STATE] * len(rows), np.where(np.array(rows) == closed, start, rows), axis=0),
        np.insert(answer.masks, FIRST_STATE, masks),
        np.insert(answer.is_finished, FIRST_STATE, [False] * len(rows)),
        FIRST_STATE,
        answer.unread_mask,
        num_thinking=num_thinking,
        budget=max_tokens + len(block.opening),
        opening_length=len(block.opening),
        when_spent=when_spent,
        token_edges={s: {i: start if t == closed else t for i, t in e.items()} for s, e in edges.items()},
    )
