"""The oracle where the answer is known exactly: among tied tokens."""

import numpy as np

from tests import oracle


def test_top_p_keeps_the_fewest_tied_tokens_that_reach_it():
    for count in range(1, 101):
        for kept in range(1, count + 1):
            assert oracle.top_p(np.full(count, 0.3), kept / count).sum() == kept


def test_xtc_takes_tied_tokens_at_its_threshold_for_likely():
    for count in range(2, 101):
        assert np.flatnonzero(oracle.xtc(np.full(count, 0.3), 1 / count)).tolist() == [count - 1]
