import asyncio
import concurrent.futures
import threading

import pytest

import jax_sampling as js
from jax_sampling.controllers import Sample, Splice
from jax_sampling.engine import QueueFullError
from tests.engine.helpers import Answers, added_up, completions, endless, make_engine, only, params

pytestmark = pytest.mark.oldest

LONG = params(max_tokens=500)


def serve(scenario, script=None, **options):
    async def main():
        async with js.AsyncEngine(make_engine(script), **options) as engine:
            await asyncio.wait_for(scenario(engine), 60)

    asyncio.run(main())


async def read(stream):
    return [output async for output in stream]


class Gate:
    """A script that holds the model up after a prompt of "g" and two tokens, until it is opened."""

    def __init__(self):
        self.opened = threading.Event()

    def __call__(self, history):
        if history[0] == ord("g") and len(history) > 2:
            assert self.opened.wait(60)
        return endless()(history)


def test_concurrent_streams_give_what_the_engine_gives():
    each = [params(seed=seed, n=1 + seed % 2, output_kind="delta") for seed in range(6)]
    expected = make_engine().generate(["ab"] * 6, each)

    async def scenario(engine):
        streams = await asyncio.gather(*(read(engine.generate("ab", sampling)) for sampling in each))
        assert [added_up(completions(stream)) for stream in streams] == [
            result.outputs for result in expected
        ]
        assert (await engine.statistics()).num_finished_requests == 6
        assert bytes(await engine.encode_chat([{"role": "user", "content": "a"}])) == b"user: a\nassistant: "

    serve(scenario)


@pytest.mark.parametrize("kind", ["delta", "cumulative"])
def test_a_slow_reader_holds_up_no_one_and_loses_nothing(kind):
    sampling = params(n=2, logprobs=1, output_kind=kind, max_tokens=12)
    controller = Answers(*[Sample()] * 5, Splice(backtrack=5), Sample(), Sample(), Splice(backtrack=1))
    (expected,) = make_engine().generate("a", sampling, controller=controller)

    async def scenario(engine):
        slow = await engine.add_request("slow", "a", sampling, controller=controller)
        outputs = [await anext(slow)]
        await read(engine.generate("b", params(max_tokens=30)))
        while "slow" not in [record.request_id for record in (await engine.statistics()).recent_requests]:
            await read(engine.generate("b", params(max_tokens=30)))
        outputs += await read(slow)
        assert len(outputs) <= 2
        assert (
            added_up(completions(outputs)) if kind == "delta" else outputs[-1].outputs
        ) == expected.outputs

    serve(scenario)


@pytest.mark.parametrize("how", ["cancel", "close", "drop", "cancel at admission"])
def test_a_reader_that_leaves_aborts_its_request_and_frees_its_id(how):
    async def scenario(engine):
        if how == "cancel at admission":
            task = asyncio.create_task(engine.add_request("a", "a", LONG))
        else:
            stream = await engine.add_request("a", "a", LONG)
        if how == "close":
            await stream.aclose()
        elif how == "drop":
            del stream
        else:
            task = asyncio.create_task(read(stream)) if how == "cancel" else task
            await asyncio.sleep(0)
            task.cancel()
        for _ in range(5):
            await asyncio.sleep(0)
        again = await read(await engine.add_request("a", "b", params(output_kind="final_only")))
        assert only(again).finish_reason == "length"
        first, _ = (await engine.statistics()).recent_requests
        assert first.longest_output < 500

    serve(scenario)


def test_admission_suspends_even_if_the_engine_thread_has_already_finished_it(monkeypatch):
    """Since Python 3.14, `run_in_executor` returns a finished future in that case."""
    submit = concurrent.futures.ThreadPoolExecutor.submit

    def submit_and_wait(executor, *arguments):
        future = submit(executor, *arguments)
        concurrent.futures.wait([future])
        return future

    monkeypatch.setattr(concurrent.futures.ThreadPoolExecutor, "submit", submit_and_wait)

    async def scenario(engine):
        with pytest.raises(ValueError, match="at least one token"):
            await engine.add_request("rejected", "")
        # The rejected request no longer counts toward `max_requests`.
        assert (await read(engine.generate("a", params())))[-1].finished

        task = asyncio.create_task(engine.add_request("cancelled", "a", LONG))
        await asyncio.sleep(0)
        assert task.cancel()

    serve(scenario, max_requests=1)


