"""Worked values at the edges of each built-in penalizer."""

import numpy as np
import pytest

import jax_sampling as js
from jax_sampling import SamplingParams, Status
from tests import oracle
from tests.sampler import setups
from tests.sampler.comparisons import assert_edited
from tests.sampler.setups import BACKENDS, FULL, FULL_ON, MAX_HISTORY, ROWS, WIDTH, column, spread

INF, NAN = np.inf, np.nan
DRY = {"dry_multiplier": 1, "dry_base": 2, "dry_allowed_length": 1}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("fields", "prompt", "output", "logits", "expected"),
    [
        ({"repetition_penalty": 2, "penalize_prompt": False}, [0], [1], [4, 4, 4], [4, 2, 4]),
        ({"frequency_penalty": 1, "presence_penalty": 1}, [0, 0], [1], [0, 0, 0], [0, -2, 0]),
        ({"repetition_penalty": 2, "logit_bias": {0: 3}}, [0], [], [-1, 0, 0], [1, 0, 0]),
        ({"logit_bias": {0: 100, 1: -INF}, "allowed_token_ids": [1, 2]}, [], [], [0, 0, 0], [-INF, -INF, 0]),
        ({"logit_bias": {0: -INF, 1: -INF}}, [], [], [NAN, INF, 0], [-INF, -INF, 0]),
        ({"bad_token_sequences": [[0, 1]]}, [0], [], [0, 0, 0], [0, 0, 0]),
        ({"bad_token_sequences": [[0, 0, 1], [0, 2]]}, [0], [0], [0, 0, 0], [0, 0, -INF]),
        ({"bad_token_sequences": [[0] * 15 + [1]]}, [], [0] * 15, [0, 0, 0], [0, -INF, 0]),
        ({"bad_token_sequences": [[0] * 15 + [1]]}, [], [1] + [0] * 14, [0, 0, 0], [0, 0, 0]),
        ({"no_repeat_ngram_size": 1}, [0], [2], [0, 0, 0], [-INF, 0, -INF]),
        ({"no_repeat_ngram_size": 3}, [0, 0], [0], [0, 0, 0], [-INF, 0, 0]),
        ({"no_repeat_ngram_size": 3}, [0], [0], [0, 0, 0], [0, 0, 0]),
        ({"min_tokens": 2, "stop_token_ids": [0]}, [1] * 5, [1], [0, 0, NAN], [-INF, 0, -INF]),
        ({"min_tokens": 2, "stop_token_ids": [0]}, [], [1, 1], [0, 0, 0], [0, 0, 0]),
        (
            {"min_tokens": 2, "stop_token_ids": [0, 2], "logit_bias": {1: -INF}},
            [],
            [],
            [3, 0, 5],
            [3, -INF, 5],
        ),
        ({"min_tokens": 2, "no_repeat_ngram_size": 1}, [0, 1], [], [0, 0, 5], [-INF, -INF, 5]),
        (DRY, [0, 0], [0, 0], [0, 0, 0], [-4, 0, 0]),
        (DRY, [0, 1, 2, 1, 1, 0], [1], [0, 0, 0], [-1, -1, -2]),
        ({**DRY, "dry_sequence_breaker_ids": [0]}, [1, 0, 1, 2, 1, 0], [1], [0, 0, 0], [0, 0, -1]),
        ({**DRY, "dry_sequence_breaker_ids": [0]}, [1, 0, 2], [1, 0], [0, 0, 0], [0, 0, 0]),
        ({**DRY, "repetition_penalty": 2}, [0], [0], [4, 0, 0], [1, 0, 0]),
    ],
)
def test_worked_values(backend, fields, prompt, output, logits, expected):
    row = setups.row_of(SamplingParams(**fields), prompt, output)
    batch = spread(logits, (ROWS, WIDTH))
    edited = FULL_ON[backend].apply_penalties(setups.state_of([row]), batch, **setups.masks(ROWS))
    np.testing.assert_allclose(edited[0, :3], expected, rtol=1e-6)
    assert oracle.penalize(row, batch[0])[:3].tolist() == expected


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("fields", "logit"),
    [
        ({"repetition_penalty": 2}, np.finfo(np.float32).min),
        ({"repetition_penalty": 1e-38}, 10),
        ({"repetition_penalty": 3e38}, -10),
        ({"logit_bias": {0: 3e38}}, 3e38),
        ({"dry_multiplier": 1, "dry_base": 1e10}, 0),
    ],
)
def test_a_penalty_beyond_float32_neither_bans_a_token_nor_spoils_its_row(backend, fields, logit):
    state = FULL.init([SamplingParams(**fields)], [[0] * 30], num_rows=ROWS)
    out = FULL_ON[backend].sample(state, spread([logit], (ROWS, WIDTH)), **setups.options(ROWS))
    assert (out.token_ids[0], out.status[0], out.logprobs[0]) == (0, Status.OK, 0)


