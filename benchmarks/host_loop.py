"""The engine's own cost: host time in a step of 32 rows, and memory over 10,000 requests.

    python -m benchmarks.host_loop

Host time is a step's wall time, less the model's call and the waits for the device. So it includes
dispatching the sampler's programs, and building the state of requests that join.
"""

import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import typer

import jax_sampling as js
from examples.scripted_model import ScriptedModel
from jax_sampling.engine.device.draws import to_host
from jax_sampling.engine.device.running_state import RunningState

ROWS = 32


class Stopwatch:
    """Adds up the time spent in the functions that it wraps."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def resident_megabytes() -> float:
    gc.collect()
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


def main(requests: int = 10_000, max_tokens: int = 128) -> None:
    rng, elsewhere, in_sampler = np.random.default_rng(0), Stopwatch(), Stopwatch()
    table = 2 * rng.standard_normal((257, 257))
    model = ScriptedModel(lambda history: table[history[-1]])
    engine = js.Engine(model, ROWS, batch_buckets=[ROWS])
    engine.warmup(controllers=False, logprobs=False)
    wait = elsewhere.wrap(jax.block_until_ready)

    # Sized ahead, so that the measurements do not grow the memory that they measure.
    host_ms, sampler_ms, has_arrival = np.full((3, (requests // ROWS + 2) * max_tokens), np.nan)
    methods = {name: in_sampler.wrap(getattr(js.Sampler, name)) for name in ("init", "update", "filter")}
    added = step = 0
    with (
        mock.patch.object(model, "forward", elsewhere.wrap(model.forward)),
        mock.patch.multiple(js.Sampler, **methods),
        mock.patch.object(RunningState, "draw", in_sampler.wrap(RunningState.draw)),
        mock.patch("jax_sampling.engine.step.finish.to_host", lambda tree: to_host(wait(tree))),
    ):
        while added < requests or engine.has_work():
            before = added
            while added < requests and len(engine.request_ids) < ROWS:
                params = js.SamplingParams(
                    temperature=0.8,
                    top_k=50,
                    repetition_penalty=1.1,
                    max_tokens=int(rng.integers(max_tokens // 4, max_tokens) + 1),
                    ignore_eos=True,
                    stop=["\n\nUser:"],
                    output_kind="delta",
                )
                engine.add_request(str(added), rng.integers(256, size=32), params)
                added += 1
                if added % max(requests // 5, 1) == 0:
                    print(
                        f"{added:>6} requests: {resident_megabytes():.1f} MB resident, "
                        f"{len(gc.get_objects())} objects"
                    )
            start, elsewhere.seconds, in_sampler.seconds = time.perf_counter(), 0.0, 0.0
            if len(engine.step()) == ROWS:
                host_ms[step] = 1e3 * (time.perf_counter() - start - elsewhere.seconds)
                sampler_ms[step], has_arrival[step] = 1e3 * in_sampler.seconds, added > before
                step += 1

    print(f"Host time in a step of {ROWS} rows (target: at most 1 ms)")
    for name, chosen in [
        ("all", has_arrival >= 0),
        ("decoding", has_arrival == 0),
        ("with arrivals", has_arrival == 1),
    ]:
        if chosen.any():
            times, own = host_ms[chosen], (host_ms - sampler_ms)[chosen]
            print(
                f"  {name:<14} median {np.median(times):.2f} ms, mean {times.mean():.2f} ms; "
                f"median without the Sampler's calls {np.median(own):.2f} ms; {times.size} steps"
            )


if __name__ == "__main__":
    typer.run(main)
