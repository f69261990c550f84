"""How long a device waits for the host, with and without overlap, at 32 rows.

    python -m benchmarks.overlap

The device is a stand-in: a clock on which each pass takes 5 ms from its launch, or from the end of the
one before. Fetching a step's tokens sleeps until that step's pass has ended. The engine, the sampler (of 257
tokens) and the controllers run for real, on the CPU, and all their time counts as the host's.
"""

import time
from typing import Any
from unittest import mock

import jax
import numpy as np
import typer

import jax_sampling as js
from benchmarks.machine import describe
from examples.scripted_model import ScriptedModel
from jax_sampling.controllers import Controller, Regex
from jax_sampling.engine.device.draws import to_host
from jax_sampling.engine.device.running_state import RunningState

ROWS = 32


class StandIn(ScriptedModel):
    takes_device_tokens = True

    def __init__(self, pass_seconds: float) -> None:
        super().__init__()
        self.pass_seconds, self.passes = pass_seconds, 0
        self.free_at = self.drawn_at = 0.0
        self._logits = jax.device_put(np.random.default_rng(0).standard_normal((ROWS, 257), np.float32))

    def forward(self, cache: Any, *_: Any) -> tuple[jax.Array, Any]:
        self.free_at = max(self.free_at, time.perf_counter()) + self.pass_seconds
        self.passes += 1
        return self._logits, cache


def idle_share(model: StandIn, overlap: bool, controller: Controller | None, turnover: bool) -> float:
    """Over 300 steps of a full batch. With `turnover`, requests of 64 to 256 tokens come and go."""
    engine, rng = js.Engine(model, ROWS, batch_buckets=[ROWS], overlap=overlap), np.random.default_rng(0)
    engine.warmup(logprobs=False)
    draw, added = RunningState.draw, 0

    def noted_draw(*arguments: Any, **arrays: Any) -> Any:
        model.drawn_at = model.free_at
        return draw(*arguments, **arrays)

    def fetch(arrays: Any) -> Any:
        time.sleep(max(model.drawn_at - time.perf_counter(), 0))
        return to_host(arrays)

    with (
        engine,
        mock.patch.object(RunningState, "draw", noted_draw),
        mock.patch("jax_sampling.engine.step.finish.to_host", fetch),
    ):
        for step in range(-64, 300):
            if step == 0:
                start, passes = model.free_at, model.passes
            while len(engine.request_ids) < ROWS:
                max_tokens = int(rng.integers(64, 257)) if turnover else 400
                params = js.SamplingParams(
                    temperature=0.8,
                    top_k=50,
                    repetition_penalty=1.1,
                    max_tokens=max_tokens,
                    ignore_eos=True,
                    output_kind="delta",
                )
                engine.add_request(str(added), rng.integers(256, size=32), params, controller=controller)
                added += 1
            engine.step()
    return 1 - (model.passes - passes) * model.pass_seconds / (model.free_at - start)


def main(pass_milliseconds: float = 5.0, repeats: int = 3) -> None:
    print(describe())
    print("| Rows | Idle without overlap | With |\n| --- | --- | --- |")
    model = StandIn(pass_milliseconds / 1e3)
    for name, controller, turnover in [
        ("Decoding", None, False),
        ("Requests come and go", None, True),
        ("Each with a grammar", Regex("[a-z ]+"), False),
    ]:
        runs = [[idle_share(model, on, controller, turnover) for on in (False, True)] for _ in range(repeats)]
        plain, overlapped = np.median(runs, axis=0)
        print(f"| {name} | {plain:.1%} | {overlapped:.1%} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
