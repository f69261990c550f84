"""A position in a grammar. This and the modules under it load llguidance, so import them only on use.

llguidance never raises on a bad grammar or an illegal token: it sets an error and allows only EOS, which
looks like a normal stop. So every call here is followed by that check.
"""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import llguidance
import numpy as np

from jax_sampling._util.token_lookups import Tokenizer
from jax_sampling.controllers.answers import allows
from jax_sampling.controllers.grammars.compilation import one_line
from jax_sampling.controllers.grammars.compiled import Lexer, compiled_grammar
from jax_sampling.controllers.interface import Bitmask
from jax_sampling.controllers.limits import GrammarLimits
from jax_sampling.ops.arrays.masks import num_words, pack_bitmask

_SHARED_TRIES = 3
_TOKEN_BY_ID = 0xFF
"""In forced bytes, this starts a token that the grammar names."""


class Options(NamedTuple):
    """What may come next."""

    bitmask: Bitmask
    """The tokens that go on, which no stop id does."""
    stop_ids: Collection[int]
    """The stop ids that leave the text complete."""
    may_end: bool


class Matcher:
    """A position in a grammar. It keeps its tokens, so that it can move to a new lexer if its own breaks."""

    def __init__(
        self, tokenizer: Tokenizer, source: str, limits: GrammarLimits, stop_ids: frozenset[int]
    ) -> None:
        self._grammar, self._limits = compiled_grammar(tokenizer, source, limits.effort), limits
        self._grammar.shared_lexer(limits)  # Refuses a bad grammar now.
        self._stop_ids, self._stops = stop_ids, pack_bitmask(sorted(stop_ids), self._grammar.vocabulary.size)
        self._named_stop_ids = [i for i in stop_ids if allows(self._grammar.named, i)]
        self._token_ids: list[int] = []
        self._place: tuple[Lexer, llguidance.LLMatcher] | None = None
        self._num_consumed = 0

    def __deepcopy__(self, memo: dict[int, object]) -> "Matcher":
        twin = copy.copy(self)
        twin._token_ids = self._token_ids.copy()
        if self._place is not None:
            twin._place = self._place[0], self._place[1].deep_copy()
        return twin

    def consume(self, token_ids: Sequence[int]) -> None:
        """Moves on. If the grammar forbids a token, the next question raises."""
        self._token_ids += token_ids

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next, up to a stop id. A last one that could merge is left out."""
        forced = self._ask(lambda state: [] if state.is_stopped() else state.compute_ff_tokens())
        stops = (index for index, token_id in enumerate(forced) if token_id in self._stop_ids)
        return forced[: next(stops, None)]

    def options(self) -> Options:
        return self._ask(self._options)

    def _options(self, state: llguidance.LLMatcher) -> Options:
        vocabulary, allowed = self._grammar.vocabulary, self._allowed(state)
        bitmask = allowed & ~self._stops
        if state.is_accepting():
            return Options(bitmask, self._stop_ids, may_end=True)
        stop_ids = [i for i in self._named_stop_ids if allows(allowed, i) and _may_end_after(state, i)]
        if forced := state.compute_ff_bytes():
            if fallbacks := vocabulary.speller.byte_fallbacks(forced):
                bitmask &= ~pack_bitmask(fallbacks, vocabulary.size)
            if forced[0] != _TOKEN_BY_ID and not bitmask.any():  # Its usual spelling starts with a stop id.
                others = set(vocabulary.speller.prefixes(forced)) - vocabulary.never_text - self._stop_ids
                bitmask = pack_bitmask(sorted(others), vocabulary.size)
        return Options(bitmask, stop_ids, may_end=False)

    def _allowed(self, state: llguidance.LLMatcher) -> Bitmask:
        size = self._grammar.vocabulary.size
        words = np.zeros(size // 32 + 1, np.uint32)
        if not state.is_stopped():
            state.unsafe_compute_mask_ptr(words.ctypes.data, words.nbytes)  # Releases the GIL.
        words[-1] &= (1 << size % 32) - 1
        bitmask = words[: num_words(size)].view(np.int32) & self._grammar.writable
        guard = self._grammar.escape_guard
        return guard.narrow(bitmask, state, self._token_ids) if guard else bitmask

    def _ask[Answer](self, question: Callable[[llguidance.LLMatcher], Answer]) -> Answer:
        """A failure may be another sequence's doing, so it counts only if it recurs on an unused lexer."""
        for _ in range(_SHARED_TRIES):
            lexer, state = self._place or self._move_to(self._grammar.shared_lexer(self._limits))
            answer = question(self._caught_up(state))
            if not (error := state.get_error() or lexer.error()):
                return answer
            self._place = None
            if self._grammar.retire(lexer, error):
                break  # The first to fail is the likely cause, and would break the next lexer too.
        _, state = self._move_to(self._grammar.private_lexer(self._limits))
        answer = question(self._caught_up(state))
        if state.is_error():
            raise ValueError(f"the grammar cannot go on: {one_line(state.get_error())}")
        return answer

    def _move_to(self, lexer: Lexer) -> tuple[Lexer, llguidance.LLMatcher]:
        self._place, self._num_consumed = (lexer, lexer.new_position()), 0
        return self._place

    def _caught_up(self, state: llguidance.LLMatcher) -> llguidance.LLMatcher:
        guard = self._grammar.escape_guard
        while new_ids := self._token_ids[self._num_consumed : self._num_consumed + 1 if guard else None]:
            if guard:
                guard.check(state, self._token_ids, self._num_consumed)
            state.consume_tokens(new_ids)
            self._num_consumed += len(new_ids)
        return state


def _may_end_after(state: llguidance.LLMatcher, token_id: int) -> bool:
    trial = state.deep_copy()
    return trial.consume_token(token_id) and trial.is_accepting()
