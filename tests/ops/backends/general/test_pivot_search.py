"""The accelerators' search against a sort, on rows that mislead its guesses."""

import jax
import numpy as np
import pytest

from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.general.all_rows import AllRows
from jax_sampling.ops.draw.survivors import Survivors
from tests.ops.backends.cpu.test_bracket_search import ROWS, WIDTH

WORKER = AllRows(Vocab(WIDTH, WIDTH))
TARGETS = np.float32([1, 2, 39, 40, 41, 1_500, WIDTH - 1, WIDTH, 5 * WIDTH])


@jax.jit
def search(scores, masses):
    cutoff = WORKER.search(Survivors(scores, scores.max(-1)), None, TARGETS, TARGETS > 0)
    return cutoff.keeps(scores, WORKER.vocab), WORKER.threshold(scores, masses, TARGETS)


@pytest.mark.parametrize("name", ROWS)
def test_it_finds_the_first_k_and_the_score_at_which_a_mass_is_reached(name):
    rng = np.random.default_rng(0)
    scores = np.float32([ROWS[name](rng) for _ in TARGETS])
    masses = np.float32(rng.integers(0, 4, scores.shape) * (scores > -np.inf))  # So that every sum is exact.
    for row, own, target, kept, threshold in zip(
        scores, masses, TARGETS, *search(scores, masses), strict=True
    ):
        order = np.argsort(-row, kind="stable")[: np.isfinite(row).sum()]
        np.testing.assert_array_equal(np.flatnonzero(kept & (row > -np.inf)), np.sort(order[: int(target)]))
        needed = order[np.cumsum(own[order]) - own[order] < target]
        np.testing.assert_array_equal((row >= threshold) & (row > -np.inf), row >= row[needed[-1]])


def test_it_ends_on_rows_that_have_no_answer():
    scores = np.tile(np.float32(np.arange(WIDTH)), (len(TARGETS), 1))
    scores[1], scores[2, 7], scores[3, 7], scores[4] = -np.inf, np.inf, np.nan, np.nan
    kept, _ = search(scores, np.ones_like(scores))
    assert np.flatnonzero(kept[0]).tolist() == [WIDTH - 1]
