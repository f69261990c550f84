"""Masks, biases, penalties, statuses and the logprobs of penalized rows, against the oracle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_sampling import Status
from tests import oracle
from tests.sampler import strategies
from tests.sampler.comparisons import assert_edited, assert_no_token, assert_report
from tests.sampler.setups import FULL_ON, ROWS, TOP, WIDTH, on_host, penalize, state_of

BATCHES = st.lists(strategies.rows(), min_size=ROWS - 3, max_size=ROWS)
INPUT_SEEDS = st.integers(0, 2**16)
OVERRIDES = st.lists(st.sampled_from([np.nan, np.nan, 0.0, 0.5]), min_size=ROWS, max_size=ROWS)


@settings(max_examples=40)
@given(BATCHES, INPUT_SEEDS, OVERRIDES)
def test_a_whole_step(rows, seed, temperatures):
    state, (logits, bitmask, bias) = state_of(rows), strategies.random_inputs(seed, ROWS)
    assert state.finished.tolist() == [row.finished for row in rows] + [False] * (ROWS - len(rows))
    drawn = []
    for sampler in FULL_ON.values():
        edited = np.asarray(sampler.apply_penalties(state, logits, bitmask=bitmask, bias=bias))
        overrides = {"bias": bias, "temperature": np.float32(temperatures), "max_logprobs": TOP}
        out = on_host(sampler.sample(state, logits, bitmask, **overrides))
        drawn.append(out.token_ids)
        for index, row in enumerate(rows):
            expected = penalize(row, logits[index], bitmask[index], bias[index])
            assert_edited(edited[index], expected)
            assert Status(out.status[index]).name == oracle.status(row, expected)
            if out.status[index] != Status.OK:
                assert_no_token(out, index)
                continue
            params = row.params
            if not np.isnan(temperatures[index]):
                params = params.replace(temperature=temperatures[index])
            # Truncation sees the float32 values, whose ties may not be those of the float64 ones.
            _, possibly = oracle.kept_bounds(params, edited[index], params.xtc_probability == 1)
            assert possibly[out.token_ids[index]]
            row = oracle.Row(params, vocab_size=row.vocab_size)
            report = oracle.report(row, logits[index], None, out.token_ids[index], sampler.logprobs_mode, TOP)
            assert_report(out, index, report)
        for index in range(len(rows), ROWS):
            assert out.status[index] == Status.EMPTY
            assert_no_token(out, index)
    np.testing.assert_array_equal(*drawn)


@pytest.mark.parametrize(("backend", "positions"), [("cpu", 4), ("accelerator", 3)])
@settings(max_examples=10)
@given(BATCHES, INPUT_SEEDS, st.lists(st.lists(strategies.TOKENS, max_size=3), min_size=ROWS, max_size=ROWS))
def test_each_position_of_the_flat_draft_layout_sees_the_drafts_before_it(
    backend, positions, rows, seed, drafts
):
    logits, bitmask, bias = strategies.random_inputs(seed, ROWS * positions)
    draft_ids = np.array([ids + [-1] * (3 - len(ids)) for ids in drafts], np.int32)
    edited = FULL_ON[backend].apply_penalties(state_of(rows), logits, draft_ids, bitmask, bias=bias)
    assert edited.shape == (ROWS * positions, WIDTH)
    for index, row in enumerate(rows):
        for position in range(min(len(drafts[index]) + 1, positions)):
            flat = index * positions + position
            expected = penalize(row.after(*drafts[index][:position]), logits[flat], bitmask[flat], bias[flat])
            assert_edited(np.asarray(edited)[flat], expected)
