"""Block verification keeps the distribution, and accepts more than judging each token."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from jax_sampling import SamplingParams, Status
from tests import oracle
from tests.sampler.comparisons import assert_close
from tests.sampler.setups import TINY, TINY_ON, TRIALS, on_host, trials
from tests.sampler.sharding.meshes import sharding
from tests.sampler.statistics import assert_drawn_from
from tests.sampler.test_verify import PROPOSAL, TARGET

K = 3
with np.errstate(divide="ignore"):
    DRAFTER = np.float32(np.log(PROPOSAL))


def speculate(sampler, state, last, lengths=K, rejection="block"):
    """One step, with drafts that the sampler itself draws from `DRAFTER`."""
    drafting, chain, logprobs = sampler.for_drafting(state), [last], []
    for _ in range(K):
        logprobs.append(sampler.log_distribution(drafting, DRAFTER[chain[-1]]))
        chain.append(np.asarray(sampler.sample(drafting, DRAFTER[chain[-1]]).token_ids))
        drafting = TINY.update(drafting, chain[-1])
    chain = np.stack(chain, -1)
    draft_ids = np.where(np.arange(K) < lengths, chain[:, 1:], -1)
    out = sampler.verify(state, TARGET[chain], draft_ids, np.stack(logprobs, 1), rejection=rejection)
    return np.asarray(out.token_ids)


def first_three(sampler, params, key):
    """They come from one step, two or three, so that noise that two steps share would show."""
    rng, state, last = np.random.default_rng(key), trials(params, key, prompt=[0]), np.full(TRIALS, -1)
    steps = []
    for _ in range(3):
        steps.append(speculate(sampler, state, last, rng.choice([0, 1, 2, K, K, K, K], (TRIALS, 1))))
        state, last = TINY.update(state, steps[-1]), steps[-1][np.arange(TRIALS), (steps[-1] >= 0).sum(1) - 1]
    return [row[row >= 0][:3] for row in np.hstack(steps)]


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("backend", "fields"),
    [
        ("cpu", {}),
        ("cpu", {"top_k": 3, "top_p": 0.75, "presence_penalty": 0.6}),
        ("cpu", {"temperature": 0, "frequency_penalty": 1.5}),
        ("accelerator", {"temperature": 0.7, "frequency_penalty": 1.0, "repetition_penalty": 1.5}),
        ("accelerator", {"xtc_probability": 0.5, "xtc_threshold": 0.25}),
    ],
    ids=str,
)
def test_pairs_and_triples_follow_the_target(backend, fields):
    params = SamplingParams(**fields)
    drawn = np.concatenate([first_three(TINY_ON[backend], params, key) for key in range(3)])

    def after(*output):
        row = oracle.Row(params, [0], output, vocab_size=4)
        return oracle.distribution(params, oracle.penalize(row, TARGET[output[-1] if output else -1]))

    triples = np.array([after()[a] * after(a)[b] * after(a, b) for a, b in np.ndindex(4, 4)]).reshape(4, 4, 4)
    assert_drawn_from(drawn @ [4, 1, 0], triples.sum(2))
    assert_drawn_from(drawn @ [0, 4, 1], triples.sum(0))
    assert_drawn_from(drawn @ [16, 4, 1], triples)


def expected_accepted(rejection):
    """The sum, over every start of a draft, of the probability that it is drafted and accepted."""
    target, total = np.exp([oracle.log_softmax(row) for row in np.float64(TARGET)]), 0.0
    for length in range(1, K + 1):
        for draft in itertools.product(range(4), repeat=length):
            drafted = reach = 1.0
            for last, token in itertools.pairwise((-1, *draft)):
                drafted *= (q := PROPOSAL[last, token])
                odds = target[last, token] / q if q else 0
                reach = min(reach * odds, 1) if rejection == "block" else reach * min(odds, 1)
            total += drafted * reach
    return total


@pytest.mark.slow
@pytest.mark.optimized
def test_it_accepts_as_many_as_the_paper_says_which_is_more():
    assert expected_accepted("block") > expected_accepted("token") + 0.1
    for rejection in ("token", "block"):
        states = (trials(SamplingParams(), key) for key in range(3))
        steps = [speculate(TINY_ON["cpu"], state, np.full(TRIALS, -1), K, rejection) for state in states]
        accepted = (np.concatenate(steps) >= 0).sum(1) - 1
        assert abs(accepted.mean() - expected_accepted(rejection)) < 4 * accepted.std() / len(accepted) ** 0.5


ROWS = 64
SMALL = js.Sampler(8, penalizers=[js.penalizers.CountPenalties()], truncations=(), logprobs_mode="processed")


def small_case(sampler, **fields):
    rng = np.random.default_rng(0)
    state = sampler.init([SamplingParams(seed=seed, frequency_penalty=0.5, **fields) for seed in range(ROWS)])
    draft_ids = np.where(np.arange(K) < np.arange(ROWS)[:, None] % 4, rng.integers(0, 8, (ROWS, K)), -1)
    logprobs = np.full((ROWS, K, 8), -np.log(8), np.float32)
    return state, np.float32(rng.normal(size=(ROWS, K + 1, 8))), draft_ids, logprobs


@pytest.mark.parametrize("mode", ["processed", "penalized"])
def test_logprobs_are_the_targets_and_a_row_with_no_draft_is_plain(mode):
    sampler = dataclasses.replace(SMALL, logprobs_mode=mode)
    state, logits, *drafts = small_case(sampler)
    out = on_host(sampler.verify(state, logits, *drafts, rejection="block", max_logprobs=0))
    assert out.token_ids[::4, 0].tolist() == SMALL.sample(state, logits[:, 0]).token_ids[::4].tolist()
    for position, token_ids in enumerate(out.token_ids.T):
        logprobs = np.asarray(SMALL.log_distribution(state, logits[:, position]))[np.arange(ROWS), token_ids]
        assert_close(out.logprobs[:, position], np.where(token_ids >= 0, logprobs, -np.inf))
        state = SMALL.update(state, token_ids)


@pytest.mark.parametrize("axes", ["aa", "ee"])
def test_a_mesh_gives_the_same_tokens(axes):
    split = dataclasses.replace(SMALL, logits_sharding=sharding(axes, P("x", "y"), x=2, y=4))
    whole, apart = (each.verify(*small_case(each), rejection="block").token_ids for each in (SMALL, split))
    assert apart.tolist() == whole.tolist()
    seeds = (jax.device_get(each.for_drafting(small_case(each)[0]).seeds) for each in (SMALL, split))
    np.testing.assert_array_equal(*seeds)


def test_nothing_follows_a_stop_or_logits_that_are_spoiled():
    state, logits, _, logprobs = small_case(SMALL, stop_token_ids=[3])
    logits[:], logits[1, 1] = 0, np.nan
    draft_ids = np.tile([1, 3, 2], (ROWS, 1))
    logits[np.arange(ROWS)[:, None], np.arange(K), draft_ids] = 20
    out = on_host(SMALL.verify(state, logits, draft_ids, logprobs, rejection="block"))
    assert out.token_ids[:2].tolist() == [[1, 3, -1, -1], [1, -1, -1, -1]]
    assert out.status[1].tolist() == [Status.OK, Status.NON_FINITE, Status.EMPTY, Status.EMPTY]
