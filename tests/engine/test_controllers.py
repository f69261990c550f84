"""Controllers in the engine. The script hashes all that is cached, so equal tokens mean equal logits."""

import json
import subprocess
import sys
import threading

import numpy as np
import pytest

from jax_sampling.controllers import (
    Choice,
    Controller,
    ControllerLimits,
    Fork,
    JsonSchema,
    Sample,
    Splice,
    Step,
    Stop,
    branch_seed,
)
from tests.engine.helpers import (
    VOCAB,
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
    plain_decode,
    saying,
    steps,
)

SCRIPT = endless(range(97, 103))
PROMPT = list(b"abc")
PENALISED = params(frequency_penalty=1.5, repetition_penalty=1.5, max_tokens=30)
FREE = Sample()


def fresh(output, attempt=0, sampling=PENALISED, prompt=PROMPT):
    return plain_decode(SCRIPT, prompt, sampling, output=output, attempt=attempt)


def steered(*answers, sampling=PENALISED, **options):
    return make_engine(SCRIPT, **options).generate([PROMPT], sampling, controller=Answers(*answers))


@pytest.mark.parametrize("forced", [[97, 97, 98], [97] * 20], ids=["updated", "rebuilt"])
def test_forced_tokens_run_together_and_count_for_penalties(forced):
    model = StrictModel(SCRIPT)
    output = only(
        engine_for(model, 4).generate([PROMPT], PENALISED, controller=Answers(FREE, Splice(forced)))
    )
    assert output.token_ids == fresh([*fresh([])[:1], *forced])
    assert [run for call in model.calls for run in call.values() if len(run) > 1] == [PROMPT, forced]


@pytest.mark.parametrize(("backtrack", "kept", "attempt"), [(0, 4, 0), (1, 3, 1), (3, 1, 1), (4, 0, 1)])
def test_a_splice_after_a_draw_leaves_what_a_fresh_sequence_would_be(backtrack, kept, attempt):
    output = only(steered(FREE, FREE, FREE, Sample(splices=[Splice([100], backtrack=backtrack)])))
    assert output.token_ids == fresh([*fresh([])[:kept], 100], attempt)


def test_a_backtrack_rolls_back_text_and_logprobs_and_tells_the_stream():
    sampling = PENALISED.replace(logprobs=2, output_kind="delta", max_tokens=6)
    engine = make_engine(SCRIPT)
    controller = Answers(FREE, Splice(list("€".encode())), FREE, Splice(backtrack=4))
    engine.add_request("a", PROMPT, sampling, controller=controller)
    deltas = completions(drain(engine))
    assert (deltas[1].text, deltas[1].logprobs) == ("€", [None] * 3)
    assert (deltas[3].retracted_tokens, deltas[3].retracted_chars, deltas[3].text) == (4, 2, "")
    (output,) = added_up(deltas)
    assert output.token_ids == fresh(fresh([])[:1], 1)[:6]
    assert output.text == bytes(output.token_ids).decode()
    assert [entry.token_id for entry in output.logprobs] == output.token_ids
    assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in output.logprobs))


def test_a_replaced_eos_does_not_stop():
    controller = Answers(FREE, Sample(splices=[Splice([33], backtrack=1)]))
    assert only(make_engine(saying(97)).generate("x", params(), controller=controller)).text == "a!"


@pytest.mark.parametrize(
    ("fields", "token_ids", "reason"),
    [
        ({"stop_token_ids": [2]}, [7, 2], "stop"),
        ({"stop": "\2\10"}, [7, 2, 8], "stop"),
        ({}, [7, 2, 8, 9], "length"),
    ],
)
def test_a_run_of_forced_tokens_ends_at_its_first_stop(fields, token_ids, reason):
    controller = Answers(Splice([7, 2, 8, 9, 6]))
    output = only(make_engine().generate("x", params(max_tokens=4, **fields), controller=controller))
    assert (output.token_ids, output.finish_reason) == (token_ids, reason)
    assert controller.log[-1] == (reason, Step(added=tuple(token_ids)))


