"""Compiles each grammar, and lays their arrays end to end."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_sampling._util import checks
from jax_sampling._util.token_lookups import Tokenizer
from jax_sampling.automata.capacity import Capacity, padded
from jax_sampling.automata.compiler import sources
from jax_sampling.automata.compiler.machine import Machine, Tokens, free_text, with_masks
from jax_sampling.automata.compiler.stops import with_stops
from jax_sampling.automata.compiler.thinking import with_thinking
from jax_sampling.automata.compiler.token_masks import byte_classes
from jax_sampling.automata.grammar_tables import TOKEN_EDGES, Grammars, GrammarTables, States
from jax_sampling.automata.languages.determinize import tabulate
from jax_sampling.automata.languages.limit import Limit, TooLargeError

_MOST_STATES = 65_000
"""A transition has 16 bits."""
_LAST_NODE = 2**31 - 1


class Bounds(NamedTuple):
    """On each grammar."""

    max_depth: int
    max_states: int
    max_masks: int


def build(
    grammars: Iterable[Any],
    tokenizer: Tokenizer,
    eos_token_ids: Iterable[int],
    stop: Any,
    vocab_size: int | None,
    bounds: Bounds,
    capacity: Capacity | None,
) -> GrammarTables:
    entries = checks.items("grammars", grammars, "grammars")
    if not entries:
        raise ValueError("grammars must hold at least one grammar, got none")
    if not hasattr(tokenizer, "token_bytes"):
        raise TypeError(f"tokenizer must have token_bytes, as an Engine's has, got {tokenizer!r:.100}")
    num_tokens = len(tokenizer.token_bytes)
    vocab_size = num_tokens if vocab_size is None else checks.integer("vocab_size", vocab_size, num_tokens)
    tokens = Tokens(tokenizer, checks.token_ids("eos_token_ids", eos_token_ids, vocab_size), vocab_size)
    checks.integer("max_depth", bounds.max_depth, 0)
    checks.integer("max_states", bounds.max_states, 1, _MOST_STATES)
    checks.integer("max_masks", bounds.max_masks, 1)
    machines = []
    for index, (entry, stops) in enumerate(zip(entries, _stops_of_each(stop, len(entries)), strict=True)):
        machines.append(_machine(f"grammars[{index}]", entry, stops, tokens, bounds))
    return _tables(machines, tokens, capacity)


def _stops_of_each(stop: Any, count: int) -> list[tuple[str, ...]]:
    given = (stop,) if isinstance(stop, str) else checks.items("stop", stop, "strings")
    if all(isinstance(each, str) for each in given):
        return [_stops(given)] * count
    if len(given) != count or any(isinstance(each, str) for each in given):
        raise ValueError(
            f"stop must be strings, or a list of strings for each of the {count} grammars, got {stop!r:.100}"
        )
    return [_stops(each) for each in given]


def _stops(given: Any) -> tuple[str, ...]:
    texts = checks.strings("stop", given)
    for text in texts:
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise ValueError(f"each of stop must be Unicode text, got a lone surrogate in {text!r:.100}")
    return texts


def _machine(name: str, entry: Any, stops: Sequence[str], tokens: Tokens, bounds: Bounds) -> Machine:
    def refusal(reason: object) -> ValueError:
        return ValueError(
            f"{name}, a {sources.name_of(entry)}, cannot run on the device: {reason}. "
            "On the host, give it as a controller to an Engine or a ControllerRunner"
        )

    try:
        budget, grammar = sources.stages(entry)
    except ValueError as error:
        raise refusal(error) from None
    try:
        if grammar is not None:
            grammar.validate()
    except ValueError as error:  # The host refuses it too, so there is nowhere to point.
        raise ValueError(f"{name}: {error}") from None
    limit = Limit(bounds.max_states)
    try:
        if grammar is None:
            machine = free_text(tokens)
        else:
            table = tabulate(sources.language_of(grammar, bounds.max_depth, limit), limit)
            machine = with_masks(table, tokens, bounds.max_masks)
        machine = with_stops(machine, stops, tokens, limit) if stops else machine
        machine = with_thinking(machine, budget, tokens) if budget else machine
        limit.spend(0, len(machine.targets))
    except TooLargeError as error:
        remedies = ["raise that", *sources.ways_to_shrink(grammar)]
        remedies += ["give fewer or shorter stop strings"] if stops else []
        raise refusal(f"{error}; {', or '.join(remedies)}") from None
    except ValueError as error:
        raise refusal(error) from None
    except RecursionError:
        raise refusal("it nests too deep") from None
    return machine


def _tables(machines: Sequence[Machine], tokens: Tokens, stated: Capacity | None) -> GrammarTables:
    masks = tokens.pool.masks
    needed = Capacity(grammars=len(machines), states=sum(len(m.targets) for m in machines), masks=len(masks))
    capacity = stated or needed
    capacity.enforce(needed)
    compact, classes = zip(*(byte_classes(machine.targets) for machine in machines), strict=True)
    transitions = np.concatenate([table.ravel() for table in compact]).astype(np.uint16)
    pieces = tokens.tokenizer.token_bytes
    lengths = padded(np.array([0, *map(len, pieces)]), tokens.pool.vocab_size + 1)
    columns: Any = (
        np.int32(tokens.only_eos),
        np.frombuffer(b"".join(pieces), np.uint8),
        np.cumsum(lengths, dtype=np.int32),
    )
    arrays: Any = (
        padded(np.array(classes, np.uint8), capacity.grammars),
        padded(transitions, stated.states * 256) if stated else transitions,
        padded(np.array(masks), capacity.masks),
    )
    return GrammarTables(
        _grammars(machines, compact, capacity), _states(machines, capacity), *arrays, *columns
    )


def _grammars(machines: Sequence[Machine], compact: Sequence[np.ndarray], capacity: Capacity) -> Grammars:
    num_states = [len(machine.targets) for machine in machines]
    num_nodes = [len(m.targets) + m.num_thinking * m.budget for m in machines]
    if sum(num_nodes) >= _LAST_NODE:
        raise ValueError(
            f"the thinking budgets need {sum(num_nodes)} nodes, more than an int32 can number; lower them, "
            "or give them as controllers to an Engine or a ControllerRunner"
        )

    def column(values: Iterable[Any], fill: int = 0) -> Any:
        return padded(np.array(list(values), np.int32), capacity.grammars, fill)

    def starts(sizes: Sequence[int]) -> np.ndarray:
        return np.cumsum(sizes) - sizes

    return Grammars(
        first_node=column(starts(num_nodes), _LAST_NODE),
        first_state=column(starts(num_states)),
        first_transition=column(starts([table.size for table in compact])),
        num_states=column(num_states),
        num_thinking=column(machine.num_thinking for machine in machines),
        num_classes=column(table.shape[1] for table in compact),
        start=column(machine.start for machine in machines),
        budget=column(machine.budget for machine in machines),
        opening_length=column(machine.opening_length for machine in machines),
        unread_mask=column(machine.unread_mask for machine in machines),
    )


def _states(machines: Sequence[Machine], capacity: Capacity) -> States:
    when_spent, first = np.zeros(capacity.states, np.int32), 0
    edge_tokens = np.full((capacity.states, TOKEN_EDGES), -1, np.int32)
    edge_targets = np.zeros_like(edge_tokens)
    for machine in machines:
        for state, target in machine.when_spent.items():
            when_spent[first + state] = target
        for state, edges in machine.token_edges.items():
            edge_tokens[first + state, : len(edges)] = list(edges)
            edge_targets[first + state, : len(edges)] = list(edges.values())
        first += len(machine.targets)
    masks = padded(np.concatenate([machine.masks for machine in machines]), capacity.states)
    is_finished = padded(np.concatenate([machine.is_finished for machine in machines]), capacity.states)
    columns: Any = (masks, is_finished, when_spent, edge_tokens, edge_targets)
    return States(*columns)
