"""Compares two samplers by what they draw from many copies of the same rows."""

import numpy as np
from scipy import stats

WIDTH, KINDS, COPIES = 256, 4, 1000


def repeated_logits(seed=0):
    """KINDS different rows, each COPIES times in a run."""
    return np.repeat(
        np.random.default_rng(seed).normal(0, 3, (KINDS, WIDTH)).astype(np.float32), COPIES, axis=0
    )


def counts(token_ids):
    return np.array(
        [np.bincount(kind, minlength=WIDTH) for kind in np.asarray(token_ids).reshape(KINDS, COPIES)]
    )


def are_alike(ours, theirs):
    """No token is common on one side and absent on the other, and a chi-square test finds no difference."""
    for table in np.stack([counts(ours), counts(theirs)], axis=1):
        common = table.sum(0) >= 16
        if (table[:, common] == 0).any():
            return False
        pooled = np.column_stack([table[:, common], table[:, ~common].sum(1)])
        if stats.chi2_contingency(pooled[:, pooled.any(0)]).pvalue < 1e-5:
            return False
    return True
