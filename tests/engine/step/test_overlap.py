import jax
import numpy as np
import pytest

import jax_sampling as js
from jax_sampling.controllers import Regex, Sample, Splice
from jax_sampling.engine.step import finish
from tests.compilations import compilations
from tests.engine.helpers import (
    Answers,
    OverlappingModel,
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
    saying,
    steps,
)

pytestmark = pytest.mark.oldest


def patient(engine):
    engine._controllers._patience = 60  # So that no controller sits out a step, however busy the machine.
    return engine


@pytest.mark.parametrize("controller", [None, Regex("[a-z]+")], ids=["free", "grammar"])
def test_the_model_runs_one_step_ahead_of_each_fetch(monkeypatch, controller):
    model, calls_before_each_fetch, to_host = OverlappingModel(), [], finish.to_host

    def fetch(arrays):
        if arrays[0] is not None:
            calls_before_each_fetch.append(len(model.calls))
        return to_host(arrays)

    sampling = params(max_tokens=5, frequency_penalty=2.0, logprobs=1)
    expected = only(make_engine().generate("a", sampling, controller=controller))
    monkeypatch.setattr(finish, "to_host", fetch)
    engine = patient(engine_for(model))
    monkeypatch.setattr(engine, "_controller_is_ready", lambda sequence: True)
    assert only(engine.generate("a", sampling, controller=controller)) == expected
    assert calls_before_each_fetch == [2, 3, 4, 5, 5]  # Nothing runs past the length limit.
    assert_nothing_left(engine)


def test_forced_tokens_run_ahead_too_and_a_backtrack_throws_that_work_away(monkeypatch):
    model = OverlappingModel(saying(*b"bcdefgh"))
    engine = patient(engine_for(model))
    monkeypatch.setattr(engine, "_controller_is_ready", lambda sequence: True)
    answers = Answers(Splice(list(b"XY")), Sample(splices=[Splice(list(b"Z"), backtrack=1)]))
    assert only(engine.generate("a", params(max_tokens=4), controller=answers)).text == "XYZe"
    assert [bytes(call[0]) for call in model.calls] == [b"a", b"XY", b"d", b"Z"]


def test_a_row_that_stops_or_fails_leaves_the_others_as_they_were():
    def script(history):
        return endless()(history) * (np.nan if history[0] == ord("n") and len(history) > 2 else 1)

    first = only(make_engine().generate("s", params())).text
    each = [params(stop=first[2]), params(), params(repetition_penalty=1.5)]
    expected = make_engine(script).generate(["s", "n", "x"], each)
    assert [output.finish_reason for output in completions(expected)] == ["stop", "error", "length"]
    model = OverlappingModel(script)
    assert engine_for(model).generate(["s", "n", "x"], each) == expected
    assert min(token_id for call in model.calls for run in call.values() for token_id in run) >= 0


@pytest.mark.parametrize(("forced", "max_prefill_tokens"), [(12, 4), (20, 64)], ids=["prefill", "sampler"])
def test_more_forced_tokens_than_a_step_can_take_do_not_run_ahead(monkeypatch, forced, max_prefill_tokens):
    def run(model):
        engine = patient(engine_for(model, max_prefill_tokens=max_prefill_tokens))
        monkeypatch.setattr(engine, "_controller_is_ready", lambda sequence: True)
        sampling = params(max_tokens=forced + 6, frequency_penalty=2.0)
        return only(engine.generate("a", sampling, controller=Answers(Splice([98] * forced)))), model.calls

    assert run(OverlappingModel(endless([97, 98]))) == run(StrictModel(endless([97, 98])))


def test_warmup_compiles_the_pass_ahead_of_a_model_whose_weights_are_placed():
    class Placed(OverlappingModel):
        weights = jax.device_put(np.float32(0), jax.devices()[0])
        kernel = staticmethod(jax.jit(lambda weights, token_ids: weights * token_ids[0]))
        compiled = 0

        def forward(self, cache, token_ids, *layout):
            with compilations() as events:
                zero = self.kernel(self.weights, token_ids)
            self.compiled += len(events)
            logits, cache = super().forward(cache, token_ids, *layout)
            return logits + zero, cache

    model = Placed()
    engine = engine_for(model, max_prefill_tokens=8, penalizers=(), truncations=())
    engine.warmup(controllers=False, logprobs=False)
    model.compiled = model.calls_ahead = 0
    engine.generate(["a", "b" * 30], params())
    assert model.compiled == 0 and model.calls_ahead > 5


@pytest.mark.parametrize("steps_before", range(6))
def test_scores_children_and_streams_are_those_of_plain_steps(steps_before):
    def run(model):
        engine, delta = engine_for(model, 3, max_prefill_tokens=8), params(output_kind="delta")
        engine.add_request("scored", "abcdefghij" * 2, delta.replace(n=2, prompt_logprobs=1))
        engine.add_request("stream", "k", delta.replace(max_tokens=3), duplex=True)
        outputs = steps(engine, steps_before)
        engine.preempt("scored")
        engine.append("stream", "lm", seq=1, final=True)
        outputs += drain(engine)
        assert_nothing_left(engine)
        scores = [output.prompt_logprobs for output in outputs if output.prompt_logprobs]
        return scores, [added_up(completions(outputs, name)) for name in ("scored", "stream")]

    assert run(OverlappingModel()) == run(StrictModel())


def test_new_weights_drop_the_pass_that_the_old_ones_ran_ahead():
    def run(kind):
        engine = engine_for(kind())
        engine.add_request("a", "a", params())
        steps(engine, 3)
        engine.reload(kind(endless(range(48, 58))))
        return completions(drain(engine))[-1].text

    text = run(OverlappingModel)
    assert text == run(StrictModel) and text[:3].isalpha() and text[3:].isdigit()


def test_overlap_can_be_turned_off_and_is_refused_where_it_cannot_work():
    model = OverlappingModel()
    engine_for(model, overlap=False).generate("a", params())
    assert (model.calls_ahead, len(model.calls)) == (0, 8)
    with pytest.raises(ValueError, match="takes_device_tokens"):
        make_engine(overlap=True)
    with pytest.raises(ValueError, match="takes_device_tokens"):
        engine_for(model, overlap=True).reload(StrictModel())
    with pytest.raises(ValueError, match="drafter"):
        engine_for(model, overlap=True, drafter=js.NgramDrafter())