def test_a_wait_changes_nothing_and_a_stop_stops():
    output = only(steered(Splice(), FREE, Splice(), Splice(), FREE, Stop()))
    assert (output.token_ids, output.finish_reason) == (fresh([])[:2], "stop")


def test_a_mask_a_bias_and_a_temperature_reach_their_own_row_alone():
    mask, bias = np.array([0, 0, 0, 1 << 5], np.int32), 50.0 * (np.arange(VOCAB) == 102)
    controller = Answers(Sample(bitmask=mask), Sample(bias=bias), Sample(temperature=0))
    results = make_engine(SCRIPT).generate([PROMPT] * 2, PENALISED, controller=[controller, None])
    assert only(results[:1]).token_ids == fresh([101, 102], sampling=PENALISED.replace(temperature=0))
    assert only(results[1:]).token_ids == fresh([])


class Rewrite(Answers):
    def __init__(self, prompt):
        super().__init__()
        self.prompt = prompt

    def start(self, context):
        return self.prompt


def test_a_rewritten_prompt_is_checked_and_runs_once_for_all_children():
    engine, new_prompt = make_engine(SCRIPT), [98] * 20
    (result,) = engine.generate([PROMPT], PENALISED.replace(n=3), controller=Rewrite(new_prompt))
    assert (result.prompt_token_ids, engine.statistics.prompt_tokens_computed) == (new_prompt, 19 + 3)
    assert result.outputs[0].token_ids == fresh([], prompt=new_prompt)
    output = only(engine.generate([PROMPT], controller=Rewrite([98] * 512)))
    assert output.finish_reason == "error" and "max_length" in output.error


@pytest.mark.parametrize("max_batch_size", [1, 4])
def test_forks_share_their_prefix_and_go_on_as_fresh_sequences_would(max_batch_size):
    model, sampling = StrictModel(SCRIPT), PENALISED.replace(n=2, max_tokens=8)
    engine = engine_for(model, max_batch_size)
    (result,) = engine.generate([PROMPT], sampling, controller=Answers(FREE, FREE, Fork(3), FREE, Fork(2)))
    paths = [(first, second) for first in range(3) for second in range(2)]
    assert [(c.index, c.branch) for c in result.outputs] == [
        (index, path) for index in (0, 1) for path in paths
    ]
    assert len({c.seed for c in result.outputs}) == 12
    for output in result.outputs:
        seeds = [output.index, branch_seed(output.index, output.branch[:1])]
        seeds.append(branch_seed(seeds[1], output.branch))
        token_ids = []
        for seed, length in zip(seeds, (2, 3, 8), strict=True):
            token_ids = fresh(token_ids, sampling=PENALISED.replace(seed=seed, max_tokens=length))
        assert (output.token_ids, output.seed) == (token_ids, seeds[-1])
    # A branch runs only its last token, unless the slots with its part of the output have all gone to others.
    longest_run = max(len(run) for call in model.calls[1:] for run in call.values())
    assert longest_run == 1 if max_batch_size == 1 else longest_run <= 3
    assert engine.statistics.prompt_tokens_computed == len(PROMPT) - 1 + 2
    assert_nothing_left(engine)


def test_a_branch_that_waits_for_a_queued_one_gives_up_its_slot():
    done = threading.Event()

    class WaitsForItsTwin(Controller):
        branch = None

        def step(self, last):
            self.branch = self.branch if last.branch is None else last.branch
            if self.branch is None:
                return Fork(2)
            return Splice() if self.branch == 0 and not done.is_set() else FREE

        def finish(self, last, reason):
            done.set()

    engine = make_engine(SCRIPT, 1, controller_limits=ControllerLimits(max_wait_seconds=20))
    (result,) = engine.generate([PROMPT], PENALISED, controller=WaitsForItsTwin())
    assert [output.finish_reason for output in result.outputs] == ["length", "length"]
    assert result.outputs[0].token_ids == fresh([])


