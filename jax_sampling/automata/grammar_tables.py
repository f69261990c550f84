"""Grammars as arrays, and the device's work on them.

A grammar is an automaton over bytes, so a token moves a row byte by byte, and the table does not grow with
the vocabulary. Each state points to its mask of allowed tokens, which many states share.

A node names a grammar, one of its states, and the tokens left of a thinking budget. Each grammar has a range
of nodes: first one for each state, and then one for each thinking state and each number of tokens left.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int32, UInt8, UInt16

from jax_sampling.automata.rows import take
from jax_sampling.ops.arrays.exporting import exportable

DEAD, FINISHED, FIRST_STATE = 0, 1, 2
"""Each grammar's states start with these: after a token that was not allowed, and after the end."""
EVERY_TOKEN = 0
"""The mask of a row with no constraint."""
TOKEN_EDGES = 2

type Rows = Int32[Array, " rows"]


@exportable
class Grammars(NamedTuple):
    """One entry for each grammar."""

    first_node: Array
    first_state: Array
    first_transition: Array
    num_states: Array
    num_thinking: Array
    """The states in which tokens count against the budget. They are numbered from `FIRST_STATE`."""
    num_classes: Array
    start: Array
    budget: Array
    """With the tokens of the opening marker, each of which has a state from `start` on."""
    opening_length: Array
    unread_mask: Array
    """The special tokens whose text no stop string sees."""


@exportable
class States(NamedTuple):
    """One entry for each state. The states that it names are numbered within their grammar."""

    mask: Array
    is_finished: Array
    when_spent: Array
    """Where a thinking state turns to once the budget is used up."""
    edge_tokens: Array
    """`[states, TOKEN_EDGES]`: tokens that lead to `edge_targets` by their id, whatever their text, or -1."""
    edge_targets: Array


class _Place(NamedTuple):
    grammar_index: Array
    grammar: Grammars
    state: Array
    tokens_left: Array

    def look_up(self, column: Array) -> Array:
        return take(column, self.grammar.first_state + self.state)


@exportable
class GrammarTables(NamedTuple):
    grammars: Grammars
    states: States
    byte_classes: UInt8[Array, "grammars 256"]
    """Bytes that a grammar never tells apart share a column of its transitions."""
    transitions: UInt16[Array, " transitions"]
    masks: Int32[Array, "masks words"]
    eos_mask: Int32[Array, ""]
    token_text: UInt8[Array, " bytes"]
    token_starts: Int32[Array, " vocab+1"]

    def sizes(self) -> tuple[int, int, int]:
        return len(self.byte_classes), len(self.states.mask), len(self.masks)

    def start(self, indices: Rows, spent: Rows) -> Rows:
        grammar = self._grammar(indices)
        is_open = (spent >= 0) & (grammar.num_thinking > 0)
        skipped = jnp.where(is_open, grammar.opening_length, 0)
        tokens_left = grammar.budget - skipped - jnp.where(is_open, spent, 0)
        nodes = self._node(_Place(indices, grammar, grammar.start + skipped, tokens_left))
        is_known = (indices < len(self.byte_classes)) & (grammar.num_states > 0)
        return jnp.where(indices < 0, -1, jnp.where(is_known, nodes, DEAD))

    def bitmask(self, nodes: Rows) -> Int32[Array, "rows words"]:
        masks = self._place(nodes).look_up(self.states.mask)
        return take(self.masks, jnp.where(nodes < 0, EVERY_TOKEN, masks))

    def is_finished(self, nodes: Rows) -> Bool[Array, " rows"]:
        return (nodes >= 0) & self._place(nodes).look_up(self.states.is_finished)

    def advance(self, nodes: Rows, token_ids: Rows) -> Rows:
        place = self._place(nodes)
        moves = (nodes >= 0) & (token_ids >= 0) & ~place.look_up(self.states.is_finished)
        is_allowed = self._holds(place.look_up(self.states.mask), token_ids)
        is_unread = self._holds(place.grammar.unread_mask, token_ids) & (place.tokens_left == 0)
        state = self._after_text(place, token_ids, moves & is_allowed & ~is_unread)
        is_edge = place.look_up(self.states.edge_tokens) == token_ids[:, None]
        by_edge = jnp.where(is_edge, place.look_up(self.states.edge_targets), 0).max(axis=1)
        state = jnp.where(is_edge.any(axis=1), by_edge, state)
        state = jnp.where(self._holds(self.eos_mask, token_ids), FINISHED, state)
        place = place._replace(state=jnp.where(is_allowed, state, DEAD), tokens_left=place.tokens_left - 1)
        return jnp.where(moves, self._node(place), nodes)

    def _after_text(self, place: _Place, token_ids: Rows, is_read: Bool[Array, " rows"]) -> Rows:
        first = take(self.token_starts, token_ids)
        lengths = jnp.where(is_read, take(self.token_starts[1:], token_ids) - first, 0)

        def read_byte(position: Array, state: Rows) -> Rows:
            byte = take(self.token_text, first + position).astype(jnp.int32)
            column = take(self.byte_classes, place.grammar_index, byte).astype(jnp.int32)
            entry = place.grammar.first_transition + state * place.grammar.num_classes + column
            return jnp.where(position < lengths, take(self.transitions, entry).astype(jnp.int32), state)

        return lax.fori_loop(jnp.int32(0), lengths.max(initial=0), read_byte, place.state)

    def _holds(self, masks: Array, token_ids: Rows) -> Bool[Array, " rows"]:
        bits = take(self.masks, masks, token_ids >> 5) >> (token_ids & 31)
        return (bits & 1 == 1) & (token_ids < len(self.token_starts) - 1)

    def _grammar(self, indices: Rows) -> Grammars:
        return Grammars(*(take(column, indices) for column in self.grammars))

    def _place(self, nodes: Rows) -> _Place:
        indices = (nodes[:, None] >= self.grammars.first_node[1:]).sum(axis=1, dtype=jnp.int32)
        grammar = self._grammar(indices)
        within = nodes - grammar.first_node
        rounds, thinking = jnp.divmod(within - grammar.num_states, jnp.maximum(grammar.num_thinking, 1))
        is_plain = within < grammar.num_states
        state = jnp.where(is_plain, within, FIRST_STATE + thinking)
        return _Place(indices, grammar, state, jnp.where(is_plain, 0, rounds + 1))

    def _node(self, place: _Place) -> Rows:
        grammar, thinking = place.grammar, place.state - FIRST_STATE
        is_thinking = (thinking >= 0) & (thinking < grammar.num_thinking)
        counting = grammar.num_states + (place.tokens_left - 1) * grammar.num_thinking + thinking
        within = jnp.where(place.tokens_left > 0, counting, place.look_up(self.states.when_spent))
        return grammar.first_node + jnp.where(is_thinking, within, place.state)
