import numpy as np

from jax_sampling.controllers import Plan


def test_a_bias_that_overflows_neither_bans_a_token_nor_spoils_its_row():
    largest = np.finfo(np.float32).max
    plan = Plan(
        keys=[0],
        answered=frozenset([0]),
        samples=np.ones(1, bool),
        draft_counts=np.zeros(1, np.int32),
        bitmask=None,
        bias=np.array([[3e38, -3e38, 0.5, -np.inf, 3e38]], np.float32),
        temperature=None,
    )
    logits = np.array([[3e38, -3e38, 1, np.nan, -np.inf]], np.float32)
    assert plan.transform_logits(logits).tolist() == [[largest, -largest, 1.5, -np.inf, -np.inf]]
