"""Builds the prefix tree of a set of token sequences, one level at a time, with NumPy."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jax_sampling._util import checks
from jax_sampling.automata.capacity import Capacity, padded
from jax_sampling.automata.sequence_tables import NO_TOKEN, ONLY_EOS, ROOT, SequenceTables
from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.masks import num_words, pack_bitmask


def build(
    sequences: Any, vocab_size: int, eos_ids: Sequence[int], capacity: Capacity | None
) -> SequenceTables:
    flat, lengths = _flattened(sequences)
    if not len(lengths):
        raise ValueError("sequences must hold at least one sequence, got none")
    if not lengths.all():
        raise ValueError(f"each of sequences must hold a token id, got none at index {lengths.argmin()}")
    in_range = f"in [0, {vocab_size - 1}]"
    arguments.require("each id in sequences", flat, in_range, lambda ids: (ids >= 0) & (ids < vocab_size))
    not_eos = "other than an EOS id, which would end the output"
    arguments.require("each id in sequences", flat, not_eos, lambda ids: ~np.isin(ids, eos_ids))
    parents, token_ids, may_end = _tree(flat.astype(np.int64), lengths, vocab_size)

    counts = np.bincount(parents[ROOT + 1 :], minlength=len(parents))
    max_listed = max(32, num_words(vocab_size) // 8)  # So stored masks take at most 32 bytes a child.
    stored = np.flatnonzero(counts > max_listed)
    needed = Capacity(grammars=1, states=len(parents), masks=ONLY_EOS + 1 + len(stored))
    if capacity is None:
        capacity, max_listed = needed, int(counts[counts <= max_listed].max(initial=1))
    capacity.enforce(needed)

    first_child = ROOT + 1 + np.concatenate([[0], np.cumsum(padded(counts, capacity.states))])
    mask_of = np.where(may_end, ONLY_EOS, NO_TOKEN)
    masks = np.zeros((capacity.masks, num_words(vocab_size)), np.int32)
    masks[0], masks[ONLY_EOS] = -1, pack_bitmask(eos_ids, vocab_size)
    for index, node in enumerate(stored, ONLY_EOS + 1):
        children = token_ids[first_child[node] : first_child[node + 1]]
        masks[index] = masks[mask_of[node]] | pack_bitmask(children.tolist(), vocab_size)
        mask_of[node] = index
    columns = first_child, padded(token_ids, capacity.states), padded(mask_of, capacity.states, NO_TOKEN)
    first, ids, mask_numbers = (jax.device_put(column.astype(np.int32)) for column in columns)
    return SequenceTables(first, ids, mask_numbers, jax.device_put(masks), max_listed)


def _flattened(sequences: Any) -> tuple[Int[np.ndarray, " ids"], Int[np.ndarray, " sequences"]]:
    """All ids in a row, without the -1s that pad a sequence's end, and each sequence's length."""
    if not hasattr(sequences, "ndim"):
        listed = checks.items("sequences", sequences, "lists of token ids")
        for each in listed:
            if not isinstance(each, list | tuple | range | np.ndarray):
                raise TypeError(f"each of sequences must be a list of token ids, got {each!r:.100}")
        flat = arguments.integers("sequences", np.array([*itertools.chain.from_iterable(listed)]), ("ids",))
        return flat, np.fromiter(map(len, listed), np.int64, len(listed))
    table = arguments.integers("sequences", np.asarray(jax.device_get(sequences)), ("sequences", "length"))
    is_token = np.logical_or.accumulate(table[:, ::-1] != -1, axis=1)[:, ::-1]
    return table[is_token], is_token.sum(axis=1)


def _tree(flat: np.ndarray, lengths: np.ndarray, vocab_size: int) -> tuple[np.ndarray, ...]:
    """Each node's parent and token, and whether a sequence ends there."""
    ends = np.cumsum(lengths)
    positions, nodes = ends - lengths, np.full(len(lengths), ROOT, np.int64)
    levels, last_nodes, num_nodes = [np.zeros(ROOT + 1, np.int64)], [np.array([ROOT - 1])], ROOT + 1
    while len(nodes):
        edges, children = np.unique(nodes * vocab_size + flat[positions], return_inverse=True)
        nodes, goes_on = num_nodes + children, positions + 1 < ends
        levels.append(edges)
        last_nodes.append(nodes[~goes_on])
        num_nodes += len(edges)
        nodes, positions, ends = nodes[goes_on], positions[goes_on] + 1, ends[goes_on]
    may_end = np.zeros(num_nodes, bool)
    may_end[np.concatenate(last_nodes)] = True
    return *np.divmod(np.concatenate(levels), vocab_size), may_end
