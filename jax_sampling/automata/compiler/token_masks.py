"""Which tokens each state of a byte automaton allows.

Walking the whole vocabulary from every state would take minutes. But most tokens are short and hold no
quote, and to those most states look alike: the inside of one string is that of any other. So the vocabulary
is split into groups, and each group is walked from just the states that it can tell apart.
"""

import collections
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Int32

from jax_sampling._util.token_lookups import Tokenizer, cache_by_tokenizer
from jax_sampling.automata.languages.limit import TooLargeError
from jax_sampling.ops.arrays.masks import num_words, pack_bitmask

_SHORT = 16
_QUOTE = ord('"')
_PAIRS_AT_ONCE = 2**16


class MaskLimit:
    """Bounds one grammar's distinct masks, and in proportion the work of finding them."""

    def __init__(self, max_masks: int, vocab_size: int) -> None:
        self._max_masks, self._steps_left = max_masks, max(max_masks, 1_000) * max(vocab_size // 4, 20_000)

    def spend(self, steps: int, num_masks: int = 0) -> None:
        self._steps_left -= steps
        if self._steps_left < 0 or num_masks > self._max_masks:
            raise TooLargeError(f"it is too large for max_masks={self._max_masks}")


class MaskPool:
    """Numbers the distinct masks."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.masks: list[Int32[np.ndarray, " words"]] = []
        self._numbers: dict[bytes, int] = {}

    def add(self, mask: Int32[np.ndarray, " words"]) -> int:
        data = mask.tobytes()
        if data not in self._numbers:
            self._numbers[data] = len(self.masks)
            self.masks.append(np.frombuffer(data, np.int32))
        return self._numbers[data]

    def pack(self, token_ids: Collection[int]) -> Int32[np.ndarray, " words"]:
        return pack_bitmask(list(token_ids), self.vocab_size)


def distinct_rows(table: Int[np.ndarray, "rows columns"]) -> tuple[np.ndarray, np.ndarray]:
    """The index of one row of each kind, and each row's kind."""
    rows = np.ascontiguousarray(table).view(f"V{table.shape[1] * table.itemsize}").ravel()
    _, examples, kinds = np.unique(rows, return_index=True, return_inverse=True)
    return examples, kinds.astype(np.int32)


def byte_classes(targets: Int32[np.ndarray, "states 256"]) -> tuple[np.ndarray, np.ndarray]:
    """The table without its repeated columns, and each byte's column in that."""
    examples, classes = distinct_rows(targets.T)
    return np.ascontiguousarray(targets[:, examples]), classes


class _Level(NamedTuple):
    first_child: Int[np.ndarray, " parents+1"]
    byte: Int[np.ndarray, " nodes"]
    token_id: Int[np.ndarray, " nodes"]
    """Of the token that ends at each node, or -1."""


class TokenGroup:
    """Tokens of distinct texts as a prefix tree, numbered level by level."""

    def __init__(self, ids_by_text: dict[bytes, int]) -> None:
        text, lengths = np.frombuffer(b"".join(ids_by_text), np.uint8), np.array([*map(len, ids_by_text)])
        self._alphabet = np.flatnonzero(np.bincount(text))
        self._levels: list[_Level] = []
        token_ids, ends = np.array([*ids_by_text.values()]), np.cumsum(lengths)
        positions, nodes, num_parents = ends - lengths, np.zeros_like(ends), 1
        while len(nodes):
            edges, nodes = np.unique(nodes * 256 + text[positions], return_inverse=True)
            goes_on, ending = positions + 1 < ends, np.full(len(edges), -1)
            ending[nodes[~goes_on]] = token_ids[~goes_on]
            first_child = np.searchsorted(edges, np.arange(num_parents + 1) * 256)
            self._levels.append(_Level(first_child, edges % 256, ending))
            token_ids, nodes, ends = token_ids[goes_on], nodes[goes_on], ends[goes_on]
            positions, num_parents = positions[goes_on] + 1, len(edges)

    def masks(
        self, targets: np.ndarray, classes: np.ndarray, vocab_size: int, limit: MaskLimit
    ) -> tuple[Int32[np.ndarray, "masks words"], Int32[np.ndarray, " states"]]:
        """The distinct masks of this group's tokens, and the index of each state's.

        A first walk only hashes each state's tokens, so that no mask is made twice, or beyond the limit.
        """
        states, kinds = self._alike(targets[:, np.unique(classes[self._alphabet])])
        hashes = np.zeros(len(states), np.uint64)
        for indices, token_ids in self._walk(targets, classes, states, limit):
            np.add.at(hashes, indices, _mixed(token_ids.astype(np.uint64) + np.uint64(1)))
        distinct, mask_of_kind = distinct_rows(hashes[:, None])
        limit.spend(0, len(distinct))
        masks = np.zeros((len(distinct), num_words(vocab_size)), np.int32)
        for indices, token_ids in self._walk(targets, classes, states[distinct], limit):
            bits = np.int32(1) << (token_ids & 31).astype(np.int32)
            np.add.at(masks.ravel(), indices * masks.shape[1] + (token_ids >> 5), bits)
        return masks, mask_of_kind[kinds]

    def _alike(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sorts the states by the texts that they allow, of those no longer than the longest token."""
        # A kind is a 64-bit hash, so the chance that two of 65,535 states are confused is about 1e-10.
        draws = np.random.default_rng(0).integers(2**63, size=len(targets.T), dtype=np.uint64)
        sources, columns = np.nonzero(targets)
        reached, weights = targets[sources, columns], draws[columns] * 2 + 1
        firsts = np.flatnonzero(np.diff(sources, prepend=-1))
        hashes, count = (np.arange(len(targets)) > 0).astype(np.uint64), 0
        for _ in self._levels if len(sources) else ():
            hashes[sources[firsts]] = _mixed(np.add.reduceat(hashes[reached] * weights, firsts))
            if count == (count := int(np.count_nonzero(np.diff(np.sort(hashes))))):
                break
        return distinct_rows(hashes[:, None])

    def _walk(
        self, targets: np.ndarray, classes: np.ndarray, starts: np.ndarray, limit: MaskLimit
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of indices into `starts`, each with a token that the state allows."""
        columns = [classes[level.byte] for level in self._levels]
        unvisited = [(0, np.arange(len(starts)), np.zeros_like(starts), starts)]
        while unvisited:
            depth, indices, nodes, states = unvisited.pop()
            level = self._levels[depth]
            first = level.first_child[nodes]
            counts = level.first_child[nodes + 1] - first
            if (total := int(counts.sum())) > _PAIRS_AT_ONCE:
                halves = slice(len(nodes) // 2), slice(len(nodes) // 2, None)
                unvisited += [(depth, indices[half], nodes[half], states[half]) for half in halves]
                continue
            limit.spend(total)
            nodes = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(total)
            states = targets.ravel()[np.repeat(states * targets.shape[1], counts) + columns[depth][nodes]]
            alive = np.flatnonzero(states)
            indices, nodes, states = np.repeat(indices, counts)[alive], nodes[alive], states[alive]
            ending = np.flatnonzero((token_ids := level.token_id[nodes]) >= 0)
            yield indices[ending], token_ids[ending]
            if len(alive) and depth + 1 < len(self._levels):
                unvisited.append((depth + 1, indices, nodes, states))


def _mixed(values: np.ndarray) -> np.ndarray:
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(31))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))