@pytest.mark.parametrize(("words", "bias_width"), [(1, FULL.vocab_size), (20, WIDTH + 50)])
def test_a_bitmask_or_bias_of_another_width(words, bias_width):
    rng, row = np.random.default_rng(0), setups.row_of(SamplingParams())
    sampler = js.Sampler(FULL.vocab_size, logits_width=WIDTH, penalizers=(), backend="cpu")
    logits, bias = rng.normal(size=(2, WIDTH)), rng.normal(size=(2, bias_width))
    bias[:, FULL.vocab_size :] = NAN
    bitmask = rng.integers(-(2**31), 2**31, (2, words), np.int32)
    edited = sampler.apply_penalties(sampler.init([row.params] * 2), logits, bitmask=bitmask, bias=bias)
    assert_edited(edited[1], oracle.penalize(row, logits[1], bitmask[1], bias[1]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_history_that_no_longer_fits_stops_only_the_rows_that_need_it(backend):
    fields = [{"dry_multiplier": 1}, {"no_repeat_ngram_size": 9}, {"bad_token_sequences": [[1, 0]]}, {}]
    state = FULL.init([SamplingParams(**each) for each in fields], [range(MAX_HISTORY)] * 4, num_rows=ROWS)
    logits = np.zeros((ROWS, WIDTH), np.float32)
    for first_two in (Status.OK, Status.OVERFLOW, Status.OVERFLOW):
        out = FULL_ON[backend].sample(state, logits, **setups.options(ROWS))
        assert out.status[:4].tolist() == [first_two, first_two, Status.OK, Status.OK]
        np.testing.assert_array_equal(out.token_ids == -1, out.status != Status.OK)
        state = FULL.update(state, column([1] * 4))


def test_counts_never_wrap():
    sampler = js.Sampler(
        3, penalizers=[js.penalizers.CountPenalties()], truncations=(), backend="accelerator"
    )
    lengths = [256, 32_766, 65_536, 65_536, 65_536]
    fields = [*[{"frequency_penalty": 1}] * 3, {"presence_penalty": 1}, {"repetition_penalty": 2}]
    params = [SamplingParams(temperature=0, **each) for each in fields]
    state = sampler.init(params, [[0]] * 5, output_ids=[[0] * length for length in lengths])
    logits = np.tile(np.float32([4, 3.5, 0]), (5, 1))
    np.testing.assert_array_equal(sampler.apply_penalties(state, logits)[:, 0], [-252, -32_762, NAN, 3, 2])
    assert state.output_lengths.tolist() == lengths
    log_p = sampler.log_distribution(state, logits)
    np.testing.assert_array_equal(np.exp(log_p), [[0, 1, 0]] * 2 + [[0, 0, 0]] + [[0, 1, 0]] * 2)
    out = sampler.sample(state, logits[:4], rows=[2, 1, -1, 3], max_logprobs=0)
    assert out.status.tolist() == [Status.OVERFLOW, Status.OK, Status.EMPTY, Status.OK]
    assert out.token_ids.tolist() == [-1, 1, -1, 1] and out.ranks.tolist() == [0, 2, 0, 2]


def test_long_histories_and_long_runs():
    sampler = js.Sampler(6, penalizers=[js.penalizers.RepeatPenalties()], backend="cpu")
    text = np.random.default_rng(0).integers(5, size=3_000).tolist()
    rows = [
        oracle.Row(SamplingParams(**fields), prompt, output, vocab_size=6)
        for fields, prompt, output in [
            ({"dry_multiplier": 0.8}, text, []),
            ({"dry_multiplier": 0.5, "dry_base": 1 + 2**-9}, text, text[100:1_300]),
            ({"dry_multiplier": 0.8, "dry_allowed_length": 20}, text, text[1_000:1_024]),
            ({"no_repeat_ngram_size": 5}, text[:2_048], text[2_048:]),
            ({"no_repeat_ngram_size": 1_101}, text, text[948:2_048]),
        ]
    ]
    prompts, outputs = [row.prompt for row in rows], [row.output for row in rows]
    state = sampler.init([row.params for row in rows], prompts, output_ids=outputs)
    for row, edited in zip(rows, sampler.apply_penalties(state, np.zeros((5, 6))), strict=True):
        expected = oracle.penalize(row, np.zeros(6))
        assert expected.any()
        np.testing.assert_allclose(edited, expected, rtol=1e-5)
