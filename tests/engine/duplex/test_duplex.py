import dataclasses

import numpy as np
import pytest

import jax_sampling as js
from jax_sampling.controllers import Choice, ControllerLimits, Fork, Sample, Splice
from jax_sampling.engine import DuplexRow, DuplexTracker
from tests.engine.helpers import (
    EOS,
    VOCAB,
    Answers,
    StrictModel,
    added_up,
    assert_nothing_left,
    completions,
    drain,
    endless,
    engine_for,
    favouring,
    make_engine,
    only,
    params,
    plain_decode,
    steps,
)

SCRIPT = endless(range(97, 103))
PENALISED = params(frequency_penalty=1.5, repetition_penalty=1.5, max_tokens=5)
DELTA = PENALISED.replace(output_kind="delta")


class HookedModel(StrictModel):
    """Forces the token that a row's payload names."""

    def __init__(self):
        super().__init__(SCRIPT)
        self.seen = []

    def prepare_duplex_sampling(self, logits, state, rows):
        self.seen.append(rows)
        logits = np.array(logits)
        assert state is None or logits.shape == (state.num_rows, VOCAB)
        for row in rows:
            if row.payload:
                logits[row.row_idx] = favouring(row.payload["force"])
        return logits


def segments_without_a_cache(chunks, sampling=PENALISED):
    context, segments = [], []
    for attempt, chunk in enumerate(chunks):
        context = [*context, *chunk.encode()]
        segments.append(plain_decode(SCRIPT, context, sampling, attempt=attempt))
        context += segments[-1]
    return segments


@pytest.mark.parametrize("arrival", ["all at once", "when idle", "after a preemption"])
def test_each_segment_is_what_a_fresh_prefill_would_give(arrival):
    model, outputs = StrictModel(SCRIPT), []
    engine = engine_for(model, 4)
    engine.add_request("call", "ab", DELTA, duplex=True)
    for seq, chunk in [(3, "cde"), (10, "")]:
        if arrival != "all at once":
            outputs += drain(engine)
            assert list(engine.request_ids) == ["call"]
        if arrival == "after a preemption":
            engine.preempt("call")
        engine.append("call", chunk, seq=seq, final=seq == 10)
    outputs += drain(engine)
    segments = added_up(completions(outputs))
    assert [segment.token_ids for segment in segments] == segments_without_a_cache(["ab", "cde", ""])
    assert [output.finished for output in outputs] == [False] * 14 + [True]
    assert (model.tokens_run == 2 + 3 + 15 - 1) == (arrival != "after a preemption")
    assert_nothing_left(engine)


def test_limits_hold_for_each_segment_and_noise_is_never_reused():
    engine = make_engine(lambda _: favouring(EOS))
    engine.add_request("call", "a", params(min_tokens=6, output_kind="final_only"), duplex=True)
    engine.append("call", "a", seq=0, final=True)
    first, second = (only([output]).token_ids for output in drain(engine))
    assert (len(first), len(second), first[-1], second[-1]) == (7, 7, EOS, EOS)
    assert first != second


def test_the_rules_of_seq():
    engine = make_engine(SCRIPT)
    engine.add_request("call", "ab", DELTA, duplex=True)
    engine.add_request("plain", "ab", DELTA)
    engine.append("call", "c", seq=5)
    engine.append("call", "again", seq=5)
    with pytest.raises(ValueError, match="seq must be an integer of at least 5, got 4"):
        engine.append("call", "x", seq=4)
    with pytest.raises(ValueError, match="max_length"):
        engine.append("call", "x" * 510, seq=6)
    with pytest.raises(ValueError, match=r"appended input.*257"):
        engine.append("call", [257], seq=6)
    with pytest.raises(ValueError, match="not duplex"):
        engine.append("plain", "x", seq=0)
    with pytest.raises(ValueError, match="no input to end: it is not duplex"):
        engine.end_input("plain")
    engine.end_input("call")
    with pytest.raises(ValueError, match="input has ended"):
        engine.append("call", "x", seq=6)
    segments = added_up(completions(drain(engine), "call"))
    assert [segment.token_ids for segment in segments] == segments_without_a_cache(["ab", "c"])
    with pytest.raises(ValueError, match="request that has not finished"):
        engine.append("call", "x", seq=7)


