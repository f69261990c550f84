import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from jax_sampling.controllers import (
    Controller,
    ControllerLimits,
    ControllerRunner,
    Fork,
    Regex,
    Release,
    Sample,
    Splice,
    Step,
    Stop,
    branch_seed,
)
from jax_sampling.params import SamplingParams
from tests.controllers.loop import DIGITS, noise, prefer, run, run_one, unpack


class Scripted(Controller):
    """Gives its answers in turn, calling those that are functions, and then samples."""

    def __init__(self, *answers, log=None):
        self.answers = list(answers)
        self.record = (lambda entry: None) if log is None else (lambda entry: log.append(entry))

    def step(self, last):
        self.record(last)
        answer = self.answers.pop(0) if self.answers else Sample()
        return answer() if callable(answer) else answer

    def finish(self, last, reason):
        self.record((last, reason))


def started(*controllers, **options):
    runner = ControllerRunner(DIGITS, **{"patience": 30, **options})
    for key, controller in enumerate(controllers):
        runner.start([key], controller, [0], SamplingParams())
    return runner


def mask(*token_ids):
    return np.array([sum(1 << i for i in token_ids)], np.int32)


@pytest.mark.parametrize(
    ("answer", "output", "told"),
    [
        (Sample(), [1, 2, 5], Step(added=(5,), sampled=5)),
        (Sample(bitmask=mask(3)), [1, 2, 3], Step(added=(3,), sampled=3)),
        (Sample(bias=np.eye(12)[4] * 9), [1, 2, 4], Step(added=(4,), sampled=4)),
        (Sample(splices=[Splice([7])]), [1, 2, 5, 7], Step(added=(5, 7), sampled=5)),
        (Sample(splices=[Splice([7], backtrack=1)]), [1, 2, 7], Step(added=(7,), sampled=5)),
        (Sample(splices=[Splice([7], backtrack=3)]), [7], Step(removed=2, added=(7,), sampled=5)),
        (Sample(splices=[Splice([7], when=[4])]), [1, 2, 5], Step(added=(5,), sampled=5)),
        (
            Sample(splices=[Splice([6], when=[4]), Splice([7], when=[3, 5]), Splice([8])]),
            [1, 2, 5, 7],
            Step(added=(5, 7), sampled=5),
        ),
        (Splice([7, 8], backtrack=1), [1, 7, 8], Step(removed=1, added=(7, 8))),
        (Splice(), [1, 2], Step()),
    ],
)
def test_each_answer_edits_the_output_and_is_told_back(answer, output, told):
    log = []
    result = run_one(Scripted(Splice([1, 2]), answer, Stop(), log=log), prefer(5))
    assert (result.token_ids, result.reason) == (output, "stop")
    assert log == [Step(), Step(added=(1, 2)), told, (Step(), "stop")]


def test_rejecting_the_sampled_token_starts_a_new_attempt():
    edit = run_one(Scripted(Sample(splices=[Splice(backtrack=1)]), Stop()), prefer(5)).edits[0]
    assert (edit.backtrack, edit.token_ids, edit.num_sampled, edit.new_attempt) == (0, (), 0, True)


def test_the_last_call_tells_only_the_tokens_that_were_kept():
    log = []
    run_one(Scripted(Splice([7, 2, 8, 9]), log=log), prefer(5), stop_token_ids=[2])
    assert log[-1] == (Step(added=(7, 2)), "stop")


def test_a_released_controller_hears_the_rest_in_its_last_call():
    log = []
    result = run_one(Scripted(Release(), log=log), prefer(5), max_tokens=3, drafter=lambda output: [5])
    assert [edit.token_ids for edit in result.edits] == [(5, 5), (5, 5)]
    assert log == [Step(), (Step(added=(5, 5, 5), sampled=None), "length")]


def test_children_aborted_before_any_step_get_a_last_call_each():
    log = []
    runner = ControllerRunner(DIGITS)
    runner.start(["a", "b"], Scripted(log=log), [0], SamplingParams())
    runner.finish("a", "abort")
    runner.finish("b", "abort")
    runner.finish("b", "abort")
    runner.flush()
    assert log == [(Step(), "abort")] * 2


def test_start_sees_the_request_and_rewrites_the_prompt():
    class Rewrite(Scripted):
        def start(self, context):
            return [*context.prompt_ids, *context.encode("42"), *sorted(context.stop_token_ids)]

    runner = ControllerRunner(DIGITS, eos_token_ids=[9])
    params = SamplingParams(stop_token_ids=[6])
    assert runner.start([0], Rewrite(), [1], params).prompt_ids() == (1, 4, 2, 6, 9)
    assert runner.start([1], Rewrite(), [1], params.replace(ignore_eos=True)).prompt_ids() == (1, 4, 2, 6)