@pytest.mark.parametrize("num_steps", [0, 4])
@pytest.mark.parametrize("ending", ["abort", "close"])
def test_each_child_gets_one_last_call_waiting_or_running(ending, num_steps):
    engine, controller = make_engine(max_batch_size=1), Answers()
    engine.add_request("a", "a", params(n=3), controller=controller)
    steps(engine, num_steps)
    if ending == "abort":
        engine.abort("a")
        drain(engine)
        assert_nothing_left(engine)
    engine.close()
    assert [entry[0] for entry in controller.log if isinstance(entry, tuple)] == ["abort"] * 3


class Misbehaves(Controller):
    def __init__(self, act):
        self.act, self.count = act, 0

    def step(self, last):
        self.count += 1
        return self.act() if self.count == 3 else FREE


def test_a_bad_controller_ends_its_own_sequence_alone():
    release = threading.Event()
    acts = {
        "ZeroDivisionError": lambda: 1 / 0,
        "must return": lambda: "nonsense",
        "backtrack must be at most": lambda: Splice(backtrack=3),
        "max_branches": lambda: Fork(1000),
        "no token is allowed": lambda: Sample(bitmask=np.zeros(9, np.int32)),
        "max_call_seconds": lambda: release.wait(),
    }
    engine = make_engine(SCRIPT, controller_limits=ControllerLimits(max_call_seconds=1))
    good, *bad = engine.generate([PROMPT] * 7, PENALISED, controller=[None, *map(Misbehaves, acts.values())])
    release.set()
    assert only([good]).token_ids == fresh([])
    for output, message in zip(completions(bad), acts, strict=True):
        assert (output.finish_reason, output.token_ids) == ("error", fresh([])[:2])
        assert message in output.error
    assert_nothing_left(engine)


def test_a_slow_controller_holds_up_its_own_row_alone_and_keeps_its_tokens():
    release, engine = threading.Event(), make_engine(SCRIPT)
    engine.add_request("slow", PROMPT, PENALISED, controller=Misbehaves(lambda: release.wait() and FREE))
    assert only(engine.generate([PROMPT], PENALISED)).token_ids == fresh([])
    assert all(len(output.token_ids) <= 2 for output in completions(engine.step()))
    release.set()
    assert completions(drain(engine))[-1].token_ids == fresh([])


def test_the_process_exits_although_a_controller_hangs():
    program = """
import threading
import jax_sampling as js
from examples.scripted_model import ScriptedModel
from jax_sampling.controllers import Controller, ControllerLimits

class Hangs(Controller):
    def step(self, last):
        threading.Event().wait()

limits = ControllerLimits(max_call_seconds=0.2)
with js.Engine(ScriptedModel(), controller_limits=limits, penalizers=()) as engine:
    print(engine.generate("a", controller=Hangs())[0].outputs[0].finish_reason)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "error\n"), done.stderr


def test_a_bad_controller_or_grammar_is_refused_at_admission():
    engine = make_engine()
    with pytest.raises(TypeError, match="controller must be"):
        engine.add_request("a", "a", controller=Answers)
    with pytest.raises(ValueError, match="nonsense"):
        engine.add_request("a", "a", controller=JsonSchema({"type": "nonsense"}))
    assert_nothing_left(engine)


def test_forced_bytes_never_show_half_a_character():
    engine = make_engine(endless(range(VOCAB), scale=0.1))
    engine.add_request("a", "x", params(n=8, output_kind="delta"), controller=Choice(["一", "三"]))
    deltas = completions(drain(engine))
    assert {delta.text for delta in deltas} == {"", "一", "三"}
    assert [(len(output.text), output.finish_reason) for output in added_up(deltas)] == [(1, "stop")] * 8


def test_a_schema_holds_with_children_penalties_and_min_tokens():
    schema = {"type": "array", "items": {"enum": [1, "two"]}, "minItems": 2, "maxItems": 4}
    sampling = PENALISED.replace(n=6, min_tokens=25, max_tokens=200)
    (result,) = make_engine(endless(range(VOCAB))).generate("x", sampling, controller=JsonSchema(schema))
    values = [json.loads(output.text) for output in result.outputs]
    assert all(2 <= len(value) <= 4 and set(value) <= {1, "two"} for value in values)
    assert {output.finish_reason for output in result.outputs} == {"stop"}
