"""Ends a machine's output at a stop string, by running a search for them beside it."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int32

from jax_sampling.automata.compiler.machine import Machine, Tokens
from jax_sampling.automata.compiler.token_masks import byte_classes
from jax_sampling.automata.grammar_tables import DEAD, FINISHED, FIRST_STATE
from jax_sampling.automata.languages.limit import Limit


def search(texts: Sequence[bytes], limit: Limit) -> tuple[Int32[np.ndarray, "n 256"], Bool[np.ndarray, " n"]]:
    """The Aho-Corasick automaton, which starts at 0, and the states where one of the texts has just ended."""
    limit.spend(0, sum(map(len, texts)))
    children: list[dict[int, int]] = [{}]
    ends = []
    for text in texts:
        state = 0
        for byte in text:
            state = children[state].setdefault(byte, len(children))
            if state == len(children):
                children.append({})
        ends.append(state)
    targets, found = np.zeros((len(children), 256), np.int32), np.isin(np.arange(len(children)), ends)
    unvisited = [(0, 0)]
    for state, fallback in unvisited:
        unvisited += [(child, int(targets[fallback, byte])) for byte, child in children[state].items()]
        targets[state], found[state] = targets[fallback], found[state] | found[fallback]
        targets[state, list(children[state])] = list(children[state].values())
    return targets, found


def with_stops(machine: Machine, stops: Sequence[str], tokens: Tokens, limit: Limit) -> Machine:
    """The masks stay the grammar's, so the token that completes a stop string may run past it."""
    texts = [stop.encode() for stop in stops]
    searching, found = search(texts, limit)
    compact, classes = byte_classes(np.concatenate([machine.targets, searching]))
    own, searching = compact[: len(machine.targets)].tolist(), compact[len(machine.targets) :].tolist()
    pairs, rows = [(DEAD, 0), (FINISHED, 0), (machine.start, 0)], []
    numbers = {pair: number for number, pair in enumerate(pairs)}

    def number(pair: tuple[int, int]) -> int:
        if pair[0] < FIRST_STATE or found[pair[1]]:
            numbers[pair] = min(pair[0], FINISHED)
        else:
            numbers[pair] = len(pairs)
            pairs.append(pair)
        return numbers[pair]

    for state, progress in pairs:
        limit.spend(0, len(pairs))
        reached = zip(own[state], searching[progress], strict=True)
        rows.append([numbers[pair] if pair in numbers else number(pair) for pair in reached])
    states = [state for state, _ in pairs]
    pieces = tokens.tokenizer.token_bytes
    unread = [i for i in tokens.tokenizer.special_token_ids if not any(pieces[i] in text for text in texts)]
    return Machine(
        np.array(rows, np.int32)[:, classes],
        machine.masks[states],
        machine.is_finished[states],
        FIRST_STATE,
        tokens.pool.add(tokens.pool.pack(unread)),
    )