@pytest.mark.parametrize(
    ("prompt", "reason"), [([], "at least one token"), ([10], "got 10"), ("a", "list of")]
)
def test_a_bad_new_prompt_fails(prompt, reason):
    class Rewrite(Scripted):
        def start(self, context):
            return prompt

    with pytest.raises(ValueError, match=reason):
        ControllerRunner(DIGITS).start([0], Rewrite(), [1], SamplingParams()).prompt_ids()
    assert run_one(Rewrite(), prefer(1)).reason == "error"


def test_children_and_branches_have_their_own_copies_but_share_the_tokenizer():
    class Branching(Controller):
        def start(self, context):
            self.tokenizer, self.path = context.tokenizer, []

        def step(self, last):
            assert self.tokenizer is DIGITS
            if last.branch is not None:
                self.path.append(last.branch)
            if len(self.path) < 2:
                return Fork(2)
            return Stop() if last.added else Splice(self.path)

    template = Branching()
    results = run([template, template], prefer(5))
    assert sorted(r.token_ids for r in results.values()) == sorted([[0, 0], [0, 1], [1, 0], [1, 1]] * 2)
    assert vars(template) == {}


def test_branch_seeds_differ_and_branch_zero_keeps_its_own():
    seeds = {branch_seed(seed, path) for seed in (0, 1, -1) for path in ([0], [1], [2], [0, 1], [1, 1])}
    assert len(seeds) == 15
    assert {0, 1, -1} < seeds
    assert all(-(2**63) <= seed < 2**63 for seed in seeds)


def test_the_plan_has_arrays_by_row_and_the_temperature_holds():
    bias = [0.5] * 9 + [-np.inf]
    runner = started(
        Scripted(Sample(bitmask=mask(1, 9), bias=bias)),
        Scripted(Sample(temperature=0), Sample()),
        Scripted(Splice([1])),
        logits_width=12,
    )
    keys = [1, None, 0, 2]
    runner.prepare(keys)
    plan = runner.collect(keys)
    assert plan.samples.tolist() == [True, True, True, False]
    np.testing.assert_array_equal(plan.temperature, [0, np.nan, np.nan, np.nan])
    logits = np.asarray(plan.transform_logits(np.ones((4, 12), np.float16)))
    assert logits[2].tolist() == [-np.inf, 1.5] + [-np.inf] * 10
    assert (logits[[0, 1, 3]] == 1).all()

    assert {key: e.token_ids for key, e in runner.resolve(plan, [4, 4, 1, -1]).items()} == {
        1: (4,),
        0: (1,),
        2: (1,),
    }
    runner.prepare([1])
    plan = runner.collect([1])
    assert (plan.bitmask, plan.bias, plan.temperature.tolist()) == (None, None, [0])


def test_a_step_with_nothing_to_sample():
    runner = started(Scripted(Splice([3])), Scripted(Stop()))
    runner.prepare([0, 1])
    edits = runner.resolve(runner.collect([0, 1]))
    assert (edits[0].token_ids, edits[1].finish_reason) == ((3,), "stop")
    assert runner.resolve(runner.collect([])) == {}


def test_only_controllers_that_support_drafts_get_them():
    runner = started(Scripted(), Regex("[12][34][56]7?"))
    assert [runner.takes_drafts(0), runner.takes_drafts(1)] == [False, True]
    runner.prepare([0, 1], {0: [1, 3, 9], 1: [1, 3, 9]})
    plan = runner.collect([0, 1, None], num_drafts=3)
    assert plan.draft_counts.tolist() == [0, 2, 3]
    assert [np.flatnonzero(unpack(m, 10)).tolist() for m in plan.bitmask[1, :3]] == [[1, 2], [3, 4], [5, 6]]
    runner.prepare([1], {1: [1, 4, 5]})  # Other drafts than those previewed.
    assert runner.collect([1], num_drafts=3).draft_counts.tolist() == [1]


def test_a_release_brings_drafts_only_once_it_is_resolved_however_soon_it_came():
    runner = started(Scripted(Release()))
    runner.prepare([0])
    plan = runner.collect([0])
    assert not runner.takes_drafts(0)
    runner.resolve(plan, [3])
    assert runner.takes_drafts(0)


def test_a_failure_is_logged_with_its_traceback(caplog):
    with caplog.at_level("INFO", "jax_sampling.controllers"):
        result = run_one(Scripted(lambda: 1 / 0), prefer(0))
    assert result.error == "the controller Scripted failed: ZeroDivisionError: division by zero"
    assert "lambda: 1 / 0" in caplog.text