def test_an_abort_or_closing_ends_the_stream():
    async def scenario(engine):
        first, second = [await engine.add_request(name, "a", LONG) for name in "ab"]
        await engine.abort("a")
        assert (await read(first))[-1].outputs[0].finish_reason == "abort"
        await engine.close()
        assert (await read(second))[-1].outputs[0].finish_reason == "abort"
        with pytest.raises(RuntimeError, match="closed"):
            await engine.add_request("c", "a")

    serve(scenario)


def test_the_queue_is_bounded_and_a_refusal_takes_no_place():
    gate = Gate()

    async def scenario(engine):
        with pytest.raises(ValueError, match="at least one token"):
            await engine.add_request("a", "")
        stream = await engine.add_request("a", "g", params())
        with pytest.raises(ValueError, match="unique"):
            await engine.add_request("a", "a")
        with pytest.raises(QueueFullError, match="max_requests"):
            await read(engine.generate("a"))
        gate.opened.set()
        await read(stream)
        assert (await read(engine.generate("a", params())))[-1].finished

    serve(scenario, gate, max_requests=1)


def test_a_failure_of_the_model_reaches_every_caller_and_the_engine_lives_on():
    def script(history):
        if history[0] == ord("!"):
            raise OSError("the device is gone")
        return endless()(history)

    async def scenario(engine):
        streams = [await engine.add_request("idle", "a", params(max_tokens=1), duplex=True)]
        streams += [await engine.add_request(name, name, LONG) for name in "ab!"]
        errors = await asyncio.gather(*map(read, streams), return_exceptions=True)
        assert [repr(error) for error in errors] == ["OSError('the device is gone')"] * 4
        assert (await read(await engine.add_request("a", "a", params())))[-1].finished

    serve(scenario, script)


def test_a_request_that_arrives_during_a_failing_step_is_served():
    began, may_fail = threading.Event(), threading.Event()

    def script(history):
        if history[0] == ord("!"):
            began.set()
            may_fail.wait(60)
            raise OSError("the device is gone")
        return endless()(history)

    async def scenario(engine):
        doomed = await engine.add_request("!", "!", LONG)
        await asyncio.to_thread(began.wait, 60)
        later = asyncio.create_task(engine.add_request("a", "a", params()))
        await asyncio.sleep(0)
        may_fail.set()
        with pytest.raises(OSError, match="gone"):
            await read(doomed)
        assert only((await read(await later))[-1:]).finish_reason == "length"

    serve(scenario, script)


def test_another_event_loop_is_refused_until_the_first_is_done():
    engine, first = js.AsyncEngine(make_engine()), asyncio.new_event_loop()
    stream = first.run_until_complete(engine.add_request("a", "a", params()))
    for call in (engine.add_request("a", "a", params()), engine.abort("a"), engine.statistics()):
        with pytest.raises(RuntimeError, match="another event loop"):
            asyncio.run(asyncio.wait_for(call, 60))
    assert first.run_until_complete(read(stream))[-1].finished
    first.run_until_complete(engine._pump)
    first.close()
    assert asyncio.run(read(engine.generate("a", params())))[-1].finished


def test_a_duplex_stream():
    sampling = params(max_tokens=3, output_kind="final_only")

    async def scenario(engine):
        stream = await engine.add_request("call", "ab", sampling, duplex=True)
        first = only([await anext(stream)])
        await engine.append("call", "cd", seq=1)
        second = only([await anext(stream)])
        assert [(output.segment, len(output.text)) for output in (first, second)] == [(0, 3), (1, 3)]
        with pytest.raises(ValueError, match="seq"):
            await engine.append("call", "cd", seq=0)
        await engine.end_input("call")
        assert [output.finished for output in await read(stream)] == [True]

    serve(scenario)
