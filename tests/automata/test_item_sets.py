"""`from_sequences` allows exactly its sequences."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from jax_sampling import Automaton
from jax_sampling.automata import Capacity
from tests.controllers.loop import unpack

SIZE, EOS_IDS = 100, [0, 63]
OPTIONS = {"vocab_size": SIZE, "eos_token_ids": EOS_IDS}


def random_items(seed):
    """Some nodes have more children than are listed, and some sequences start others."""
    rng, ids = np.random.default_rng(seed), np.setdiff1d(np.arange(SIZE), EOS_IDS)
    return [(*rng.choice([31, 99], 1), *rng.choice(ids, rng.integers(3))) for _ in range(300)]


@pytest.mark.parametrize("capacity", [None, Capacity(states=400, masks=8)])
def test_every_prefix_allows_just_what_follows_it(capacity):
    items = random_items(0)
    automaton = Automaton.from_sequences(items, capacity=capacity, **OPTIONS)
    following = {}
    for item in items:
        for length in range(len(item) + 1):
            following.setdefault(item[:length], set()).update(item[length : length + 1] or EOS_IDS)
    prefixes = np.array([[*prefix, -1, -1, -1][:3] for prefix in following])
    nodes = np.asarray(automaton.walk(automaton.start(np.zeros(len(prefixes), int)), prefixes))[:, -1]
    allowed = np.array([unpack(mask, SIZE) for mask in np.asarray(automaton.bitmask(nodes))])
    assert [set(np.flatnonzero(row)) for row in allowed] == list(following.values())
    finished = np.asarray(automaton.is_finished(nodes))
    assert finished.tolist() == [ids == set(EOS_IDS) for ids in following.values()]

    after = automaton.advance(*np.broadcast_arrays(nodes[:, None], np.arange(SIZE)))
    goes_on = np.asarray(automaton.bitmask(after)).any(axis=-1)
    np.testing.assert_array_equal(goes_on, allowed | finished[:, None])
    np.testing.assert_array_equal(np.asarray(automaton.is_finished(after))[:, 63], allowed[:, 63])


def test_a_padded_array_is_the_same_as_lists():
    items = random_items(1)
    table = np.array([[*item, -1, -1][:3] for item in items], np.int16)
    one, other = (jax.tree.leaves(Automaton.from_sequences(each, **OPTIONS)) for each in (items, table))
    for ours, theirs in zip(one, other, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_memory_follows_the_items_and_not_the_vocabulary():
    items = np.random.default_rng(0).integers(1, 1_000, size=(100_000, 3))
    automaton = Automaton.from_sequences(items, vocab_size=151_936, eos_token_ids=[0])
    assert automaton.nbytes < 12 * items.size


@pytest.mark.parametrize(
    ("sequences", "error", "message"),
    [
        ([], ValueError, "at least one sequence"),
        ([[1], []], ValueError, "none at index 1"),
        ([[1, 100]], ValueError, r"in \[0, 99\], got 100"),
        (np.array([[1, -1, 2]]), ValueError, "got -1"),
        ([[1, 63]], ValueError, "other than an EOS id"),
        ([[1.5]], TypeError, "must hold integers"),
        ([1, 2], TypeError, "must be a list of token ids"),
        (np.array([1, 2]), ValueError, "must have shape"),
    ],
)
def test_bad_sequences(sequences, error, message):
    with pytest.raises(error, match=message):
        Automaton.from_sequences(sequences, **OPTIONS)


def test_it_loads_nothing_of_the_host_half():
    program = (
        "import sys, jax_sampling as js; js.Automaton.from_sequences([[1]], vocab_size=2, eos_token_ids=[0]);"
        "print([name for name in ('llguidance', 'jax_sampling.controllers') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
