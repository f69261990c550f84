"""A real vocabulary's width, in bfloat16, where thousands of tokens tie and sums are long."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jax_sampling as js
from tests import oracle
from tests.sampler import strategies
from tests.sampler.comparisons import assert_report
from tests.sampler.setups import BACKENDS, TOP, WIDE, draws, on_host

pytestmark = [pytest.mark.slow, pytest.mark.optimized, pytest.mark.real_padding]

SAMPLERS = {backend: dataclasses.replace(WIDE, backend=backend) for backend in BACKENDS}
DTYPES = {"cpu": np.float32, "accelerator": jnp.bfloat16}
SIZE, WIDTH = WIDE.vocab_size, WIDE.logits_width
CUTS = [
    {"top_k": 5_000},
    {"top_p": 0.9},
    {"top_k": 5_000, "top_p": 0.5, "temperature": 0.7},
    {"top_k": 50},
    {"top_k": 200, "min_p": 0.05},
    {"typical_p": 0.5},
]
PARAMS = [js.SamplingParams(seed=seed, **fields) for seed, fields in enumerate(CUTS)]


@pytest.mark.parametrize("shape", ["peaked", "flat", "all equal", "signed zeros", "rising"])
def test_paths_agree_with_each_other_and_the_oracle(shape):
    row_logits = strategies.make_logits(shape, 0, -1e9, 0.01, SIZE, WIDTH, jnp.bfloat16)
    logits, sampler = np.tile(row_logits, (len(PARAMS), 1)), SAMPLERS["cpu"]
    state = sampler.init(PARAMS)
    drawn = draws(sampler, state, np.float32(logits), 8)
    np.testing.assert_array_equal(draws(SAMPLERS["accelerator"], state, logits, 1), drawn[:1])
    np.testing.assert_array_equal(draws(sampler, state, logits, 8, max_logprobs=TOP), drawn)

    out = on_host(sampler.sample(state, jnp.asarray(logits), max_logprobs=TOP))
    for index, params in enumerate(PARAMS):
        row = oracle.Row(params, vocab_size=SIZE)
        edited = oracle.penalize(row, row_logits)
        surely, possibly = oracle.kept_bounds(params, edited)
        assert possibly[drawn[:, index]].all()
        # A token's logprob tells the kept mass, which lies between those of the two bounds.
        token_id = out.token_ids[index]
        high, low = (oracle.renormalised(params, edited, kept)[token_id] for kept in (surely, possibly))
        assert low - 5e-6 <= out.logprobs[index] <= high + 5e-6
        if (surely == possibly).all():
            kept = np.where(surely, edited, -np.inf)
            assert_report(out, index, oracle.report(row, None, kept, token_id, "processed", TOP))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf], ids=["nan", "negative nan", "inf"])
def test_one_bad_logit_spoils_its_row_unless_it_is_padding(backend, value):
    logits = np.zeros((6, WIDTH), DTYPES[backend])
    logits[range(6), [0, 70_001, SIZE - 1, 9, SIZE, WIDTH - 1]] = value
    state = SAMPLERS["cpu"].init([PARAMS[3], PARAMS[1], PARAMS[3], *[js.SamplingParams(temperature=0)] * 3])
    out = SAMPLERS[backend].sample(state, jnp.asarray(logits))
    assert out.token_ids.tolist() == [-1] * 4 + [0, 0]
    assert out.status.tolist() == [js.Status.NON_FINITE] * 4 + [js.Status.OK] * 2
