"""The CPU's search against a sort, on rows that mislead its guesses."""

import jax
import numpy as np
import pytest

from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.cpu.bracket_search import PATIENCE, Goal, Row, bracket_search

WIDTH = 3_001
# Every other guess halves the 32 bits of the values, and then the ids.
MOST_GUESSES = PATIENCE + 2 * (32 + WIDTH.bit_length())
ROWS = {
    "normal": lambda rng: rng.normal(size=WIDTH),
    "equal": lambda rng: np.zeros(WIDTH),
    "signed zeros": lambda rng: rng.choice([-0.0, 0.0, 1.0], WIDTH),
    "ties at the end": lambda rng: np.where(np.arange(WIDTH) < WIDTH - 40, -1.0, 0.0),
    "every magnitude": lambda rng: rng.choice([-1, 1], WIDTH) * 10.0 ** rng.uniform(-37, 38.5, WIDTH),
    "neighbouring floats": lambda rng: 1 + rng.integers(0, 5, WIDTH) * 2.0**-23,
    "mostly banned": lambda rng: np.where(rng.random(WIDTH) < 0.02, rng.normal(size=WIDTH), -np.inf),
}


@jax.jit
def search(scores, masses, by_count, target):
    row = Row.of(scores[None], masses[None])
    bracket = bracket_search(row, row.whole(), scores.max(), Goal(by_count, target))
    return bracket.long.prefix.cutoff.keeps(scores[None], Vocab(WIDTH, WIDTH))[0], bracket.guesses


@pytest.mark.parametrize("by_count", [True, False])
@pytest.mark.parametrize("name", ROWS)
def test_it_finds_the_shortest_prefix_that_reaches_the_target(name, by_count):
    rng = np.random.default_rng(0)
    for target in [1, 2, 39, 40, 41, 1_500, WIDTH - 1, WIDTH, 5 * WIDTH]:
        scores = np.float32(ROWS[name](rng))
        # Whole numbers, so that every sum is exact.
        masses = np.float32(rng.integers(0, 4, WIDTH) * (scores > -np.inf))
        order = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]
        measure = np.ones(len(order)) if by_count else masses[order]
        expected = order[np.cumsum(measure) - measure < target]

        kept, guesses = search(scores, masses, by_count, np.float32(target))
        np.testing.assert_array_equal(np.flatnonzero(kept), np.sort(expected))
        assert guesses <= MOST_GUESSES