def test_an_interruption_ends_the_running_and_the_queued_segments():
    engine = make_engine(SCRIPT)
    engine.add_request("call", "ab", DELTA, duplex=True)
    outputs = steps(engine, 2)
    engine.append("call", "c", seq=0)
    engine.append("call", "d", seq=1, interrupt=True, final=True)
    cut, skipped, answer = added_up(completions(outputs + drain(engine)))
    assert [(len(s.text), s.finish_reason) for s in (cut, skipped)] == [(2, "abort"), (0, "abort")]
    assert answer.token_ids == plain_decode(SCRIPT, list(f"ab{cut.text}cd".encode()), PENALISED, attempt=2)


@pytest.mark.parametrize(("ending", "reason"), [("end_input", "stop"), ("abort", "abort")])
def test_an_idle_stream_ends_with_an_empty_segment(ending, reason):
    engine = make_engine(SCRIPT)
    engine.add_request("call", "ab", DELTA, duplex=True)
    drain(engine)
    getattr(engine, ending)("call")
    (last,) = drain(engine)
    assert (last.finished, only([last]).segment, only([last]).text, only([last]).finish_reason) == (
        True,
        1,
        "",
        reason,
    )
    assert_nothing_left(engine)


def test_a_stream_that_outgrows_the_cache_ends_with_an_error():
    engine = make_engine(SCRIPT, max_length=8)
    engine.add_request("call", "ab", DELTA, duplex=True)
    engine.append("call", "cd", seq=0)
    last = completions(drain(engine))[-1]
    assert last.finish_reason == "error" and "max_length" in last.error
    assert_nothing_left(engine)


def test_idle_streams_do_not_shut_other_requests_out():
    engine = make_engine(SCRIPT, 1)
    engine.add_request("call", "ab", DELTA, duplex=True)
    assert only(engine.generate("x", params())).finish_reason == "length"
    engine.append("call", "c", seq=0, final=True)
    segments = added_up(completions(drain(engine)))
    assert [segment.token_ids for segment in segments] == segments_without_a_cache(["ab", "c"])


def test_each_child_and_segment_has_its_own_controller():
    engine = make_engine(SCRIPT)
    engine.add_request("call", "ab", DELTA.replace(n=2), controller=Choice(["abc", "fed"]), duplex=True)
    engine.append("call", "c", seq=0, final=True)
    segments = added_up(completions(drain(engine)))
    assert [(s.index, s.segment) for s in segments] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert {s.text for s in segments} <= {"abc", "fed"}


@pytest.mark.parametrize("drafter", [None, js.NgramDrafter(4, min_ngram=1)], ids=["plain", "beside drafts"])
def test_the_hook_sees_this_steps_rows_and_then_once_none(drafter):
    model = HookedModel()
    engine = engine_for(model, 4, drafter=drafter)
    essay = params(max_tokens=60, output_kind="final_only")
    engine.add_request("short", "a", params(max_tokens=1))
    engine.add_request("essay", "abcdef", essay)
    engine.add_request("call", "ab", params(max_tokens=2), duplex=True, session_id="s", payload={"force": 1})
    engine.append("call", "c", seq=7, payload={"force": 2}, final=True)
    outputs = drain(engine)

    row = DuplexRow(row_idx=1, request_id="call", session_id="s", seq=7, payload={"force": 2}, max_tokens=2)
    first = dataclasses.replace(row, seq=None, payload={"force": 1})
    assert model.seen == [(dataclasses.replace(first, row_idx=2),), (first,), (row,), (row,), ()]
    assert [c.token_ids for c in completions(outputs, "call") if c.finish_reason] == [[1, 1], [2, 2]]
    assert completions(outputs, "essay")[0].token_ids == plain_decode(SCRIPT, list(b"abcdef"), essay)


def test_a_stream_that_sits_out_a_step_has_not_left():
    model = HookedModel()
    engine = engine_for(model, 4)
    engine.add_request("essay", "a", params(max_tokens=40))
    controller = Answers(Sample(), Splice([98]), Splice())
    engine.add_request("call", "ab", params(max_tokens=3), controller=controller, duplex=True)
    engine.end_input("call")
    drain(engine)
    assert [len(rows) for rows in model.seen] == [1, 1, 0]


def test_a_reload_of_the_same_model_keeps_its_last_call():
    model = HookedModel()
    engine = engine_for(model, 4)
    engine.add_request("call", "ab", params(), duplex=True)
    steps(engine, 1)
    engine.reload(model)
    engine.close()
    assert [len(rows) for rows in model.seen] == [1, 0]


