"""Assertions that hold one row of the device's results against the oracle."""

import numpy as np

from tests import oracle

LOWEST = float(np.finfo(np.float32).min)


def assert_close(actual, expected):
    """To float32 rounding. What is too low for float32 is -inf."""
    actual, expected = (np.where(x < LOWEST / 2, -np.inf, x) for x in map(np.float64, (actual, expected)))
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-5)


def assert_edited(actual, expected):
    """Any value that spoils a row stands for any other."""
    assert_close(*(np.where(np.isnan(x), np.inf, x) for x in (actual, expected)))


def assert_kept(kept, params, edited):
    surely, possibly = oracle.kept_bounds(params, edited, params.xtc_probability == 1)
    # A log probability below the range of float32 cannot be told from a removed token.
    surely &= oracle.renormalised(params, edited, possibly) > LOWEST / 2
    assert kept.any()
    assert not (surely & ~kept).any(), f"lost {np.flatnonzero(surely & ~kept)} of {surely.sum()}: {params}"
    assert not (kept & ~possibly).any(), f"kept {np.flatnonzero(kept & ~possibly)} too: {params}"


def assert_log_distribution(actual, params, edited):
    assert_kept(actual > -np.inf, params, edited)
    assert_close(actual, oracle.renormalised(params, edited, actual > -np.inf))


def assert_report(out, index, expected):
    assert_close(out.logprobs[index], expected.logprob)
    assert out.ranks[index] == expected.rank
    assert_close(out.top_logprobs[index], expected.top_logprobs)
    representable = (expected.top_logprobs > LOWEST / 2) | (expected.top_token_ids == -1)
    np.testing.assert_array_equal(
        out.top_token_ids[index][representable], expected.top_token_ids[representable]
    )


def assert_no_token(out, index):
    assert (out.token_ids[index], out.logprobs[index], out.ranks[index]) == (-1, -np.inf, 0)
    assert (out.top_token_ids[index] == -1).all()
    assert (out.top_logprobs[index] == -np.inf).all()
