import numpy as np
import pytest
from scipy.special import log_softmax

from jax_sampling.controllers import Choice
from tests.engine.helpers import (
    VOCAB,
    StrictModel,
    drain,
    endless,
    engine_for,
    make_engine,
    only,
    params,
    steps,
)

SCRIPT = endless(range(90, 110))
PROMPT = [90 + index * 7 % 20 for index in range(30)]


def assert_entries(entries, token_ids, start, num_top):
    assert len(entries) == len(token_ids) - start
    for position, entry in enumerate(entries, start):
        expected = log_softmax(SCRIPT(np.array(token_ids[:position], np.int32)))
        order = np.argsort(-expected, kind="stable").tolist()
        assert (entry.token_id, entry.rank) == (token_ids[position], order.index(token_ids[position]) + 1)
        assert entry.logprob == pytest.approx(expected[entry.token_id], abs=1e-5)
        assert list(entry.top) == order[:num_top]
        assert list(entry.top.values()) == pytest.approx(expected[order[:num_top]], abs=1e-5)


def test_each_request_gets_as_many_logprobs_as_it_asks_for():
    *asked, unasked = make_engine(SCRIPT).generate(
        [PROMPT] * 3, [params(logprobs=0), params(logprobs=3), params()]
    )
    for result, num_top in zip(asked, [0, 3], strict=True):
        output = only([result])
        assert_entries(output.logprobs, PROMPT + output.token_ids, len(PROMPT), num_top)
        assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in output.logprobs))
    assert (only([unasked]).logprobs, only([unasked]).cumulative_logprob, unasked.prompt_logprobs) == (
        None,
    ) * 3


def test_tokens_with_no_mass_are_not_listed():
    output = only(make_engine(endless([5, 6])).generate("a", params(logprobs=20, max_tokens=1)))
    assert set(output.logprobs[0].top) == {5, 6}


def test_the_logprobs_mode_reaches_the_sampler():
    engine = make_engine(
        lambda _: np.r_[2.0, 0.0, [-np.inf] * (VOCAB - 2)], 1, logprobs_mode="scaled", penalizers=()
    )
    output = only(engine.generate("a", params(temperature=0.5, top_k=1, logprobs=0, max_tokens=1)))
    assert output.cumulative_logprob == pytest.approx(-0.018, abs=1e-3)


def test_prompt_logprobs_across_chunks_and_a_preemption():
    engine = make_engine(SCRIPT, max_prefill_tokens=8)
    engine.add_request("scored", PROMPT, params(prompt_logprobs=2, n=2, output_kind="delta"))
    engine.add_request("alone", PROMPT[:5], params(prompt_logprobs=0, max_tokens=0))
    outputs = steps(engine, 2)
    engine.preempt("scored")
    outputs += drain(engine)

    first, *later = [output for output in outputs if output.request_id == "scored"]
    assert first.prompt_logprobs[0] is None
    assert_entries(first.prompt_logprobs[1:], PROMPT, 1, 2)
    assert later and all(output.prompt_logprobs is None for output in later)
    (alone,) = [output for output in outputs if output.request_id == "alone"]
    assert_entries(alone.prompt_logprobs[1:], PROMPT[:5], 1, 0)
    assert (only([alone]).token_ids, only([alone]).finish_reason, alone.finished) == ([], "length", True)


def test_a_prompt_of_one_token_or_of_the_whole_cache_can_be_scored():
    engine = engine_for(StrictModel(SCRIPT, max_length=30), 4, max_prefill_tokens=8)
    short, full = engine.generate([PROMPT[:1], PROMPT], params(prompt_logprobs=1, max_tokens=0))
    assert short.prompt_logprobs == [None]
    assert_entries(full.prompt_logprobs[1:], PROMPT, 1, 1)


def test_nan_in_a_scored_prompt_ends_that_request_alone():
    engine = make_engine(
        lambda history: SCRIPT(history) * (np.nan if history[-1] == 0 else 1), max_prefill_tokens=8
    )
    bad, good = engine.generate([[91, 0, 92], [91, 92]], params(prompt_logprobs=0))
    assert (only([bad]).finish_reason, only([good]).finish_reason) == ("error", "length")
    assert "NaN" in only([bad]).error


def test_the_tokens_that_a_grammar_leaves_no_choice_about_have_their_logprobs():
    script, choice = endless(), Choice(["carbonpancakes"])
    output = only(make_engine(script).generate("x", params(logprobs=0, max_tokens=20), controller=choice))
    history = np.array([ord("x"), *b"carbonpancakes"], np.int32)
    expected = [log_softmax(script(history[:at]))[history[at]] for at in range(1, len(history))]
    np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected, rtol=1e-5)
    assert output.cumulative_logprob == pytest.approx(sum(expected))
