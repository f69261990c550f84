"""Machine: one grammar on the host, while masks, stop strings and a thinking budget are added to it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int32

from jax_sampling._util.token_lookups import Tokenizer
from jax_sampling.automata.compiler.token_masks import MaskPool, text_masks
from jax_sampling.automata.grammar_tables import DEAD, FINISHED, FIRST_STATE
from jax_sampling.automata.languages.determinize import Table


class Tokens:
    """The vocabulary, and the masks that all grammars of one automaton share."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: Sequence[int], vocab_size: int) -> None:
        self.tokenizer, self.eos_ids, self.pool = tokenizer, frozenset(eos_ids), MaskPool(vocab_size)
        self.eos = self.pool.pack(eos_ids)
        self.pool.add(np.full_like(self.eos, -1))  # EVERY_TOKEN, which allows ids beyond the vocabulary too.
        self.all = self.pool.pack(range(vocab_size))
        self.no_token, self.only_eos = self.pool.add(np.zeros_like(self.eos)), self.pool.add(self.eos)


@dataclasses.dataclass(frozen=True)
class Machine:
    """Its states start with `DEAD` and `FINISHED`, and then those of a thinking block."""

    targets: Int32[np.ndarray, "states 256"]
    masks: Int32[np.ndarray, " states"]
    is_finished: Bool[np.ndarray, " states"]
    start: int
    unread_mask: int
    num_thinking: int = 0
    budget: int = 0
    opening_length: int = 0
    when_spent: dict[int, int] = dataclasses.field(default_factory=dict)
    token_edges: dict[int, dict[int, int]] = dataclasses.field(default_factory=dict)


def free_text(tokens: Tokens) -> Machine:
    targets = np.repeat(np.array([[DEAD], [FINISHED], [FIRST_STATE]], np.int32), 256, axis=1)
    masks = np.array([tokens.no_token, tokens.only_eos, tokens.pool.add(tokens.all)], np.int32)
    return Machine(targets, masks, np.array([False, True, False]), FIRST_STATE, tokens.no_token)


def with_masks(table: Table, tokens: Tokens, max_masks: int) -> Machine:
    pool = tokens.pool
    masks, kinds = text_masks(table.targets, tokens.tokenizer, pool.vocab_size, max_masks)
    wanted = set((kinds * 2 + table.may_end).tolist())
    numbers, goes_on = np.zeros((kinds.max() + 1, 2), np.int32), np.zeros(kinds.max() + 1, bool)
    for kind, mask in enumerate(masks):
        text = mask & ~tokens.eos
        goes_on[kind] = text.any()
        for may_end in (0, 1):
            if kind * 2 + may_end in wanted:
                numbers[kind, may_end] = pool.add(text | tokens.eos if may_end else text)
    if not (goes_on[kinds[table.start]] or table.may_end[table.start]):
        raise ValueError("it matches nothing that the tokenizer can spell without eos_token_ids")
    return Machine(
        np.insert(table.targets + (table.targets > 0), FINISHED, FINISHED, axis=0),
        np.insert(numbers[kinds, table.may_end.astype(int)], FINISHED, tokens.only_eos),
        np.insert(table.may_end & ~goes_on[kinds], FINISHED, True),
        table.start + 1,
        tokens.no_token,
    )
