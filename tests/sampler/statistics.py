"""Chi-square tests. Every draw is seeded, so a test that passes once always does."""

import numpy as np
from scipy import stats

SIGNIFICANCE = 1e-4


def assert_drawn_from(token_ids, probabilities):
    """Tokens are pooled twice, by probability and by id, so that a bias towards either shows."""
    token_ids, probabilities = np.ravel(token_ids), np.ravel(probabilities)
    assert token_ids.min() >= 0
    counts, expected = np.bincount(token_ids, minlength=len(probabilities)), probabilities * len(token_ids)
    assert not counts[probabilities == 0].any(), "a token with no mass was drawn"
    possible = np.flatnonzero(probabilities)
    for ordered in (possible, possible[np.argsort(probabilities[possible], kind="stable")]):
        pools = (expected[ordered].cumsum() - expected[ordered] / 2) // max(len(token_ids) / 24, 10)
        pools = np.unique(pools if len(possible) > 24 else ordered, return_inverse=True)[1]
        seen, wanted = np.bincount(pools, counts[ordered]), np.bincount(pools, expected[ordered])
        if len(possible) > 1:
            assert stats.chisquare(seen, wanted).pvalue > SIGNIFICANCE, (seen, wanted.round(1))


def assert_independent_and_uniform(first, second, size):
    """Of two arrays of values in [0, size)."""
    counts = np.bincount(np.ravel(first) * size + np.ravel(second), minlength=size**2)
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE, counts.reshape(size, size)