def test_the_fork_limit_counts_the_branches_of_all_segments():
    engine = make_engine(SCRIPT, controller_limits=ControllerLimits(max_branches=3))
    engine.add_request("call", "ab", DELTA, controller=Answers(Fork(3)), duplex=True)
    engine.append("call", "c", seq=0, final=True)
    segments = added_up(completions(drain(engine)))
    assert len([s for s in segments if s.segment == 0]) == 3
    assert sorted(s.finish_reason for s in segments if s.segment == 1) == ["error"] * 2 + ["length"] * 3
    assert all("max_branches=3" in s.error for s in segments if s.error)
    assert_nothing_left(engine)


def test_the_hook_gets_its_last_call_when_nothing_else_runs():
    model = HookedModel()
    engine = engine_for(model, 4)
    engine.generate("a", params())
    assert model.seen == []
    engine.add_request("call", "ab", params(max_tokens=1), duplex=True)
    drain(engine)
    engine.abort("call")
    drain(engine)
    assert [len(rows) for rows in model.seen] == [1, 0]
    engine.generate("a", params())
    assert len(model.seen) == 2


def test_a_live_request_becomes_duplex_and_stops_being_so_across_a_reload():
    engine, model = make_engine(SCRIPT), HookedModel()
    with pytest.warns(UserWarning, match="payload is not used"):
        engine.add_request("a", "ab", params(max_tokens=6), payload={"force": 1})
    steps(engine, 1)
    engine.set_duplex("a", True)
    steps(engine, 1)
    engine.reload(model)
    steps(engine, 2)
    engine.set_duplex("a", False)
    last = drain(engine)[-1]
    assert [token_id == 1 for token_id in only([last]).token_ids] == [False, False, True, True, False, False]
    assert last.finished and [len(rows) for rows in model.seen] == [1, 1, 0]


def test_the_tracker_works_alone():
    model, logits = HookedModel(), np.zeros((2, VOCAB))
    tracker = DuplexTracker(model)
    tracker.track("a", session_id=5, seq="seven", max_tokens=-1)
    tracker.track("b", session_id="s", seq=np.int64(0), max_tokens=4, payload={"force": 9})
    assert tracker.prepare(logits, None, ["b", "a"]).argmax(-1).tolist() == [9, 0]
    assert [dataclasses.astuple(row) for row in model.seen[0]] == [
        (0, "b", "s", 0, {"force": 9}, 4),
        (1, "a", None, None, None, None),
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.seen[0][0].seq = 1
    tracker.discard("b")
    tracker.prepare(logits, None, ["b", "a"])
    tracker.clear()
    tracker.prepare(logits, None, ["b", "a"])
    assert tracker.prepare(logits, None, ["b", "a"]) is logits
    assert [len(rows) for rows in model.seen] == [2, 1, 0]


def test_a_missing_hook_costs_nothing_and_a_bad_one_is_named():
    class Watcher:
        def prepare_duplex_sampling(self, logits, state, rows):
            pass

    class Cutter:
        def prepare_duplex_sampling(self, logits, state, rows):
            return logits[0]

    tracker, logits = DuplexTracker(object()), np.zeros((1, 4))
    tracker.track("a")
    assert tracker.prepare(logits, None, ["a"]) is logits
    tracker.attach(Watcher())
    assert tracker.prepare(logits, None, ["a"]) is logits
    tracker.attach(Cutter())
    with pytest.raises(ValueError, match=r"must return None or logits of shape \(1, 4\), got shape \(4,\)"):
        tracker.prepare(logits, None, ["a"])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *((given, 3) for given in ("3", " 3 ", b"3", 3.0, np.float32(3), np.array(3))),
        *((given, None) for given in ("", "3.5", "-3", 3.5, True, float("nan"), float("inf"), [3], {})),
    ],
)
def test_the_tracker_reads_whole_numbers_in_any_form(given, expected):
    model = HookedModel()
    tracker = DuplexTracker(model)
    tracker.track("a", seq=given, max_tokens=given)
    tracker.prepare(np.zeros((1, VOCAB)), None, ["a"])
    assert repr((model.seen[0][0].seq, model.seen[0][0].max_tokens)) == repr((expected, expected))