def test_a_slow_controller_holds_up_its_own_row_alone():
    go, log = threading.Event(), []
    runner = started(
        Scripted(lambda: go.wait(30) and Sample(bitmask=mask(2)), log=log), Scripted(), patience=0.05
    )
    edits = []
    while len(edits) < 3:
        runner.prepare([0, 1])
        plan = runner.collect([0, 1])
        assert not plan.samples[0]
        edits += runner.resolve(plan, [-1, 6]).items()
    assert [(key, edit.token_ids) for key, edit in edits] == [(1, (6,))] * 3
    go.set()
    runner.wait(30)
    assert runner.collect([0]).bitmask.tolist() == [[4]]
    assert log == [Step()]


def test_slowness_changes_no_token():
    def slow():
        time.sleep(0.03)
        return Sample()

    quick, late = run([Scripted(), Scripted(slow, Sample(), slow)], noise(1, 10)).values()
    assert quick.token_ids == late.token_ids


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([lambda: 1 / 0], "the controller Scripted failed: ZeroDivisionError"),
        ([lambda: sys.exit(3)], "SystemExit"),
        ([None], "step must return Sample, Splice, Fork, Stop or Release, got None"),
        ([Splice([10])], "must be an integer in [0, 9], got 10"),
        ([Splice([1], backtrack=-1)], "backtrack must be an integer of at least 0"),
        ([Splice([1], when=[1])], "needs a sampled token"),
        ([Splice([1]), Splice(backtrack=2)], "at most the output's length, 1, got 2"),
        ([Sample(splices=[Splice(backtrack=2)])], "at most the output's length, 1, got 2"),
        ([Sample(splices=[[1]])], "must be a Splice"),
        ([Sample(bitmask=np.ones(10, bool))], "bitmask must be int32"),
        ([Sample(bitmask=mask())], "no token could be drawn"),
        ([Sample(bias=[0.0])], "a number for each of 10 ids"),
        ([Sample(bias=[np.nan] * 10)], "NaN"),
        ([Sample(temperature=-1)], "temperature must be a number in [0, inf)"),
        ([Fork(1)], "branches must be an integer of at least 2"),
        ([Fork(10**9)], "max_branches=4"),
        ([Splice([1]), Splice(backtrack=1)] * 4, "max_backtracked_tokens=3"),
        ([lambda: time.sleep(0.02) or Splice()] * 50, "max_wait_seconds=0.05"),
    ],
)
def test_a_failure_ends_one_row_which_still_gets_its_last_call(answers, message):
    log = []
    limits = ControllerLimits(max_branches=4, max_backtracked_tokens=3, max_wait_seconds=0.05)
    bad, good = run([Scripted(*answers, log=log), Scripted()], noise(2, 10), limits=limits).values()
    assert bad.reason == log[-1][1] == "error"
    assert message in bad.error
    assert good.token_ids == run_one(Scripted(), noise(2, 10)).token_ids


def test_the_fork_limit_counts_all_branches_of_a_child():
    results = run([Scripted(*[Fork(2)] * 9)], prefer(1), limits=ControllerLimits(max_branches=5))
    assert len(results) == 5
    assert all("max_branches=5" in result.error for result in results.values())


def test_many_hung_controllers_starve_no_one_and_get_their_last_call_if_they_return():
    go, log = threading.Event(), []
    hung = [Scripted(lambda: go.wait(60), log=log)] * 40
    *bad, good = run([*hung, Scripted()], prefer(3), limits=ControllerLimits(max_call_seconds=0.5)).values()
    assert good.token_ids == [3] * 8
    assert all("max_call_seconds=0.5" in result.error for result in bad)
    go.set()
    deadline = time.monotonic() + 30
    while len(log) < 80 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert log[40:] == [(Step(), "error")] * 40


def test_the_process_exits_although_a_controller_hangs():
    code = """
import time
from jax_sampling.controllers import Controller, ControllerLimits
from tests.controllers.loop import prefer, run_one

class Hang(Controller):
    def step(self, last):
        time.sleep(3600)

print(run_one(Hang(), prefer(1), limits=ControllerLimits(max_call_seconds=0.1)).reason)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "error\n"


def test_a_refused_request_leaves_nothing():
    runner = started(Scripted())
    locked = Scripted(threading.Lock())
    for keys, controller, error in [
        ([0], Scripted(), ValueError),
        ([1], Scripted, TypeError),
        ([1], locked, TypeError),
    ]:
        with pytest.raises(error):
            runner.start(keys, controller, [0], SamplingParams())
    with pytest.raises(ValueError, match="unclosed"):
        runner.start([1], Regex("("), [0], SamplingParams())
    assert len(runner) == 1
