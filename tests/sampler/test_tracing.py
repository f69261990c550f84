"""The sampler inside a caller's `jit` and loops, and under other global settings of JAX."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_sampling as js
from jax_sampling import SamplingParams
from tests.sampler import setups
from tests.sampler.setups import EOS, FULL, FULL_ON, ROWS, WIDTH, column, seeded
from tests.sampler.test_state import EVERYTHING

pytestmark = [pytest.mark.real_padding, pytest.mark.oldest]


STEPS = 12
LOGITS = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)
LOGITS[:, EOS] += 4
REQUESTS = [
    EVERYTHING,
    SamplingParams(seed=2, temperature=0, presence_penalty=2, min_tokens=3),
    SamplingParams(seed=3, top_p=0.9, max_tokens=2, ignore_eos=True),
    SamplingParams(seed=4, typical_p=0.5, top_n_sigma=3, xtc_probability=0.5),
    SamplingParams(seed=-5, top_k=100, min_p=0.01),
]


def stepwise(state, steps=STEPS):
    return setups.draws(FULL, state, LOGITS, steps, rows=column(range(ROWS)))


@pytest.fixture
def compilations():
    """The names of JAX's tracing, lowering and compilation events."""
    events = []

    def record(event, duration, **_):
        if event.startswith("/jax/core/compile"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


def test_no_value_or_length_compiles_anything(compilations):
    def serve(sampler, params, length):
        state = sampler.init(
            params, [[1] * length] * len(params), output_ids=[[0] * length] * len(params), num_rows=ROWS
        )
        out = sampler.sample(state, LOGITS * length, rows=column(range(len(params))))
        state = sampler.update(state, out.token_ids)
        state = sampler.write(sampler.filter(state, column([length % ROWS])), column([1]), state)
        return jax.block_until_ready(state)

    serve(FULL, [SamplingParams()], 0)
    compilations.clear()
    for count, length in enumerate([1, 7, 20, 33, 40], 1):
        serve(dataclasses.replace(FULL), REQUESTS[:count], length)
    serve(FULL, [SamplingParams(frequency_penalty=1)], 5_000)
    assert compilations == []
    jax.jit(lambda x: x + 1)(1)
    assert compilations


def test_a_rollout_restarts_scans_and_is_traced_once():
    sampler = FULL_ON["accelerator"]

    @jax.jit
    @chex.assert_max_traces(n=1)
    def rollout(state, prompt_ids, key):
        def step(state, _):
            token_ids = sampler.sample(state, LOGITS).token_ids
            return sampler.update(state, token_ids), token_ids

        return lax.scan(step, sampler.restart(state, prompt_ids, js.make_seeds(key, ROWS)), length=STEPS)

    for requests, prompt in ((REQUESTS, [4, 4]), (REQUESTS[::-1], [9])):
        key, count = jax.random.key(len(prompt)), len(requests)
        used = FULL.init(requests, output_ids=[[EOS, 7]] * count, attempts=[3] * count, num_rows=ROWS)
        state, drawn = rollout(used, np.tile(column(prompt, 3), (ROWS, 1)), key)
        seeds = js.seeds_to_ints(js.make_seeds(key, ROWS))
        fresh = [params.replace(seed=seed) for params, seed in zip(requests, seeds, strict=False)]
        np.testing.assert_array_equal(drawn, stepwise(FULL.init(fresh, [prompt] * count, num_rows=ROWS)))
        assert state.output_lengths.tolist() == [STEPS] * count + [0] * (ROWS - count)


@pytest.fixture
def other_settings():
    with jax.enable_x64(True), jax.default_prng_impl("rbg"), jax.threefry_partitionable(False):
        yield


def test_a_while_loop_under_x64_and_another_prng_gives_the_same_tokens(request):
    expected = stepwise(FULL.init(REQUESTS, num_rows=ROWS), 40)
    dtypes = jax.tree.map(lambda leaf: leaf.dtype, FULL.init(REQUESTS, num_rows=ROWS))
    request.getfixturevalue("other_settings")

    def step(carry):
        state, drawn, position = carry
        token_ids = jnp.where(state.finished, -1, FULL.sample(state, LOGITS.astype(np.float64)).token_ids)
        assert token_ids.dtype == np.int32
        return FULL.update(state, token_ids), drawn.at[position].set(token_ids), position + 1

    start = FULL.init(REQUESTS, num_rows=ROWS), np.full((40, ROWS), -1, np.int32), 0
    state, drawn, _ = lax.while_loop(
        lambda carry: (carry[0].live & ~carry[0].finished).any() & (carry[2] < 40), step, start
    )
    lengths = np.asarray(state.output_lengths)
    assert jax.tree.map(lambda leaf: leaf.dtype, state) == dtypes
    assert lengths[1:3].tolist() == [4, 2]
    np.testing.assert_array_equal(drawn, np.where(np.arange(40)[:, None] < lengths, expected, -1))


@pytest.mark.parametrize("backend", setups.BACKENDS)
def test_results_stay_32_bits_wide_under_x64(backend, other_settings):
    sampler = js.Sampler(
        200, penalizers=[js.penalizers.RepeatPenalties()], logprobs_mode="processed", backend=backend
    )

    def results(logits):
        state, drafts = sampler.init([SamplingParams()] * 2), np.zeros((2, 1), np.int64)
        return (
            sampler.verify(
                state, logits, drafts, logits[:, :1], bias=logits, temperature=np.ones(2), max_logprobs=2
            ),
            sampler.log_distribution(state, logits[:, 0]),
            sampler.apply_penalties(state, logits[:, 0]),
            js.sample(jax.random.key(0), logits, 0.5, jnp.array(3), jnp.array(0.5), backend=backend),
        )

    leaves = jax.tree.leaves(jax.eval_shape(results, np.zeros((2, 2, 200))))
    assert {leaf.dtype.name for leaf in leaves} == {"int32", "float32"}


def test_equal_samplers_are_one_static_argument():
    first, second = (js.Sampler(np.int64(9), eos_token_ids=ids) for ids in ([1, 2], np.array([1, 2])))
    assert first == second and hash(first) == hash(second)
    assert first != js.Sampler(9, eos_token_ids=[1]) != js.Sampler(9, eos_token_ids=[1], logits_width=10)
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.vocab_size = 3


def test_a_batch_of_no_rows_gives_no_tokens():
    for backend in setups.BACKENDS:
        sampler = js.Sampler(4, penalizers=(), backend=backend)
        state = sampler.init(seeded(SamplingParams(), 0))
        out = sampler.sample(state, np.zeros((0, 4), np.float32), max_logprobs=2)
        assert out.token_ids.shape == (0,) and out.top_token_ids.shape == (0, 2)
        assert sampler.update(state, out.token_ids).num_rows == 0
