import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from examples.scripted_model import ScriptedModel
from jax_sampling.penalizers import CountPenalties
from tests.sampler.sharding.meshes import assert_same, put, sharding

VOCAB, EOS, N, MAX_TOKENS, MAX_KEPT = 12, 11, 3, 10, 6
TABLE = 1.5 * np.random.default_rng(0).standard_normal((97, VOCAB)).astype(np.float32)
PROMPTS = [[1, 2, 3], [4], [5, 6], [7, 7, 7]]
PADDED = np.array([[-1] * (3 - len(ids)) + ids for ids in PROMPTS])
SAMPLER = js.Sampler(
    VOCAB, eos_token_ids=[EOS], penalizers=[CountPenalties()], truncations=["top_k", "top_p"], backend="cpu"
)
PARAMS = [
    js.SamplingParams(temperature=0.7, top_k=5, top_p=0.9),
    js.SamplingParams(temperature=1.3, top_p=0.9, stop_token_ids=[3], logprobs=0),
    js.SamplingParams(top_k=4, repetition_penalty=1.5, frequency_penalty=0.7, max_tokens=6),
    js.SamplingParams(temperature=0),
]


def digest(history):
    """The model's logits are the row of TABLE that its whole history hashes to."""
    return functools.reduce(lambda value, token_id: (value * 31 + token_id) % 97, history, 0)


@functools.partial(jax.jit, static_argnames="max_kept")
def generate(state, key, table=TABLE, max_kept=MAX_KEPT):
    def step(cache, token_ids):
        digests = (cache["digests"][0] * 31 + token_ids) % 97
        return jnp.asarray(table)[digests], {"digests": digests[None], "steps": cache["steps"] + 1}

    digests = jnp.array([digest(ids) for ids in PROMPTS])
    return js.rl.rollout(
        SAMPLER,
        state,
        step,
        key=key,
        prompt_ids=PADDED,
        logits=jnp.asarray(table)[digests],
        cache={"digests": digests[None], "steps": 0},
        cache_axes={"digests": 1, "steps": None},
        max_tokens=MAX_TOKENS,
        n=N,
        max_kept=max_kept,
    )


@pytest.fixture(scope="module")
def rollouts():
    return generate(SAMPLER.init(PARAMS), jax.random.key(1))


def outputs(rollouts):
    return [[int(token) for token in row if token >= 0] for row in np.asarray(rollouts.token_ids)]


