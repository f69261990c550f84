"""Sampling inside a caller's `vmap`, `grad` and `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sampling as js
from tests.sampler.setups import BACKENDS

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

WIDTH = 300
LOGITS = np.float32(np.random.default_rng(0).normal(size=(2, WIDTH)))


def test_spoiled_rows_end_alone_under_vmap():
    """There every branch runs for every row, the searches included."""
    logits = np.tile(np.round(LOGITS[0]), (9, 1))
    logits[1], logits[2, 7], logits[3, 7], logits[4, 7], logits[5] = np.nan, np.nan, -np.nan, np.inf, -np.inf
    temperature = np.float32([1, 1, 1, 1, 1, 1, np.nan, -1e-3, 1])
    top_p = np.float32([0.9] * 8 + [np.nan])
    key = jax.random.key(0)

    def sample(logits, temperature, top_p):
        return js.sample(key, logits, temperature=temperature, top_k=200, top_p=top_p)

    tokens = jax.jit(jax.vmap(sample))(logits, temperature, top_p)
    assert tokens.tolist() == [int(sample(logits[0], 1.0, 0.9)), *[-1] * 8]


def gradient_of_logprobs(token_ids):
    return np.eye(WIDTH)[np.asarray(token_ids)] - jax.nn.softmax(LOGITS)


def test_the_gradient_of_logprobs_at_a_drawn_token():
    def loss(logits):
        token_ids = js.sample(jax.random.key(0), logits, top_p=0.9)
        return js.ops.token_logprobs(logits, token_ids).logprobs.sum(), token_ids

    gradient, token_ids = jax.jit(jax.grad(loss, has_aux=True))(LOGITS)
    np.testing.assert_allclose(gradient, gradient_of_logprobs(token_ids), atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_gradient_of_a_samplers_raw_logprobs(backend):
    sampler = js.Sampler(WIDTH, penalizers=(), backend=backend)
    state = sampler.init([js.SamplingParams(seed=seed, top_p=0.9) for seed in range(2)])

    def loss(logits):
        out = sampler.sample(state, logits, max_logprobs=0)
        return out.logprobs.sum(), out.token_ids

    gradient, token_ids = jax.jit(jax.grad(loss, has_aux=True))(LOGITS)
    np.testing.assert_allclose(gradient, gradient_of_logprobs(token_ids), atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_from_a_bfloat16_product_are_sampled_as_rounded(backend):
    sampler = js.Sampler(WIDTH, penalizers=(), backend=backend)
    state = sampler.init([js.SamplingParams(seed=seed) for seed in range(2)])

    @jax.jit
    def step(hidden, matrix):
        logits = hidden @ matrix
        return logits, sampler.sample(state, logits, max_logprobs=0)

    rng = np.random.default_rng(1)
    logits, out = step(*(jnp.asarray(rng.normal(size=size), jnp.bfloat16) for size in ((2, 16), (16, WIDTH))))
    expected = jax.nn.log_softmax(np.float32(logits))[np.arange(2), out.token_ids]
    np.testing.assert_allclose(out.logprobs, expected, atol=1e-5)
