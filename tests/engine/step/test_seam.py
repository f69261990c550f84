"""A step's three parts: what each may touch, and what a failure in one leaves behind."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

import jax_sampling as js
from jax_sampling.controllers import Fork, Sample
from jax_sampling.engine.requests.schedule import Forecast, PrefixCopy
from jax_sampling.engine.step import finish
from tests.engine.helpers import (
    Answers,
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
)


def busy_engine(model=None):
    """An engine whose next step copies a prefix, prefills, scores a prompt, and draws under a controller."""
    engine = engine_for(model or StrictModel(), 8, max_prefill_tokens=8)
    engine._controllers._patience = 60  # So that the controller sits out no step, however busy the machine.
    sampling = params(logprobs=1, output_kind="delta")
    engine.add_request("children", "abcd", sampling.replace(n=3))
    engine.add_request("controlled", "a", sampling, controller=Answers())
    engine._controllers.wait(60)
    earlier = engine.step()
    engine.add_request("scored", "cdef", sampling.replace(prompt_logprobs=1))
    engine.add_request("long", "b" * 20, sampling)
    return engine, earlier


def scheduled(engine):
    engine._take_in_news()
    return engine._schedule(Forecast())


def launch(engine, schedule):
    return engine._launcher.draw(engine._launcher.forward(schedule))


def progress(engine):
    """All that a step commits. A failed step does take time, and does preempt."""
    requests = [engine._lifecycle.find(request_id) for request_id in engine.request_ids]
    return (
        [(list(s.token_ids), s.num_cached, s.phase) for request in requests for s in request.all_sequences],
        [list(request.prompt_logprobs or ()) for request in requests],
        [sequence.output_length for sequence in engine._controllers._sequences.values()],
        dataclasses.replace(engine.statistics, step_seconds=0, preemptions=0),
        bool(engine._pending_outputs),
    )


def test_scheduling_calls_nothing_of_the_model_or_the_sampler(monkeypatch):
    model = StrictModel()
    engine, _ = busy_engine(model)
    before, forbidden = progress(engine), mock.Mock(side_effect=AssertionError("device work"))
    for name in ("init_cache", "forward", "copy_prefix"):
        monkeypatch.setattr(model, name, forbidden)
    for name in ("init", "merge", "filter", "update", "sample", "verify"):
        monkeypatch.setattr(f"jax_sampling.Sampler.{name}", forbidden)
    monkeypatch.setattr("jax_sampling.engine.device.running_state.RunningState.draw", forbidden)

    schedule = scheduled(engine)
    assert list(schedule.copies.values()) == [PrefixCopy(0, 2, 3), PrefixCopy(0, 3, 3)]
    assert schedule.sampled and schedule.prefills and schedule.scored and schedule.completed_prompts
    assert progress(engine) == before
    assert scheduled(engine) == schedule


def test_launching_fetches_nothing_and_commits_nothing(monkeypatch):
    engine = make_engine(max_prefill_tokens=8)
    engine.add_request("children", "abcd", params(n=3, logprobs=1))
    engine.step()
    engine.add_request("scored", "cdef", params(prompt_logprobs=1))
    schedule, before = scheduled(engine), progress(engine)

    # A transfer guard does not see a CPU's arrays, so each way to the host is closed by itself.
    forbidden, array_type = mock.Mock(side_effect=AssertionError("a wait")), type(jax.device_put(0))
    asarray = np.asarray

    def host_asarray(value, *arguments, **options):
        return forbidden() if type(value) is array_type else asarray(value, *arguments, **options)

    with monkeypatch.context() as patch:
        for name in ("block_until_ready", "__array__", "tolist", "item"):
            patch.setattr(array_type, name, forbidden)
        patch.setattr(array_type, "_value", property(forbidden))
        patch.setattr(jax, "block_until_ready", forbidden)
        patch.setattr(jax, "device_get", forbidden)
        patch.setattr(np, "asarray", host_asarray)
        in_flight = launch(engine, schedule)
        with pytest.raises(AssertionError, match="a wait"):
            engine._finisher.finish(in_flight)

    assert all(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((in_flight.output, in_flight.scores.calls))
    )
    assert progress(engine) == before
    assert len(completions(engine._finisher.finish(in_flight))) == 3


FALLIBLE = [(finish, "to_host"), (finish.Draws, "edits"), (finish.Draws, "logprobs"), (finish, "read_scores")]


@pytest.mark.parametrize("fallible", FALLIBLE, ids=[name for _, name in FALLIBLE])
def test_a_failing_finish_commits_nothing(fallible):
    (engine, earlier), (undisturbed, expected) = busy_engine(), busy_engine()
    in_flight, before = launch(engine, scheduled(engine)), progress(engine)
    assert in_flight.plan.answered
    with mock.patch.object(*fallible, side_effect=RuntimeError("lost")):
        with pytest.raises(RuntimeError, match="lost"):
            engine._finisher.finish(in_flight)
        assert progress(engine) == before
        with pytest.raises(RuntimeError, match="lost"):
            engine.step()
    assert progress(engine)[1:] == before[1:]

    outputs, expected = earlier + drain(engine), expected + drain(undisturbed)
    for name in ("children", "controlled", "long", "scored"):
        assert added_up(completions(outputs, name)) == added_up(completions(expected, name)) != []
    assert_nothing_left(engine)


def test_a_payload_that_a_fork_cannot_copy_ends_its_own_sequence_alone():
    class Payload:
        can_be_copied = True

        def __deepcopy__(self, memo):
            if not self.can_be_copied:
                raise RuntimeError("in use")
            return self

    engine, payload = make_engine(), Payload()
    with pytest.warns(UserWarning, match="payload is not used"):
        engine.add_request("forks", "a", params(), controller=Answers(Sample(), Fork(2)), payload=payload)
    engine.add_request("other", "a", params())
    payload.can_be_copied = False
    outputs = drain(engine)
    assert "a fork failed: payload must work with copy.deepcopy" in completions(outputs, "forks")[-1].error
    assert completions(outputs, "other")[-1] == only(make_engine().generate("a", params()))
    assert_nothing_left(engine)


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
@pytest.mark.parametrize("steps_before", [0, 1, 2, 5])
def test_a_preemption_between_launch_and_finish_changes_no_token(steps_before, drafts):
    drafter = js.NgramDrafter(min_ngram=1) if drafts else None
    engine, sampling = make_engine(endless([97, 98]), drafter=drafter), params(n=2, max_tokens=20)
    (expected,) = engine.generate("abab", sampling)
    engine.add_request("a", "abab", sampling.replace(output_kind="final_only"))
    for _ in range(steps_before):
        engine.step()
    in_flight = launch(engine, scheduled(engine))
    engine.preempt("a")
    engine._finisher.finish(in_flight)
    assert completions(drain(engine)) == expected.outputs
