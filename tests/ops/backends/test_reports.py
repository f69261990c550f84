"""Named logprobs, entropy and kept sets against the oracle, on every back end and a split vocabulary."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from jax_sampling import SamplingParams
from jax_sampling.ops.backends import registry
from tests import oracle
from tests.ops.backends.pallas.setups import runnable
from tests.sampler.comparisons import assert_close, assert_report
from tests.sampler.setups import TOP, on_host
from tests.sampler.sharding.meshes import sharding

pytestmark = pytest.mark.slow

SIZE, WIDTH, MAX_KEPT = 1_201, 1_208, 24
SETTINGS = [
    {"temperature": 0, "repetition_penalty": 3},
    {"temperature": 0.7, "logit_bias": {5: 9, 6: -100}},
    {"min_p": 0.05, "frequency_penalty": 1.5},
    {"top_k": 20, "top_p": 0.913, "temperature": 0.8, "presence_penalty": 1, "logprobs": 1},
    {"top_k": MAX_KEPT, "logit_bias": {7: 8}},
    {"top_k": MAX_KEPT + 1},
    {"top_k": 700, "temperature": 2, "repetition_penalty": 1.3},
    {"top_p": 0.943, "temperature": 1.3},
    {"typical_p": 0.713},
    {"top_k": 20},  # Its logits mask all but three tokens with -1e9.
]
ROWS = len(SETTINGS) + 2
"""The last two allow nothing, and are empty."""

# Each compiles for seconds. The kernels leave "penalized" to the accelerator, and share their other modes.
CASES = [
    *((place, mode) for place in ("cpu", "split") for mode in ("scaled", "penalized", "processed")),
    ("accelerator", "penalized"),
    *(
        pytest.param(name, "processed", marks=getattr(runnable(name), "marks", ()))
        for name in registry.BACKENDS
        if name not in ("cpu", "pallas")
    ),
    ("pallas_tpu", "raw"),
]


def sampler_on(place, mode):
    # A shard of 302 columns starts inside a word of the bitmask, and inside a block.
    split = {"logits_sharding": sharding("aa", P("x", "y"), x=2, y=4)}
    return js.Sampler(
        SIZE,
        logits_width=WIDTH,
        penalizers=[js.penalizers.LogitBias(), js.penalizers.CountPenalties()],
        truncations=["min_p", "top_k", "top_p", "typical_p"],
        logprobs_mode=mode,
        **(split if place == "split" else {"backend": place}),
    )


@functools.cache
def case():
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(0, 2, (ROWS, WIDTH)))
    logits[-3, 3:] = -1e9
    likeliest = np.argsort(-logits[:, :SIZE])[:, :40]
    rows = [
        oracle.Row(SamplingParams(seed=seed, **fields), ids[:3], [ids[1], ids[1], ids[4]], vocab_size=SIZE)
        for seed, (fields, ids) in enumerate(zip([*SETTINGS, {}], likeliest.tolist(), strict=False))
    ]
    allowed = rng.random((ROWS, SIZE)) < 0.8
    allowed[:, :8], allowed[-2] = True, False
    named = np.column_stack([likeliest[:, ::3], np.tile([5, 6, SIZE - 1, -1], (ROWS, 1))])
    return rows, logits, oracle.pack_bitmask(allowed), np.int32(named)


@functools.cache
def sampled(place, mode):
    (rows, logits, bitmask, named), sampler = case(), sampler_on(place, mode)
    prompts, outputs = [row.prompt for row in rows], [row.output for row in rows]
    state = sampler.init([row.params for row in rows], prompts, output_ids=outputs, num_rows=ROWS)
    more = {"logprob_token_ids": named, "entropy": True, "max_kept": MAX_KEPT}
    return on_host(sampler.sample(state, logits, bitmask, max_logprobs=TOP, **more))


def expectations():
    """For each row with a token: its edited logits, and those that truncation leaves."""
    rows, logits, bitmask, _ = case()
    for index, row in enumerate(rows[: len(SETTINGS)]):
        edited = oracle.penalize(row, logits[index], bitmask[index])[:SIZE]
        kept = (oracle.log_distribution(row.params, edited) > -np.inf) | (row.params.temperature == 0)
        yield index, row, edited, np.where(kept, edited, -np.inf)


@pytest.mark.parametrize(("place", "mode"), CASES)
def test_logprobs_and_entropy_follow_the_mode(place, mode):
    (_, logits, _, named), out = case(), sampled(place, mode)
    np.testing.assert_array_equal(out.token_ids, sampled("cpu", "scaled").token_ids)
    for index, row, edited, truncated in expectations():
        own = {"penalized": edited, "processed": truncated}.get(mode, np.float64(logits[index, :SIZE]))
        assert_report(out, index, oracle.report(row, logits[index], own, out.token_ids[index], mode, TOP))
        scaled = own / (1 if mode == "raw" else row.params.temperature or 1)
        assert_close(out.named_logprobs[index], np.append(oracle.log_softmax(scaled), -np.inf)[named[index]])
        assert_close(out.entropy[index], oracle.entropy(scaled))
    assert (out.named_logprobs[-2:] == -np.inf).all() and (out.entropy[-2:] == 0).all()


@pytest.mark.parametrize(("place", "mode"), CASES)
def test_kept_sets_are_what_was_drawn_from_in_any_mode(place, mode):
    logits, kept = case()[1], sampled(place, mode).kept
    assert kept.overflowed[4:6].tolist() == [False, True]
    for index, row, edited, truncated in expectations():
        assert kept.overflowed[index] == ((truncated > -1e8).sum() > MAX_KEPT)
        ids = [each for each in oracle.order(truncated)[:MAX_KEPT] if truncated[each] > -1e8]
        padding = [0] * (MAX_KEPT - len(ids))
        assert kept.token_ids[index].tolist() == ids + [-1] * len(padding)
        assert_close(kept.offsets[index], [*(edited - logits[index, :SIZE])[ids], *padding])
        assert_close(kept.temperature[index], row.params.temperature or 1)
        unbanned = (edited > -80) & kept.overflowed[index]
        np.testing.assert_array_equal(kept.allowed[index], oracle.pack_bitmask(unbanned))
    assert (
        (kept.token_ids[-2:] == -1).all() and not kept.allowed[-2:].any() and not kept.overflowed[-2:].any()
    )


def test_a_call_that_asks_for_nothing_more_reports_nothing_more():
    sampler = js.Sampler(SIZE, penalizers=(), truncations=(), backend="cpu")
    state, logits = sampler.init([SamplingParams()]), np.zeros((1, SIZE), np.float32)

    def fields(**options):
        out = jax.eval_shape(functools.partial(sampler.sample, **options), state, logits)
        return {name for name, values in vars(out).items() if values is not None} - {"token_ids", "status"}

    assert fields() == set()
    assert fields(entropy=True) == {"entropy"}
    assert fields(logprob_token_ids=[[3]]) == {"named_logprobs"}
    assert fields(max_kept=2) == {"kept"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logprob_token_ids": [[SIZE]]}, ValueError, r"logprob_token_ids must be in \[0, 1200\], or -1"),
        ({"logprob_token_ids": [1, 2]}, ValueError, r"logprob_token_ids must have shape \(1, m\)"),
        ({"entropy": "yes"}, TypeError, "entropy, which is static, must be"),
        ({"max_kept": 0}, ValueError, "max_kept, which is static, must be"),
    ],
)
def test_a_bad_request_for_more_is_refused_by_name(options, error, message):
    sampler = js.Sampler(SIZE, penalizers=(), truncations=(), backend="cpu")
    with pytest.raises(error, match=message):
        sampler.sample(sampler.init([SamplingParams()]), np.zeros((1, SIZE), np.float32), **options)
