"""What a user sees while a call runs: its progress, and notices of compiling."""

import io
import logging
import sys
import threading
import time

import jax
import numpy as np
import pytest

from jax_sampling._util import compile_notices
from jax_sampling.engine.outputs import progress
from tests.engine.helpers import endless, make_engine, only, params


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.005)
    monkeypatch.setattr(compile_notices, "_PATIENCE_SECONDS", 0.05)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "nothing was shown during the wait"
        time.sleep(0.002)


def calling(function):
    script = endless()
    return lambda history: (function(history), script(history))[1]


def test_a_terminal_shows_progress_while_the_call_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())

    def in_the_second_prompt(history):
        if history.tolist() == [98]:
            wait_until(lambda: "1/2 prompts, 8 tokens generated" in terminal.getvalue())
            print("the model's own output")

    make_engine(calling(in_the_second_prompt), 1).generate(["a", "b"], params())
    assert sys.stderr is terminal and "\x1b[?25h" in terminal.getvalue(), "the cursor is shown again"
    assert set(capsys.readouterr().out.splitlines()) == {"the model's own output"}


def test_a_failed_call_gives_the_terminal_back(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())

    def fail(_):
        wait_until(lambda: "Generating" in terminal.getvalue())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_engine(fail).generate("a", params())
    assert sys.stderr is terminal and "\x1b[?25h" in terminal.getvalue()
    assert "progress" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("stream", "use_tqdm"), [(io.StringIO, None), (Terminal, False)])
def test_nothing_is_shown_in_a_pipe_or_when_turned_off(monkeypatch, stream, use_tqdm):
    monkeypatch.setattr(sys, "stderr", stream())
    make_engine(calling(lambda _: time.sleep(0.01))).generate("a", params(), use_tqdm=use_tqdm)
    assert sys.stderr.getvalue() == ""


def test_one_token_is_not_called_tokens(monkeypatch):
    monkeypatch.setattr(sys, "stderr", pipe := io.StringIO())
    engine = make_engine()
    engine.generate("a", params(max_tokens=1), use_tqdm=True)
    engine.generate("ab", params(max_tokens=0), use_tqdm=True)
    lines = [line.split(", ")[1] for line in pipe.getvalue().splitlines()]
    assert lines == ["1 token generated", "1 token read"]


def test_a_pipe_gets_plain_lines_when_asked(monkeypatch):
    monkeypatch.setattr(sys, "stderr", pipe := io.StringIO())
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    engine = make_engine(calling(lambda _: wait_until(pipe.getvalue)))
    engine.chat([{"role": "user", "content": "a"}], params(), use_tqdm=True)
    lines = pipe.getvalue().splitlines()
    assert lines[0].startswith("Generating: 0/1 prompts, 0:00:")
    assert lines[-1].startswith("Generating: 1/1 prompts, 8 tokens generated, 0:00:")
    engine.score("a", ["b", "c"], use_tqdm=True)
    assert pipe.getvalue().splitlines()[-1].startswith("Scoring: 2/2 continuations")


@pytest.mark.parametrize("error", [BrokenPipeError(), ValueError("I/O operation on closed file")])
def test_a_broken_or_closed_stream_costs_no_output(monkeypatch, error):
    class Broken(io.StringIO):
        def write(self, _):
            raise error

    monkeypatch.setattr(sys, "stderr", Broken())
    assert len(only(make_engine().generate("a", params(), use_tqdm=True)).token_ids) == 8


def test_the_callers_own_bar():
    seen = []

    class Bar:
        def __init__(self, total, desc):
            self.total, self.count = total, 0

        def update(self, count):
            self.count += count

        def close(self):
            seen.append((self.count, self.total))

    make_engine().generate(["a", "b", "c"], params(), use_tqdm=Bar)
    assert seen == [(3, 3)]
    with pytest.raises(TypeError, match="use_tqdm must be true or false"):
        make_engine().generate("a", use_tqdm="no")
    with pytest.raises(TypeError, match="use_tqdm must return a bar with update and close, got None"):
        make_engine().generate("a", use_tqdm=lambda **_: None)


def notices(caplog):
    return [(r.levelno, r.getMessage()) for r in caplog.records if r.name == "jax_sampling"]


def compile_slowly(pause):
    jax.jit(lambda x: (pause(), x + 1)[1])(np.float32(1))


def test_compiling_is_announced_before_it_ends(caplog):
    engine = make_engine(calling(lambda _: compile_slowly(lambda: wait_until(lambda: notices(caplog)))))
    engine.generate("a", params(max_tokens=1))
    level, message = notices(caplog)[0]
    assert level == logging.WARNING and message.startswith("jax_sampling is compiling (0 s so far). Each")


def test_short_compilations_add_up(caplog, monkeypatch):
    monkeypatch.setattr(compile_notices, "_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(compile_notices, "_SECONDS_BETWEEN_NOTICES", 0.01)
    watch = compile_notices.CompileNotices()
    for _ in range(7):
        with watch:
            compile_slowly(lambda: time.sleep(0.1))
    # How many notices are due depends on the machine's speed, but not how much compiling parts them.
    seconds = [record.args[0] for record in caplog.records if record.name == "jax_sampling"]
    assert seconds and np.diff([0, *seconds]).round(2).min() >= 0.5


def test_warm_steps_and_others_compilations_say_nothing_and_start_no_thread(caplog, monkeypatch):
    make_engine().generate("a", params())
    engine = make_engine(calling(lambda _: time.sleep(0.02)))
    caplog.clear()
    monkeypatch.setattr(threading, "Thread", None)
    engine.generate("a", params(), use_tqdm=False)
    compile_slowly(lambda: time.sleep(0.1))
    assert notices(caplog) == []


def test_two_compilations_that_find_one_notice_due_give_it_once(caplog):
    """A compilation can end just as its wait does, and then its thread and the next one's are both awake."""
    both_awake = threading.Barrier(2, timeout=30)

    class EndsAfterOneWait:
        has_waited = False

        def wait(self, seconds):
            if self.has_waited:
                return True
            self.has_waited = True
            both_awake.wait()
            return False

    watch, origin = compile_notices.CompileNotices(), time.monotonic() - 1
    threads = [threading.Thread(target=watch._announce, args=(EndsAfterOneWait(), origin)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(notices(caplog)) == 1
