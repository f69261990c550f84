import jax
import numpy as np
import pytest

from examples.integrations.tunix import sample_top_p
from tests.examples.integrations.rows import FIRST, FOURTH, PROBABILITIES, SECOND, THIRD, drawn, logits

pytestmark = [pytest.mark.slow, pytest.mark.real_padding]

KEY = jax.random.key(0)


def sequences():
    """Only the last position counts."""
    return np.stack([-logits(), logits()], axis=1)


@pytest.mark.parametrize(
    ("top_p", "top_k", "kept"),
    [
        (1.0, None, {FIRST, SECOND, THIRD, FOURTH}),
        (0.8, -5, {FIRST, SECOND, THIRD}),
        (2.0, 2, {FIRST, SECOND}),
    ],
)
def test_it_samples_the_last_position(top_p, top_k, kept):
    token_ids, logprobs = sample_top_p(sequences(), KEY, 1.0, top_p, top_k)
    assert drawn(token_ids) == kept
    assert logprobs is None


def test_logprobs_are_scaled_but_not_truncated():
    token_ids, logprobs = sample_top_p(sequences(), KEY, 0.5, 1.0, 2, return_logprobs=True)
    expected = [PROBABILITIES[token_id] ** 2 / 0.3 for token_id in token_ids.tolist()]
    np.testing.assert_allclose(np.exp(logprobs), expected, rtol=1e-5)


def test_temperature_0_is_greedy_and_a_row_of_nan_gives_a_valid_id():
    values = sequences()
    values[1] = np.nan
    token_ids, logprobs = sample_top_p(values, KEY, 0.0, 1.0, None, return_logprobs=True)
    assert token_ids[:3].tolist() == [FIRST, 0, FIRST]
    np.testing.assert_allclose(np.exp(logprobs[:3]), [0.4, 0, 0.4], rtol=1e-5)
