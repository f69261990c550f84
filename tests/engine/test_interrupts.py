"""Real signals, raised at each line of the library in turn."""

import collections
import gc
import signal
import sys
from pathlib import Path

import pytest

import jax_sampling as js
from jax_sampling._util import signals
from jax_sampling.controllers import Fork, Sample, Splice
from tests.engine.helpers import (
    Answers,
    OverlappingModel,
    added_up,
    assert_nothing_left,
    completions,
    drain,
    endless,
    engine_for,
    make_engine,
    params,
)

PACKAGE = Path(js.__file__).parent
HOST_CODE = tuple(str(PACKAGE / part) for part in ("engine", "controllers", "_util/signals.py"))


class Interrupter:
    """Runs a call, and sends a signal at the first line of host code that has not had one yet."""

    def __init__(self, number=signal.SIGINT):
        self.number, self.lines, self.files = number, set(), collections.Counter()

    def run(self, call):
        self.has_fired = False
        sys.settrace(self._trace)
        try:
            result = call()
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(None)
        assert not self.has_fired, "a signal was lost"
        return result

    def _trace(self, frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if self.has_fired or not place[0].startswith(HOST_CODE):
            return None
        if event == "line" and place not in self.lines:
            self.lines.add(place)
            self.files[Path(place[0]).name] += 1
            self.has_fired = True
            signal.raise_signal(self.number)
        return self._trace


@pytest.fixture(autouse=True)
def handlers():
    """Both signals raise `KeyboardInterrupt`, and each test must leave their handlers as it found them."""
    numbers = signal.SIGINT, signal.SIGTERM
    old = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    yield
    assert all(signal.getsignal(number) is signal.default_int_handler for number in old)
    for number, handler in old.items():
        signal.signal(number, handler)


@pytest.fixture(autouse=True)
def disable_garbage_collection():
    """Python discards a `KeyboardInterrupt` that is raised inside JAX's garbage collection callback."""
    gc.disable()
    yield
    gc.enable()


def add_requests(engine):
    delta = params(output_kind="delta", max_tokens=4)
    engine.add_request("children", "abc", delta.replace(n=2, stop="q"))
    steering = Answers(Sample(), Splice([97], backtrack=1), Fork(2))
    engine.add_request("steered", "d", delta, controller=steering)
    engine.add_request("duplex", "e", delta.replace(max_tokens=2), duplex=True)
    engine.append("duplex", "f", seq=1, final=True)


def streams(outputs):
    return {name: added_up(completions(outputs, name)) for name in ("children", "steered", "duplex")}


def test_a_signal_at_any_line_of_a_step_changes_no_output():
    engine, interrupter = engine_for(OverlappingModel()), Interrupter()
    add_requests(engine)
    expected, tokens = streams(drain(engine)), engine.statistics.generated_tokens
    before = None
    while before != len(interrupter.lines):
        before, outputs, counted = len(interrupter.lines), [], engine.statistics.generated_tokens
        add_requests(engine)
        while engine.has_work():
            outputs += interrupter.run(engine.step) or []
        assert streams(outputs) == expected
        assert engine.statistics.generated_tokens - counted == tokens
        assert_nothing_left(engine)
    assert all(
        interrupter.files[name] > 10
        for name in ("lifecycle.py", "launch.py", "overlap.py", "workers.py", "signals.py")
    )


def test_a_signal_at_any_line_of_generate_leaves_nothing_behind():
    engine, interrupter = make_engine(), Interrupter(signal.SIGTERM)

    def generate():
        return engine.generate(["a", "b"], [params(max_tokens=1), params(max_tokens=2)])

    expected = [output.token_ids for output in completions(generate())]
    while (results := interrupter.run(generate)) is None:
        assert not engine.request_ids and not engine.has_work()
        for output, whole in zip(completions(engine.interrupted_outputs), expected, strict=False):
            assert output.token_ids == whole[: len(output.token_ids)]
            assert (output.finish_reason == "abort") == (output.token_ids != whole)
    assert [output.token_ids for output in completions(results)] == expected
    assert interrupter.files["generation.py"] > 10


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_generate_keeps_what_it_had(error):
    def script(history):
        if len(history) == 4 and failures:
            raise failures.pop()
        return endless()(history)

    failures, each = [], [params(max_tokens=8), params(max_tokens=2)]
    with make_engine(script) as engine:
        long, short = completions(engine.generate(["a", "b"], each))
        assert engine.interrupted_outputs == []
        failures.append(error())
        with pytest.raises(error, match="interrupted_outputs"):
            engine.generate(["a", "b"], each)
    first, second = completions(engine.interrupted_outputs)
    assert (first.token_ids, first.finish_reason) == (long.token_ids[:3], "abort")
    assert second == short


def test_a_signal_ends_a_slow_model_at_once():
    reached = []

    def script(history):
        signal.raise_signal(signal.SIGINT)
        reached.append(history)

    with pytest.raises(KeyboardInterrupt):
        make_engine(script).generate("a", params())
    assert not reached


def test_a_signal_that_is_repeated_after_a_long_wait_goes_through(monkeypatch):
    reached = []
    with pytest.raises(KeyboardInterrupt), signals.held():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        reached.append("soon")
        monkeypatch.setattr(signals, "_LONGEST_HOLD_SECONDS", -1)
        signal.raise_signal(signal.SIGINT)
        reached.append("late")
    assert reached == ["soon"]


def test_a_handler_that_does_not_raise_runs_once_and_the_step_goes_on():
    def script(history):
        signal.raise_signal(signal.SIGTERM)
        return endless()(history)

    calls, engine = [], make_engine(script)
    old = signal.signal(signal.SIGTERM, lambda number, frame: calls.append(number))
    (output,) = completions(engine.generate("a", params(max_tokens=1)))
    signal.signal(signal.SIGTERM, old)
    assert output.finish_reason == "length" and calls == [signal.SIGTERM] * 8  # The script runs for each row.
