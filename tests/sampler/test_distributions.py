"""What `sample` really draws, on each route inside each path."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jax_sampling import SamplingParams
from tests import oracle
from tests.sampler import setups
from tests.sampler.setups import BACKENDS, BARE, BARE_ON, BARE_ROWS, TOP, draws, seeded
from tests.sampler.statistics import SIGNIFICANCE, assert_drawn_from

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

ROUTES = {
    "short list": {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.02},
    "long list": {"temperature": 1.5, "top_k": 200, "top_p": 0.9},
    "whole row": {"temperature": 0.7},
    "small nucleus": {"temperature": 0.5, "top_p": 0.6},
    "large nucleus": {"temperature": 2.0, "top_p": 0.5},
    "large top_k": {"temperature": 3.0, "top_k": 400},
    "large top_k, then top_p": {"temperature": 2.0, "top_k": 1_500, "top_p": 0.7},
    "min_p and top_n_sigma": {"temperature": 2.0, "min_p": 0.05, "top_n_sigma": 2.5},
    "typical_p": {"top_k": 3_000, "typical_p": 0.4},
    "xtc and its coin": {"temperature": 0.4, "top_p": 0.99, "xtc_probability": 0.4, "xtc_threshold": 0.02},
}

# Ties at every cut-off, and blocks of unequal mass.
LOGITS = np.random.default_rng(1).normal(size=BARE.logits_width) * 2 + np.sin(
    np.arange(BARE.logits_width) / 99
)
LOGITS = np.float32(np.round(LOGITS * 8) / 8)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("backend", "steps"), [("cpu", 100), ("accelerator", 24)])
def test_tokens_follow_the_oracles_distribution(backend, steps, route):
    params = SamplingParams(**ROUTES[route])
    state, logits = BARE.init(seeded(params, BARE_ROWS)), np.tile(LOGITS, (BARE_ROWS, 1))
    drawn = draws(BARE_ON[backend], state, logits, steps)
    edited = oracle.penalize(oracle.Row(params, vocab_size=BARE.vocab_size), LOGITS)
    assert_drawn_from(drawn, oracle.distribution(params, edited))
    # Processed logprobs take a route of their own, which must give the very same tokens.
    np.testing.assert_array_equal(draws(BARE_ON[backend], state, logits, 4, max_logprobs=TOP), drawn[:4])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fields", [{"top_k": 20, "top_p": 0.9}, {"top_k": 100}, {"top_p": 0.8}, {}], ids=str)
def test_penalized_tokens_follow_the_oracles_distribution(backend, fields):
    params = SamplingParams(
        repetition_penalty=2, presence_penalty=1, logit_bias={300: 3}, min_tokens=9, **fields
    )
    logits = LOGITS[: setups.WIDTH] / 2 + 4 * (np.arange(setups.WIDTH) < 4)
    rows = [setups.row_of(each, [0], [1]) for each in seeded(params, setups.ROWS)]
    state, batch = setups.state_of(rows), jnp.tile(jnp.float32(logits), (setups.ROWS, 1))
    sample, options = setups.FULL_ON[backend].sample, setups.options(setups.ROWS)
    seeds = np.arange(200 * setups.ROWS * 2, dtype=np.uint32).reshape(200, setups.ROWS, 2)
    drawn = [sample(dataclasses.replace(state, seeds=each), batch, **options).token_ids for each in seeds]
    assert_drawn_from(np.array(drawn), oracle.distribution(params, setups.penalize(rows[0], logits)))


def test_a_tail_of_tokens_rarer_than_float32_noise_has_its_mass():
    logits = jnp.full((BARE_ROWS, BARE.logits_width), -17, jnp.float32).at[:, 77].set(0)
    drawn = draws(BARE_ON["cpu"], BARE.init(seeded(SamplingParams(), BARE_ROWS)), logits, 2_500)
    tail = (BARE.vocab_size - 1) * np.exp(-17)
    assert stats.binomtest(np.count_nonzero(drawn != 77), drawn.size, tail / (1 + tail)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("backend", BACKENDS)
def test_log_distribution_is_conditional_on_the_xtc_coin_of_the_draw(backend):
    params = SamplingParams(xtc_probability=0.5, xtc_threshold=1e-9)
    state, sampler = BARE.init(seeded(params, BARE_ROWS)), BARE_ON[backend]
    logits = setups.spread([15, 0], (BARE_ROWS, BARE.logits_width))
    drawn = sampler.sample(state, logits).token_ids
    assert set(drawn.tolist()) == {0, 1}
    np.testing.assert_array_equal(sampler.log_distribution(state, logits).argmax(-1), drawn)
