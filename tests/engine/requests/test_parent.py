import threading

import numpy as np
import pytest

from jax_sampling.engine import CompletionOutput, ParentRequest
from tests.engine.helpers import (
    EOS,
    VOCAB,
    StrictModel,
    added_up,
    assert_nothing_left,
    completions,
    drain,
    endless,
    engine_for,
    make_engine,
    only,
    params,
    steps,
)

PROMPT = list(range(10, 50))


def piece(index, length, reason=None):
    return CompletionOutput(index=index, text="x" * length, token_ids=[1] * length, finish_reason=reason)


def test_children_have_their_own_ids_seeds_and_payloads():
    payload = {"seen": []}
    parent = ParentRequest("a", params(n=3, seed=2**63 - 2, extra_args={"mine": [1]}), payload)
    assert [child.request_id for child in parent.children] == ["0_a", "1_a", "2_a"]
    assert [child.params.seed for child in parent.children] == [2**63 - 2, 2**63 - 1, -(2**63)]
    assert {child.params.n for child in parent.children} == {1}
    assert parent.warm_up.request_id not in {"a", "0_a", "1_a", "2_a"}
    assert parent.warm_up.params.max_tokens == 0

    parent.warm_up.payload["seen"].append("warm-up")
    parent.children[0].payload.pop("seen")
    parent.children[0].params.extra_args["mine"].clear()
    assert parent.children[1].payload == payload == {"seen": []}
    assert parent.children[1].params.extra_args == {"mine": [1]}


def test_a_payload_that_cannot_be_copied_is_refused():
    with pytest.raises(TypeError, match="payload must work with copy"):
        ParentRequest("a", params(), threading.Lock())


def test_a_parent_passes_each_finish_on_once():
    parent = ParentRequest("a", params(n=2, output_kind="delta"))
    for output in (piece(0, 2), piece(1, 1, "stop"), piece(0, 3)):
        assert parent.record(output) == [output]
    assert parent.record(piece(1, 0, "abort")) == []
    assert (parent.unfinished, parent.finished) == ([(0, ())], False)
    parent.record(piece(0, 1, "length"))
    assert (parent.finished, parent.longest_output) == (True, 6)


def test_children_differ_and_each_can_be_repeated_alone():
    engine = make_engine(lambda _: np.where(np.arange(VOCAB) < 100, 0, -np.inf))
    first, second = (engine.generate([[1]], params(seed=5, n=4, max_tokens=16))[0].outputs for _ in range(2))
    assert first == second
    assert len({tuple(output.token_ids) for output in first}) == 4
    assert [(output.index, output.seed) for output in first] == [(0, 5), (1, 6), (2, 7), (3, 8)]
    assert only(engine.generate([[1]], params(seed=7, max_tokens=16))).token_ids == first[2].token_ids


def test_unseeded_children_differ_and_report_seeds_that_repeat_them():
    engine = make_engine()
    first, second = engine.generate(["a", "a"], params(seed=None, n=2, max_tokens=24))
    outputs = first.outputs + second.outputs
    assert len({output.text for output in outputs}) == 4
    assert only(engine.generate("a", params(seed=outputs[1].seed, max_tokens=24))).text == outputs[1].text


@pytest.mark.parametrize("max_batch_size", [1, 3])
def test_each_prompt_runs_once_also_when_children_must_wait(max_batch_size):
    model = StrictModel(endless([97, 98, 99, EOS]))
    engine = engine_for(model, max_batch_size, max_prefill_tokens=16)
    results = engine.generate([PROMPT, PROMPT[::-1]], params(n=7))
    statistics = engine.statistics
    assert statistics.prompt_tokens_computed == 2 * (39 + 7)
    assert statistics.prompt_tokens_reused == 2 * 7 * 39
    assert model.tokens_run == 2 * 39 + statistics.generated_tokens
    assert statistics.generated_tokens == sum(len(output.token_ids) for output in completions(results))
    for result in results:
        alone = engine.generate([result.prompt_token_ids] * 7, [params(seed=seed) for seed in range(7)])
        assert [c.token_ids for c in result.outputs] == [c.token_ids for c in completions(alone)]


