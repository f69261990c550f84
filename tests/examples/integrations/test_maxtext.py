import jax
import numpy as np
import pytest

from examples.integrations.maxtext import sampling
from tests.examples.integrations.rows import COPIES, FIRST, FOURTH, SECOND, THIRD, drawn, logits

pytestmark = [pytest.mark.slow, pytest.mark.real_padding]

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("algorithm", "kept"),
    [
        ("greedy", {FIRST}),
        ("weighted", {FIRST, SECOND, THIRD, FOURTH}),
        ("topk", {FIRST, SECOND}),
        ("nucleus", {FIRST, SECOND}),
        ("composite", {FIRST}),  # Of the first two, the first has 4/7.
    ],
)
def test_the_algorithm_says_which_settings_apply(algorithm, kept):
    token_ids = sampling(logits()[:, None], KEY, algorithm, topk=2, nucleus_topp=0.55)
    assert token_ids.shape == (COPIES, 1)
    assert drawn(token_ids) == kept


def test_the_temperature_comes_before_the_nucleus():
    # At 0.5 the first token has 16/30.
    assert drawn(sampling(logits()[:, None], KEY, "nucleus", nucleus_topp=0.5, temperature=0.5)) == {FIRST}


def test_a_row_of_nan_gives_a_valid_id():
    values = logits()
    values[1] = np.nan
    assert sampling(values[:, None], KEY, "greedy")[:3, 0].tolist() == [FIRST, 0, FIRST]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [("beam", "algorithm must be"), ("topk", "topk must be"), ("nucleus", "top_p must be")],
)
def test_missing_settings_are_refused(algorithm, message):
    with pytest.raises(ValueError, match=message):
        sampling(logits()[:, None], KEY, algorithm)