@cache_by_tokenizer(1)
def ordinary_groups(tokenizer: Tokenizer) -> list[TokenGroup]:
    """The tokens that count as text. Twins, such as a piece and its byte token, go to different groups."""
    groups: dict[tuple[bool, bool, int], dict[bytes, int]] = collections.defaultdict(dict)
    special = tokenizer.special_token_ids
    for token_id, piece in enumerate(tokenizer.token_bytes):
        if piece and token_id not in special:
            key = (_QUOTE in piece, len(piece) > _SHORT, 0)
            while groups[key].setdefault(piece, token_id) != token_id:
                key = (False, False, key[2] + 1)
    return [TokenGroup(group) for group in groups.values()]


def text_masks(
    targets: Int32[np.ndarray, "states 256"], tokenizer: Tokenizer, vocab_size: int, max_masks: int
) -> tuple[Iterator[Int32[np.ndarray, " words"]], Int32[np.ndarray, " states"]]:
    """Masks of the ordinary tokens that do not lead to state 0, and the index of each state's among them."""
    (compact, classes), limit = byte_classes(targets), MaskLimit(max_masks, vocab_size)
    parts = [group.masks(compact, classes, vocab_size, limit) for group in ordinary_groups(tokenizer)]
    examples, kinds = distinct_rows(np.stack([indices for _, indices in parts], axis=1))
    limit.spend(0, len(examples))
    joined = (np.bitwise_or.reduce([masks[indices[state]] for masks, indices in parts]) for state in examples)
    return joined, kinds
