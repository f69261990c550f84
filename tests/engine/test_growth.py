"""Work is counted in lines of the library that run, which no other load on the machine changes."""

import sys
import tracemalloc
from pathlib import Path

import pytest

import jax_sampling as js
from benchmarks import scaling
from jax_sampling.engine.outputs.detokenizer import Detokenizer
from tests.engine.helpers import ENGINE_OPTIONS, StrictModel, drain, engine_for, make_engine, params

PACKAGE = str(Path(js.__file__).parent)


def lines_run(call):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize(
    ("job", "size"),
    [
        (scaling.abort_unseen, 30),
        (scaling.close_unseen, 30),
        (scaling.queued_duplex, 40),
        (scaling.queued_appends, 40),
        (scaling.long_stop_string, 30),
        (scaling.biased_children, 30),
    ],
)
def test_ten_times_the_job_is_at_most_ten_times_the_work(job, size):
    def work(size):
        with js.Engine(scaling.model(), 8, **ENGINE_OPTIONS) as engine:
            return lines_run(job(engine, size))

    job(js.Engine(scaling.model(), 8, **ENGINE_OPTIONS), size)()  # Compiles.
    assert work(10 * size) < 11.5 * work(size)


def test_following_a_stop_string_takes_memory_in_proportion():
    def peak(length):
        tracemalloc.start()
        text = Detokenizer(["ab" * length + "c"])
        stops = {text.add(b"ab") for _ in range(length)}
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (stops, text.read(), text.add(b"abc"), text.read()) == ({None}, "", "ab" * length + "c", "ab")
        return size

    assert peak(5_000) < 12 * peak(500)


def test_streams_that_wait_for_input_make_room_together():
    engine = make_engine(max_batch_size=4)
    for index in range(12):
        engine.add_request(str(index), "a", params(max_tokens=2), duplex=True)
    drain(engine)
    assert [len(call) for call in engine._launcher.model.calls] == [4] * 6


@pytest.mark.parametrize(("most_logits", "calls"), [(2**26, [400]), (64 * 257, [64] * 6 + [16])])
def test_prompt_logprobs_fill_a_step_up_to_max_prefill_tokens(monkeypatch, most_logits, calls):
    prompts = [[(index * position) % 256 for position in range(101)] for index in range(1, 5)]
    scoring = params(max_tokens=0, prompt_logprobs=1)
    expected = make_engine(max_prefill_tokens=64).generate(prompts, scoring)

    monkeypatch.setattr("jax_sampling.engine.shapes._MOST_SCORED_LOGITS", most_logits)
    model = StrictModel()
    engine = engine_for(model, max_prefill_tokens=512)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, scoring)
    outputs = engine.step()
    assert [output.prompt_logprobs for output in outputs] == [output.prompt_logprobs for output in expected]
    assert [sum(map(len, call.values())) for call in model.calls] == calls