def trainer_logits(rollouts):
    """NaN in the padding, which must not matter."""
    logits = np.full((len(PROMPTS) * N, MAX_TOKENS, VOCAB), np.nan, np.float32)
    for row, ids in enumerate(outputs(rollouts)):
        for position in range(len(ids)):
            logits[row, position] = TABLE[digest(PROMPTS[row // N] + ids[:position])]
    return logits


def test_rollouts_equal_the_engines():
    rollouts = generate(SAMPLER.init(PARAMS), jax.random.key(1), max_kept=None)
    seeds = js.seeds_to_ints(rollouts.seeds)
    params = [
        each.replace(n=N, seed=seeds[N * index], max_tokens=each.max_tokens or MAX_TOKENS, logprobs=0)
        for index, each in enumerate(PARAMS)
    ]
    model = ScriptedModel(
        lambda history: TABLE[digest(history.tolist())], [bytes([65 + i]) for i in range(VOCAB)]
    )
    options = {"penalizers": SAMPLER.penalizers, "truncations": SAMPLER.truncations, "backend": "cpu"}
    with js.Engine(model, max_batch_size=4, batch_buckets=[4], **options) as engine:
        expected = [output for result in engine.generate(PROMPTS, params) for output in result.outputs]
    assert outputs(rollouts) == [list(output.token_ids) for output in expected]
    assert rollouts.stopped.tolist() == [output.finish_reason == "stop" for output in expected]
    assert set(rollouts.stopped.tolist()) == {True, False}
    np.testing.assert_allclose(
        rollouts.logprobs.sum(-1), [each.cumulative_logprob for each in expected], atol=1e-4
    )


def test_keeping_sets_does_not_change_the_tokens(rollouts):
    assert outputs(rollouts) == outputs(generate(SAMPLER.init(PARAMS), jax.random.key(1), max_kept=None))


def test_no_two_rows_share_a_seed(rollouts):
    seeds = js.seeds_to_ints(rollouts.seeds)
    assert seeds == list(range(seeds[0], seeds[0] + len(PROMPTS) * N))
    assert not set(seeds) & set(js.seeds_to_ints(generate(SAMPLER.init(PARAMS), jax.random.key(2)).seeds))


def test_seeds_carry_into_the_high_word():
    from jax_sampling.rl.rollouts import _consecutive

    assert js.seeds_to_ints(_consecutive(jnp.array([2**32 - 1] * 2, jnp.uint32), 3)) == [-1, 0, 1]


def test_importance_ratios_start_at_one(rollouts):
    logprobs = js.rl.kept_logprobs(trainer_logits(rollouts), rollouts.token_ids, rollouts.kept)
    np.testing.assert_allclose(np.exp(logprobs - rollouts.logprobs), 1, atol=1e-5)
    assert (logprobs[~rollouts.mask] == 0).all()


def test_kept_sets_and_logprobs_are_those_of_top_k_and_top_p(rollouts):
    flagged = set()
    for row in range(2 * N):
        params = PARAMS[row // N]
        for position, token_id in enumerate(outputs(rollouts)[row]):
            weights = np.exp(trainer_logits(rollouts)[row, position].astype(np.float64) / params.temperature)
            order = np.argsort(-weights)[: params.top_k or VOCAB]
            kept = order[
                : np.searchsorted(np.cumsum(weights[order]) / weights[order].sum(), params.top_p) + 1
            ]
            overflowed = len(kept) > MAX_KEPT
            flagged.add(overflowed)
            assert rollouts.kept.overflowed[row, position] == overflowed
            assert (
                rollouts.kept.token_ids[row, position].tolist()
                == (kept.tolist() + [-1] * MAX_KEPT)[:MAX_KEPT]
            )
            expected = np.log(weights[token_id] / (weights if overflowed else weights[kept]).sum())
            assert rollouts.logprobs[row, position] == pytest.approx(expected, abs=1e-5)
    assert flagged == {True, False}


def test_the_gradient_is_that_of_a_softmax_over_the_kept_set():
    kept = js.rl.KeptSets(
        token_ids=jnp.array([[0, 1, -1], [0, 1, 2], [-1, -1, -1]]),
        offsets=jnp.zeros((3, 3)),
        overflowed=jnp.array([False, True, False]),
        temperature=jnp.array([1, 0.5, 0]),
        vocab_size=3,
    )
    logits = jnp.log(jnp.array([[0.5, 0.3, 0.2, 9], [0.5, 0.3, 0.2, jnp.nan], [jnp.nan] * 4]))
    logprobs = functools.partial(js.rl.kept_logprobs, token_ids=jnp.array([1, 1, -1]), kept=kept)
    np.testing.assert_allclose(logprobs(logits), np.log([0.375, 9 / 38, 1]), atol=1e-6)
    expected = [[-0.625, 0.625, 0, 0], [-50 / 38, 58 / 38, -8 / 38, 0], [0, 0, 0, 0]]
    np.testing.assert_allclose(jax.grad(lambda logits: logprobs(logits).sum())(logits), expected, atol=1e-5)


def test_a_row_with_nan_ends_alone(rollouts):
    table = TABLE.copy()
    table[digest(PROMPTS[1])] = np.nan
    spoiled = generate(SAMPLER.init(PARAMS[:3], num_rows=4), jax.random.key(1), table)
    assert spoiled.status[N : 2 * N].tolist() == [js.Status.NON_FINITE] * N
    assert spoiled.status[3 * N :].tolist() == [js.Status.EMPTY] * N
    assert spoiled.lengths[N : 2 * N].tolist() == spoiled.lengths[3 * N :].tolist() == [0] * N
    unharmed = np.flatnonzero(spoiled.status == js.Status.OK)
    assert len(unharmed) >= N
    assert [outputs(spoiled)[row] for row in unharmed] == [outputs(rollouts)[row] for row in unharmed]


def test_a_cache_without_rows_is_refused():
    with pytest.raises(ValueError, match=r"4 rows on axis 0, got shape \(2, 4\).*cache_axes"):
        js.rl.rollout(
            SAMPLER,
            SAMPLER.init(PARAMS),
            lambda cache, token_ids: (TABLE[:8], cache),
            key=jax.random.key(0),
            prompt_ids=PADDED,
            logits=TABLE[:4],
            cache=np.zeros((2, 4)),
            max_tokens=2,
            n=2,
        )


def test_a_low_temperature_does_not_magnify_rounding():
    logits = np.array([[30.001, 30.0, 29.99]] * 2, np.float32)
    kept = js.rl.KeptSets(
        token_ids=jnp.array([[0, 1, 2]] * 2),
        offsets=jnp.zeros((2, 3)),
        overflowed=jnp.array([False, True]),
        temperature=jnp.full(2, 0.003),
        vocab_size=3,
    )
    expected = scipy.special.log_softmax(logits[0].astype(np.float64) / 0.003)[1]
    np.testing.assert_allclose(js.rl.kept_logprobs(logits, [1, 1], kept), [expected] * 2, atol=1e-6)


def test_logprobs_without_kept_sets_are_refused():
    with pytest.raises(TypeError, match="rollout gives with max_kept, got NoneType"):
        js.rl.kept_logprobs(TABLE[:1], [0], None)


def trace_with(step_logits, logits=TABLE[:4], max_kept=None):
    def run():
        return js.rl.rollout(
            SAMPLER,
            SAMPLER.init(PARAMS),
            lambda cache, token_ids: (step_logits, cache),
            key=jax.random.key(0),
            prompt_ids=PADDED,
            logits=logits,
            cache=(),
            max_tokens=2,
            max_kept=max_kept,
        )

    return jax.eval_shape(run)


def test_a_step_may_give_another_dtype_than_the_prefill():
    assert trace_with(TABLE[:4].astype(jnp.bfloat16)).logprobs.dtype == jnp.float32


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.bfloat16, jnp.float64])
def test_kept_sets_are_float32_whatever_the_logits_are(dtype):
    logits = TABLE[:4].astype(dtype)
    with jax.enable_x64(dtype == jnp.float64):
        rollouts = trace_with(logits, logits, max_kept=2)
    assert rollouts.logprobs.dtype == rollouts.kept.offsets.dtype == jnp.float32


def test_logits_that_keep_a_sequence_axis_are_refused():
    with pytest.raises(ValueError, match=r"the logits from step must have shape \(4, 12\), got \(4, 1, 12\)"):
        trace_with(TABLE[:4, None])


@pytest.mark.slow
def test_an_explicit_mesh_gives_the_same_rollouts_and_gradients(rollouts):
    split = sharding("ee", P("data", "model"), data=2, model=2)
    sampler = dataclasses.replace(SAMPLER, backend="auto", logits_sharding=split)

    def logits_of(digests):
        return jax.reshard(jnp.asarray(TABLE).at[digests].get(out_sharding=P("data")), split)

    def step(digests, token_ids):
        digests = (digests * 31 + token_ids) % 97
        return logits_of(digests), digests

    @jax.jit
    def run(state, digests):
        return js.rl.rollout(
            sampler,
            state,
            step,
            key=jax.random.key(1),
            prompt_ids=PADDED,
            logits=logits_of(digests),
            cache=digests,
            max_tokens=MAX_TOKENS,
            n=N,
            max_kept=MAX_KEPT,
        )

    @jax.jit
    @jax.value_and_grad
    def total(logits, rollouts):
        return js.rl.kept_logprobs(logits, rollouts.token_ids, rollouts.kept).mean()

    logits = trainer_logits(rollouts)
    expected = rollouts, total(logits, rollouts)
    with jax.set_mesh(split.mesh):
        got = run(sampler.init(PARAMS), put(np.int32([digest(ids) for ids in PROMPTS]), split, "data"))
        assert_same((got, total(put(logits, split, "data", None, "model"), got)), expected)


def short_rollouts(sampler, state, logits):
    options = {"key": jax.random.key(1), "prompt_ids": PADDED[: len(logits)], "cache": (), "max_tokens": 2}
    step_logits = jnp.repeat(logits, N, 0)
    return js.rl.rollout(
        sampler, state, lambda *_: (step_logits, ()), logits=logits, n=N, max_kept=2, **options
    )


@pytest.mark.parametrize("model", [1, 2])
def test_in_a_callers_shard_map_no_two_devices_share_a_seed(rollouts, model):
    split = sharding("aa", P("data", "model"), data=2, model=model)
    sampler = dataclasses.replace(SAMPLER, backend="auto", logits_sharding=split)
    state = sampler.init(PARAMS)
    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, state)

    @jax.jit  # Only the seeds are returned, so the loop is traced but not compiled.
    @jax.shard_map(mesh=split.mesh, in_specs=(specs, split.spec), out_specs=P("data"))
    def seeds(state, logits):
        return short_rollouts(sampler, state, logits).seeds

    np.testing.assert_array_equal(seeds(state, put(TABLE[:4], split, *split.spec)), rollouts.seeds)


def test_in_a_callers_shard_map_all_devices_can_share_one_state():
    mesh = sharding("a", P("data"), data=2).mesh
    inside = jax.shard_map(
        functools.partial(short_rollouts, SAMPLER), mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data")
    )
    assert jax.eval_shape(inside, SAMPLER.init(PARAMS), TABLE[:8]).token_ids.shape == (8 * N, 2)
