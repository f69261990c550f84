"""Verification is plain decoding: token for token or, with draft probabilities, in distribution."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_sampling import SamplingParams, Status
from tests import oracle
from tests.sampler import setups, strategies
from tests.sampler.comparisons import assert_close, assert_no_token
from tests.sampler.setups import (
    BACKENDS,
    EOS,
    FULL,
    FULL_ON,
    ROWS,
    TINY,
    TINY_ON,
    TRIALS,
    WIDTH,
    on_host,
    trials,
)
from tests.sampler.statistics import assert_drawn_from, assert_independent_and_uniform

K = 3
IN_ORDER = np.arange(ROWS, dtype=np.int32)


def verify(backend, state, logits, drafts, rows=IN_ORDER, **arguments):
    arguments = {**setups.options(ROWS, K + 1), **arguments}
    return on_host(FULL_ON[backend].verify(state, logits, np.int32(drafts), rows=rows, **arguments))


def decode_plainly(backend, state, logits, bitmask, bias, temperature):
    """The outputs of K + 1 steps, `[rows, positions, ...]`, and whether each row had finished after each."""
    outputs, finished = [], []
    for position in range(K + 1):
        arguments = {"bias": bias[:, position], "temperature": temperature, "max_logprobs": setups.TOP}
        outputs.append(FULL_ON[backend].sample(state, logits[:, position], bitmask[:, position], **arguments))
        state = FULL.update(state, outputs[-1].token_ids)
        finished.append(state.finished)
    return jax.tree.map(lambda *steps: np.stack(steps, 1), *outputs), np.stack(finished, 1)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=15)
@given(st.lists(strategies.rows(), min_size=ROWS - 1, max_size=ROWS), st.integers(0, 2**16))
def test_drafts_without_probabilities_give_the_output_of_plain_decoding(backend, rows, seed):
    rng = np.random.default_rng(seed)
    state = setups.state_of([row for row in rows if not row.finished])
    slots = np.int32(np.where(rng.random(ROWS) < 0.1, -1, rng.permutation(ROWS)))
    logits, bitmask, bias = strategies.random_inputs(seed, ROWS, K + 1)
    temperature = np.float32(rng.choice([np.nan, np.nan, 0, 1.5], ROWS))
    plain, finished = decode_plainly(backend, FULL.filter(state, slots), logits, bitmask, bias, temperature)

    drafts = np.where(rng.random((ROWS, K)) < 0.15, rng.choice(strategies.COMMON_IDS), plain.token_ids[:, :K])
    drafts[np.arange(K) >= rng.choice([0, 1, 2, K, K, K], (ROWS, 1))] = -1
    out = verify(backend, state, logits, drafts, slots, bitmask=bitmask, bias=bias, temperature=temperature)

    for row in range(ROWS):
        reached = True
        for position in range(K + 1):
            index = (row, position)
            if not reached:
                assert out.status[index] == Status.EMPTY
                assert_no_token(out, index)
                continue
            for name in ("token_ids", "status", "ranks", "top_token_ids"):
                np.testing.assert_array_equal(getattr(out, name)[index], getattr(plain, name)[index], name)
            assert_close(out.logprobs[index], plain.logprobs[index])
            assert_close(out.top_logprobs[index], plain.top_logprobs[index])
            reached = position < K and 0 <= drafts[index] == plain.token_ids[index] and not finished[index]


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_rule_sees_the_drafts_before_it(backend):
    """Id 5 is the favourite, then EOS, then 6, and every draft is a 5."""
    wanted = [
        ({}, [5, 5, 5, 5]),
        ({"max_tokens": 2}, [5, 5, -1, -1]),
        ({"stop_token_ids": [5], "min_tokens": 0}, [5, -1, -1, -1]),
        ({"frequency_penalty": 0.4, "min_tokens": 3}, [5, 5, 5, EOS]),
        ({"bad_token_sequences": [[5, 5, 5]], "min_tokens": 3}, [5, 5, 6, -1]),
        ({"no_repeat_ngram_size": 2}, [5, 5, EOS, -1]),
        ({"dry_multiplier": 1.5}, [5, 5, 5, EOS]),
        ({"extra_args": {"recency": 0.6}}, [5, 5, EOS, -1]),
    ]
    state = FULL.init([SamplingParams(temperature=0, **fields) for fields, _ in wanted])
    logits = setups.spread([0, 0, 2, 0, 0, 3, 1], (ROWS, K + 1, WIDTH))
    out = verify(backend, state, logits, np.full((ROWS, K), 5))
    assert out.token_ids.tolist() == [token_ids for _, token_ids in wanted]
    updated = FULL.update(state, out.token_ids)
    assert updated.output_lengths.tolist() == [4, 2, 1, 4, 3, 3, 4, 3]
    assert updated.finished.tolist() == [False, True, True, True, False, True, True, True]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_history_overflows_at_the_position_where_it_would_without_drafts(backend):
    params = SamplingParams(temperature=0, dry_multiplier=1e-3, dry_base=1)
    state = FULL.init([params], [[1] * (setups.MAX_HISTORY - 1)], num_rows=ROWS)
    out = verify(backend, state, setups.spread([1, 0], (ROWS, K + 1, WIDTH)), np.zeros((ROWS, K)))
    assert out.token_ids[0].tolist() == [0, 0, -1, -1]
    assert out.status[0].tolist() == [Status.OK, Status.OK, Status.OVERFLOW, Status.EMPTY]


# A model and a drafter whose next token depends on the last one. The last row is for the first token.
TARGET = np.float32([[1, 0, 0.5, -1], [0, 0, 1, 1], [2, 1, 0, -np.inf], [-1, 0, 1, 0.25], [0.5, 1, 0, -0.5]])
PROPOSAL = np.array([[1, 1, 1, 1], [6, 1, 1, 0], [0, 1, 1, 6], [2, 2, 3, 1], [4, 1, 2, 1]])
PROPOSAL = PROPOSAL / PROPOSAL.sum(-1, keepdims=True)


def speculate(sampler, state, last, rng):
    """One step with up to two drafts from `PROPOSAL`."""
    chain = [last]
    for _ in range(2):
        chain.append((rng.random((TRIALS, 1)) > PROPOSAL[chain[-1]].cumsum(-1)[:, :-1]).sum(-1))
    chain = np.stack(chain, -1)
    drafts = np.int32(np.where(np.arange(2) < rng.choice([0, 1, 2, 2, 2], (TRIALS, 1)), chain[:, 1:], -1))
    with np.errstate(divide="ignore"):
        return sampler.verify(state, TARGET[chain], drafts, np.float32(np.log(PROPOSAL[chain[:, :2]])))


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.7, "frequency_penalty": 1.0, "repetition_penalty": 1.5},
        {"top_k": 3, "top_p": 0.75, "presence_penalty": 0.6},
        {"xtc_probability": 0.5, "xtc_threshold": 0.25},
        {"temperature": 0, "frequency_penalty": 1.5},
    ],
    ids=str,
)
def test_pairs_of_tokens_from_drafts_with_probabilities_follow_the_target(backend, fields):
    params, rng, pairs = SamplingParams(**fields), np.random.default_rng(0), []
    for key in range(2):
        state = trials(params, key, prompt=[0])
        first = np.asarray(speculate(TINY_ON[backend], state, np.full(TRIALS, -1), rng).token_ids)
        # A row that got one token gets its second from the next step.
        second = speculate(TINY_ON[backend], TINY.update(state, first), first[:, 0], rng).token_ids
        pairs.append(first[:, 0] * 4 + np.where(first[:, 1] >= 0, first[:, 1], second[:, 0]))

    def after(*output):
        row = oracle.Row(params, [0], output, vocab_size=4)
        return oracle.distribution(params, oracle.penalize(row, TARGET[output[-1] if output else -1]))

    assert_drawn_from(np.array(pairs), after()[:, None] * [after(token) for token in range(4)])


def first_tokens(backend, state, target, draft_ids, proposal):
    logits, proposal = setups.spread(target, (TRIALS, 3, 4)), setups.spread(proposal, (TRIALS, 2, 4))
    return on_host(
        TINY_ON[backend].verify(state, logits, np.tile(np.int32(draft_ids), (TRIALS, 1)), proposal)
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_drafter_that_is_the_target_is_never_rejected(backend):
    log_p = np.log([0.5, 0.25, 0.125, 0.125])
    out = first_tokens(backend, trials(SamplingParams()), log_p + 3, [3, 0], log_p)
    assert (out.token_ids[:, :2] == [3, 0]).all()
    assert_drawn_from(out.token_ids[:, 2], np.exp(log_p))


@pytest.mark.parametrize("backend", BACKENDS)
def test_acceptance_redraw_and_draw_have_noise_of_their_own(backend):
    state = trials(SamplingParams())
    drawn = first_tokens(backend, state, [0, 0], [-1, -1], [0]).token_ids[:, 0]
    rejected = first_tokens(backend, state, [0, 0], [0, -1], [0]).token_ids[:, 0]
    redrawn = first_tokens(backend, state, [0, 0], [2, -1], [-np.inf, -np.inf, 0]).token_ids[:, 0]
    for first, second in ((drawn, rejected), (drawn, redrawn), (rejected, redrawn)):
        assert_independent_and_uniform(first, second, 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_drafter_that_shares_the_rows_seed_does_not_bias_the_result(backend):
    state, proposal, target = trials(SamplingParams()), np.log([0.6, 0.35, 0.05]), np.array([0.1, 0.45, 0.45])
    drafts = first_tokens(backend, state, proposal, [-1, -1], [0]).token_ids[:, :2]
    logits, proposal = setups.spread(np.log(target), (TRIALS, 3, 4)), setups.spread(proposal, (TRIALS, 2, 4))
    assert_drawn_from(
        np.asarray(TINY_ON[backend].verify(state, logits, drafts, proposal).token_ids[:, 0]), target
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_in_draft_probabilities_counts_only_where_there_is_a_draft(backend):
    state = trials(SamplingParams(temperature=0))
    spoiled = first_tokens(backend, state, [0, 1], [1, -1], [0, np.nan])
    assert (spoiled.token_ids == -1).all() and (spoiled.status[:, 0] == Status.NON_FINITE).all()
    assert (first_tokens(backend, state, [0, 1], [-1, -1], [0, np.nan]).token_ids == [1, -1, -1]).all()