def test_preempted_children_share_their_prompt_again():
    engine = make_engine()
    engine.add_request("a", PROMPT, params(n=4))
    steps(engine, 3)
    before = engine.statistics.prompt_tokens_computed
    engine.preempt("a")
    drain(engine)
    assert engine.statistics.prompt_tokens_computed - before <= len(PROMPT)


def test_the_three_kinds_of_output_agree():
    engine = make_engine(endless([97, 98, 99, EOS], scale=0.5))
    for kind in ("final_only", "delta", "cumulative"):
        engine.add_request(kind, "ab", params(n=6, output_kind=kind, logprobs=1, stop="cc"))
    outputs = drain(engine)
    assert sorted(output.request_id for output in outputs if output.finished) == [
        "cumulative",
        "delta",
        "final_only",
    ]
    (final,) = [output for output in outputs if output.request_id == "final_only"]
    assert [output.index for output in final.outputs] == list(range(6))
    assert len({len(output.token_ids) for output in final.outputs}) > 1
    assert added_up(completions(outputs, "delta")) == final.outputs
    cumulative = completions(outputs, "cumulative")
    assert sorted((c for c in cumulative if c.finish_reason), key=lambda c: c.index) == final.outputs
    assert all(final.outputs[c.index].text.startswith(c.text) for c in cumulative)


def seed_with_lengths(engine, lengths):
    """A seed whose children have these lengths."""
    found = [len(c.token_ids) for c in engine.generate("a", params(n=600, max_tokens=6))[0].outputs]
    return next(seed for seed in range(598) if found[seed : seed + 3] == lengths)


@pytest.mark.parametrize("max_batch_size", [1, 4])
def test_an_abort_finishes_each_index_once_and_leaves_nothing(max_batch_size):
    def script(history):  # EOS may come as the first, fourth or sixth token.
        return np.where(
            np.isin(np.arange(VOCAB), [97, 98, EOS if len(history) in (1, 4) else 97]), 0, -np.inf
        )

    seed = seed_with_lengths(make_engine(script), [1, 4, 6])
    engine = make_engine(script, max_batch_size)
    engine.add_request("a", "a", params(n=3, seed=seed, max_tokens=6, output_kind="delta"))
    outputs = steps(engine, 3)  # The warm-up, and two more.
    assert engine.statistics.num_finished_requests == 0
    engine.abort("a")
    engine.abort("a")
    outputs += drain(engine)
    finishes = [(c.index, c.finish_reason) for c in completions(outputs) if c.finish_reason]
    assert finishes == [(0, "stop"), (1, "abort"), (2, "abort")]
    assert [output.finished for output in outputs] == [False, False, True]
    (record,) = engine.statistics.recent_requests
    assert (record.request_id, record.n, record.longest_output) == ("a", 3, 1 if max_batch_size == 1 else 2)
    assert outputs[-1].statistics == record
    assert_nothing_left(engine)


@pytest.mark.parametrize("num_steps", [0, 1])
def test_an_abort_before_or_during_the_warm_up(num_steps):
    engine = make_engine(max_prefill_tokens=8)
    engine.add_request("a", PROMPT, params(n=2))
    assert steps(engine, num_steps) == []
    engine.abort("a")
    assert [(c.index, c.token_ids, c.finish_reason) for c in completions(drain(engine))] == [
        (0, [], "abort"),
        (1, [], "abort"),
    ]
    assert_nothing_left(engine)


def test_a_request_named_like_a_child_is_its_own():
    engine = make_engine()
    engine.add_request("a", "x", params(n=2, output_kind="final_only"))
    engine.add_request("0_a", "y", params(output_kind="final_only"))
    steps(engine, 2)
    engine.abort("0_a")
    outputs = drain(engine)
    assert [c.finish_reason for c in completions(outputs, "0_a")] == ["abort"]
    assert [c.finish_reason for c in completions(outputs, "a")] == ["length", "length"]
