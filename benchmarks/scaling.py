"""Whether the host's time and memory grow faster than the job: each job at one size, and at ten times that.

    python -m benchmarks.scaling

A job is set up, and returns the part to measure. The time is the best of some runs after one that compiles.
The memory is the peak of Python's allocations, in a run of its own. The model is a table of 257 tokens.
"""

import gc
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
import typer

import jax_sampling as js
from benchmarks.machine import describe
from examples.scripted_model import ScriptedModel
from jax_sampling.controllers import Regex

type Work = Callable[[], object]
type Job = Callable[[js.Engine, int], Work]

MAX_LENGTH = 32_768
BRIEF = js.SamplingParams(temperature=0, max_tokens=2, output_kind="delta")


def model() -> ScriptedModel:
    """It says "a" for ever."""
    logits = 40.0 * (np.arange(257) == ord("a"))
    return ScriptedModel(lambda history: logits, max_length=MAX_LENGTH)


def drain(engine: js.Engine) -> None:
    while engine.has_work():
        engine.step()


def add_controlled(engine: js.Engine, count: int) -> None:
    for index in range(count):
        engine.add_request(str(index), "x", BRIEF, controller=Regex("[a-z]+"))


def abort_unseen(engine: js.Engine, size: int) -> Work:
    """`abort` of controlled requests that no step has seen"""
    add_controlled(engine, size)
    return lambda: [engine.abort(request_id) for request_id in list(engine.request_ids)]


def close_unseen(engine: js.Engine, size: int) -> Work:
    """`close` with such requests"""
    add_controlled(engine, size)
    return engine.close


def queued_controlled(engine: js.Engine, size: int) -> Work:
    """Running queued requests with a grammar"""
    return lambda: (add_controlled(engine, size), drain(engine))


def queued_duplex(engine: js.Engine, size: int) -> Work:
    """Running queued duplex requests, of which half then wait for input"""
    for index in range(size):
        engine.add_request(str(index), "x", BRIEF, duplex=True)
        if index % 2:
            engine.append(str(index), "y", seq=1, final=True)
    return lambda: drain(engine)


def queued_appends(engine: js.Engine, size: int) -> Work:
    """Appends to one duplex request"""
    engine.add_request("stream", "x", BRIEF, duplex=True)
    return lambda: [engine.append("stream", "y", seq=seq) for seq in range(size)]


def long_stop_string(engine: js.Engine, size: int) -> Work:
    """Characters of output that follow a stop string"""
    engine.add_request("long", "x", BRIEF.replace(max_tokens=size, stop="a" * size + "b"))
    return lambda: drain(engine)


def biased_children(engine: js.Engine, size: int) -> Work:
    """`add_request` of children with 256 biases"""
    params = BRIEF.replace(temperature=1.0, n=size, logit_bias=dict.fromkeys(range(256), 0.5))
    return lambda: engine.add_request("parent", "x", params)


def scored_prompts(engine: js.Engine, size: int) -> Work:
    """Prompt logprobs of 511-token prompts"""
    return lambda: engine.generate([[7] * 511] * size, BRIEF.replace(max_tokens=0, prompt_logprobs=0))


JOBS: dict[Job, int] = {
    abort_unseen: 1_000,
    close_unseen: 1_000,
    queued_controlled: 400,
    queued_duplex: 400,
    queued_appends: 1_000,
    long_stop_string: 3_000,
    biased_children: 400,
    scored_prompts: 8,
}


def new_engine() -> js.Engine:
    gc.collect()
    return js.Engine(model(), 32, max_length=MAX_LENGTH, max_prefill_tokens=4_096, backend="cpu")


def seconds(job: Job, size: int) -> float:
    with new_engine() as engine:
        work, start = job(engine, size), time.perf_counter()
        work()
        return time.perf_counter() - start


def megabytes(job: Job, size: int) -> float:
    with new_engine() as engine:
        engine.generate("x", BRIEF)  # Allocates the cache, whose size is fixed.
        work = job(engine, size)
        tracemalloc.start()
        work()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return peak / 1e6


def main(repeats: int = 3, only: str = "") -> None:
    print(describe())
    print("| Job | Sizes | Seconds | Times | MB | Times |\n| --- | --- | --- | --- | --- | --- |")
    for job, size in JOBS.items():
        if only not in job.__name__:
            continue
        seconds(job, size)
        sizes = (size, 10 * size)
        small, large = np.min([[seconds(job, each) for each in sizes] for _ in range(repeats)], axis=0)
        little, much = (megabytes(job, each) for each in sizes)
        print(
            f"| {job.__doc__} | {size:,}; {10 * size:,} | {small:.3g}; {large:.3g} | {large / small:.1f} "
            f"| {little:.3g}; {much:.3g} | {much / little:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
