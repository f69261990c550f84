"""Temperature, truncation and processed logprobs against the oracle, on every path and in every dtype."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_sampling as js
from tests import oracle
from tests.sampler import setups, strategies
from tests.sampler.comparisons import assert_log_distribution, assert_report
from tests.sampler.setups import BACKENDS, BARE, BARE_ON, BARE_ROWS, ODD, PADDED, TOP, on_host, seeded, spread

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

CASES = 4
COPIES = BARE_ROWS // CASES
"""Each case fills this many rows, which differ in their seeds alone."""


def cases(sampler, dtype=np.float32):
    logits = strategies.logits(sampler.vocab_size, sampler.logits_width, dtype)
    return st.lists(st.tuples(strategies.DRAW_PARAMS, logits), min_size=CASES, max_size=CASES)


def batch_of(sampler, cases):
    params = [each for params, _ in cases for each in seeded(params, COPIES, params.seed)]
    return sampler.init(params), np.repeat([logits for _, logits in cases], COPIES, 0)


def edited_logits(sampler, params, logits):
    return oracle.penalize(oracle.Row(params, vocab_size=sampler.vocab_size), logits)


def assert_draws_only_see_the_kept_set(sampler, cases, **arguments):
    """Truncating gives the tokens of a plain draw from which the oracle has removed the same ones."""

    def tokens(cases):
        return np.asarray(sampler.sample(*batch_of(sampler, cases), **arguments).token_ids).reshape(CASES, -1)

    drawn = tokens(cases)
    plain_cases, certain = [], []
    for (params, logits), token_ids in zip(cases, drawn, strict=True):
        edited = edited_logits(sampler, params, logits)
        surely, possibly = oracle.kept_bounds(params, edited, params.xtc_probability == 1)
        assert token_ids.min() >= 0 and possibly[token_ids].all(), params
        certain.append(np.exp(oracle.renormalised(params, edited, possibly))[~surely].sum() < 1e-5)
        plain = js.SamplingParams(temperature=params.temperature, seed=params.seed)
        plain_cases.append((plain, np.where(possibly, edited, -np.inf).astype(logits.dtype)))
    expected = tokens(plain_cases)
    np.testing.assert_array_equal(drawn[certain], expected[certain])


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=25)
@given(cases(BARE))
def test_log_distribution_is_the_oracles(backend, cases):
    log_p = np.asarray(BARE_ON[backend].log_distribution(*batch_of(BARE, cases)))
    assert log_p.dtype == np.float32
    for (params, logits), actual in zip(cases, log_p[::COPIES], strict=True):
        assert_log_distribution(actual, params, edited_logits(BARE, params, logits))


@settings(max_examples=40)
@given(cases(BARE))
def test_a_draw_sees_exactly_the_kept_set(cases):
    assert_draws_only_see_the_kept_set(BARE_ON["cpu"], cases)


@settings(max_examples=12)
@given(cases(BARE))
def test_every_path_draws_the_same_tokens_and_reports_them_as_the_oracle_does(cases):
    state, logits = batch_of(BARE, cases)
    expected = BARE_ON["cpu"].sample(state, logits).token_ids
    for sampler in BARE_ON.values():
        np.testing.assert_array_equal(sampler.sample(state, logits).token_ids, expected)
        out = on_host(sampler.sample(state, logits, max_logprobs=TOP))
        np.testing.assert_array_equal(out.token_ids, expected)
        kept = np.asarray(sampler.log_distribution(state, logits)) > -np.inf
        for index, (params, row_logits) in zip(range(0, BARE_ROWS, COPIES), cases, strict=True):
            row = oracle.Row(params, vocab_size=BARE.vocab_size)
            shown = kept[index] | (params.temperature < oracle.GREEDY_BELOW)
            edited = np.where(shown, oracle.penalize(row, row_logits), -np.inf)
            assert_report(
                out, index, oracle.report(row, None, edited, out.token_ids[index], "processed", TOP)
            )


@settings(max_examples=30)
@given(cases(ODD, jnp.bfloat16))
def test_bfloat16_with_one_token_in_the_last_block(cases):
    assert_draws_only_see_the_kept_set(ODD, cases)


@settings(max_examples=30)
@given(cases(PADDED, jnp.float16))
def test_float16_with_fewer_tokens_than_any_list(cases):
    assert_draws_only_see_the_kept_set(PADDED, cases, max_logprobs=8)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [4, 64, 128, 256, 4_096])
def test_a_boundary_that_is_met_exactly_is_not_passed(backend, size):
    """Equal logits and powers of two leave nothing to rounding, so the oracle's bracket is not needed."""
    wanted = [
        ({"top_p": 0.5}, size // 2),
        ({"top_p": 0.25}, size // 4),
        ({"top_p": 0.5 + 2**-20}, size // 2 + 1),
        ({"top_p": 1 - 1 / size}, size - 1),
        ({"top_k": size // 2, "top_p": 0.5}, size // 4),
        ({"top_k": size - 1}, size - 1),
        ({"top_k": size + 1}, size),
        ({"min_p": 1}, size),
        ({"top_n_sigma": 1}, size),
        ({"typical_p": 0.1}, size),
    ]
    state = BARE.init([js.SamplingParams(**fields) for fields, _ in wanted], num_rows=BARE_ROWS)
    logits = spread(np.full(size, 3.0), (BARE_ROWS, BARE.logits_width))
    log_p = np.asarray(BARE_ON[backend].log_distribution(state, logits))
    for (fields, count), actual in zip(wanted, log_p, strict=False):
        assert np.flatnonzero(actual > -np.inf).tolist() == list(range(count)), fields
    assert (log_p[len(wanted) :] == -np.inf).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("logits", "temperature"),
    [
        ([3e38, -3e38, 2e38], 1e38),
        ([3e38, -3e38, 0], 3e38),
        ([1e30, 0, -1e30], 1e30),
        ([1e-5, 0, 2e-5], 1e-5),
    ],
)
def test_extreme_logits_at_a_temperature_that_tames_them(backend, logits, temperature):
    params = js.SamplingParams(temperature=temperature)
    batch = spread(logits, (BARE_ROWS, BARE.logits_width))
    log_p = BARE_ON[backend].log_distribution(BARE.init([params], num_rows=BARE_ROWS), batch)
    np.testing.assert_allclose(np.exp(log_p[0]), oracle.distribution(params, batch[0]), atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_infinite_temperature_on_a_device_draws_evenly_from_the_allowed_tokens(backend):
    state = setups.FULL.init([js.SamplingParams(seed=0, logprobs=2)], num_rows=setups.ROWS)
    logits = setups.spread([3.0, -np.inf, 1.0], (setups.ROWS, setups.WIDTH))
    options = setups.options(setups.ROWS) | {"temperature": jnp.full(setups.ROWS, jnp.inf)}
    drawn = setups.draws(setups.FULL_ON[backend], state, logits, 400, **options)[:, 0]
    assert set(drawn) == {0, 2}
    assert 160 < (drawn == 0).sum() < 240
