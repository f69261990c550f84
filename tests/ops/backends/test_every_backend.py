"""What every back end must do. A new one is tested here as soon as it is in the registry."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sampling as js
from jax_sampling import SamplingParams, Status
from jax_sampling.ops.backends import registry
from jax_sampling.ops.backends.interface import Backend
from tests import oracle
from tests.ops.backends.pallas.setups import runnable
from tests.sampler import strategies
from tests.sampler.comparisons import assert_close, assert_no_token, assert_report
from tests.sampler.setups import TOP, on_host

pytestmark = pytest.mark.optimized

SIZE, WIDTH, DRAFTS = 9_001, 9_011, 2
# No running total comes within 2e-6 of a top_p here, since back ends may round one that does either way.
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 3, "logit_bias": {5: 2}},
    {"temperature": 0.7},
    {"min_p": 0.05, "frequency_penalty": 1.5},
    {"top_k": 1},
    {"top_k": 40, "top_p": 0.913, "temperature": 0.8, "presence_penalty": 1},
    {"top_k": 100, "top_p": 0.953, "min_p": 0.001},
    {"top_k": 3_000, "temperature": 2},
    {"top_k": 3_000, "top_p": 0.613, "repetition_penalty": 1.2},
    {"top_p": 0.313},
    {"top_p": 0.943, "temperature": 1.3, "frequency_penalty": -0.5},
    {"top_p": 0.713, "logit_bias": {7: 3, 8: -np.inf}, "repetition_penalty": 2},
    {"top_n_sigma": 1.5, "top_k": 20},
    {"typical_p": 0.713},
    {"epsilon_cutoff": 0.003, "top_k": 50},
    {"eta_cutoff": 0.002},
    {"xtc_probability": 1, "xtc_threshold": 0.021, "top_p": 0.988},
]
ROWS = len(SETTINGS) + 3
"""The last three allow nothing, allow a NaN, and have no slot."""

NAMES = [*(runnable(name) for name in registry.BACKENDS if name != "pallas"), "general"]
"""On a CPU, "pallas" is "pallas_tpu"."""

SHAPES = ["peaked", "flat", "few values", "all equal", "signed zeros", "rising", "one block ahead"]


@pytest.fixture(scope="module", autouse=True)
def general_route():
    """The interface as it stands is a back end too, and the one that the others are held to."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.BACKENDS, "general", Backend)
        yield


def sampler_on(backend, logprobs_mode="scaled"):
    penalizers = [js.penalizers.LogitBias(), js.penalizers.CountPenalties()]
    return js.Sampler(
        SIZE, logits_width=WIDTH, penalizers=penalizers, logprobs_mode=logprobs_mode, backend=backend
    )


@functools.cache
def case(shape):
    """The oracle's rows, their state in reverse order, and a step's arguments."""
    rng = np.random.default_rng(SHAPES.index(shape))
    logits = np.stack(
        [strategies.make_logits(shape, seed, -np.inf, 0.1, SIZE, WIDTH, jnp.bfloat16) for seed in range(ROWS)]
    )
    likeliest = np.argsort(-np.float32(logits[:, :SIZE]))[:, :9].tolist()
    rows = [
        oracle.Row(SamplingParams(seed=seed, **fields), ids[:3], [ids[1], *ids[1:9:3]], vocab_size=SIZE)
        for seed, (fields, ids) in enumerate(zip([*SETTINGS, {}, {}, {}], likeliest, strict=True))
    ]
    allowed = rng.random((ROWS, SIZE)) < rng.choice([1, 0.7], (ROWS, 1))
    bias = np.float32(rng.choice([0, 0, 0, 1, -np.inf], (ROWS, WIDTH)))
    allowed[-3], allowed[-2, 300], logits[-2, 300], bias[-2, 300] = False, True, np.nan, 0
    stored = rows[::-1]
    state = sampler_on("cpu").init(
        [row.params for row in stored],
        [row.prompt for row in stored],
        output_ids=[row.output for row in stored],
    )
    slots = np.int32([*range(ROWS - 1, 0, -1), -1])
    return (
        rows,
        state,
        {"logits": logits, "bitmask": oracle.pack_bitmask(allowed), "bias": bias, "rows": slots},
    )


def edited(row, arguments, index):
    """Rounded as on a device, since that decides which tokens tie."""
    own = (arguments[name][index] for name in ("logits", "bitmask", "bias"))
    return np.float64(np.float32(oracle.penalize(row, *own)))


@functools.cache
def sampled(backend, shape):
    _, state, arguments = case(shape)
    return on_host(sampler_on(backend).sample(state, **arguments, max_logprobs=TOP))


@functools.cache
def verified(backend, shape):
    """The drafts were drawn evenly. The first is the plain draw, so that it is accepted in most rows."""
    rows, state, arguments = case(shape)
    wide = {
        name: np.repeat(arguments[name][:, None], DRAFTS + 1, 1) for name in ("logits", "bitmask", "bias")
    }
    drafts = np.int32([sampled("general", shape).token_ids, [row.prompt[0] for row in rows]]).T
    even = np.full((ROWS, DRAFTS, WIDTH), -np.log(SIZE), np.float32)
    options = {"draft_ids": drafts, "draft_logprobs": even, "rows": arguments["rows"], "max_logprobs": TOP}
    return on_host(sampler_on(backend, "processed").verify(state, **wide, **options))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("backend", NAMES)
def test_tokens_are_kept_ones_and_those_of_the_general_route(backend, shape):
    (rows, _, arguments), out = case(shape), sampled(backend, shape)
    for index, row in enumerate(rows[:-3]):
        _, possibly = oracle.kept_bounds(
            row.params, edited(row, arguments, index), row.params.xtc_probability
        )
        assert out.status[index] == Status.OK and possibly[out.token_ids[index]], row.params
    np.testing.assert_array_equal(out.token_ids, sampled("general", shape).token_ids)


@pytest.mark.slow
@pytest.mark.parametrize("backend", NAMES)
def test_a_row_without_a_token_says_why(backend):
    for out, position in (sampled(backend, "peaked"), ()), (verified(backend, "peaked"), (0,)):
        assert out.status[-3:, *position].tolist() == [Status.NO_TOKEN, Status.NON_FINITE, Status.EMPTY]
        for index in range(-3, 0):
            assert_no_token(out, (index, *position))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("backend", NAMES)
def test_the_models_logprobs_are_the_oracles(backend, shape):
    (rows, _, arguments), out = case(shape), sampled(backend, shape)
    for index, row in enumerate(rows[:-3]):
        expected = oracle.report(row, arguments["logits"][index], None, out.token_ids[index], "scaled", TOP)
        assert_report(out, index, expected)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("backend", NAMES)
def test_verified_drafts_report_on_the_kept_set_and_equal_the_general_routes(backend, shape):
    (rows, _, arguments), out = case(shape), verified(backend, shape)
    for index, row in enumerate(rows[:-3]):
        logits, params = edited(row, arguments, index), row.params
        bounds = oracle.kept_bounds(params, logits, params.xtc_probability)
        bounds = [logits > -np.inf] * 2 if params.temperature == 0 else bounds
        high, low = (oracle.renormalised(params, logits, kept)[out.token_ids[index, 0]] for kept in bounds)
        assert low - 1e-5 <= out.logprobs[index, 0] <= high + 1e-5, params
    assert (out.token_ids[:, 1] >= 0).sum() > ROWS / 2
    jax.tree.map(assert_close, out, verified("general", shape))
