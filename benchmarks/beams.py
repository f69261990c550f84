"""Beam search on the real model: `Engine.beam_search` beside transformers.

python -m benchmarks.beams [--repeats 3] [--beam-width 16]

Each contender lives in a process of its own, since they set up threads in ways that disturb one another.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import typer

from benchmarks.generation import BASELINE, LIBRARY, MESSAGES, MODEL, NEW_TOKENS
from jax_sampling._util.timing import Spread, Step, interleave

TARGET = 2.0
"""The least that the library should reach, in times the baseline's speed."""

type Messages = list[dict[str, str]]
DOCUMENT = " ".join(f"On day {day} the keeper lit the lamp and wrote in the log." for day in range(1, 16))
CASES = {
    "a short prompt, 32 tokens": (MESSAGES, 32),
    f"a short prompt, {NEW_TOKENS} tokens": (MESSAGES, NEW_TOKENS),
    "a summary, 32 tokens": ([{"role": "user", "content": f"Summarise this. {DOCUMENT}"}], 32),
}

type Search = Callable[[int, Messages, int], list[list[int]]]
"""From a width, a chat and a number of new tokens to the beams, best first. It includes the prefill."""


def load_library() -> tuple[Search, str]:
    import jax_sampling as js
    from jax_sampling_models import load

    engine = js.Engine(load(MODEL, dtype="float32"))

    def search(width: int, messages: Messages, new_tokens: int) -> list[list[int]]:
        params = js.SamplingParams(ignore_eos=True)
        (result,) = engine.beam_search([engine.encode_chat(messages)], width, new_tokens, params=params)
        return [output.token_ids for output in result.outputs]

    return search, ""


def load_transformers() -> tuple[Search, str]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def search(width: int, messages: Messages, new_tokens: int) -> list[list[int]]:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        sequences = model.generate(
            **inputs, do_sample=False, num_beams=width, num_return_sequences=width, max_new_tokens=new_tokens
        )
        return sequences[:, inputs.input_ids.shape[1] :].tolist()

    return search, f"{transformers.__version__} (torch {torch.__version__})"


LOADERS = {LIBRARY: load_library, BASELINE: load_transformers}
_loaded: list[Search] = []


def _load_in_worker(name: str) -> str:
    search, version = LOADERS[name]()
    _loaded.append(search)
    return version


def _search_in_worker(width: int, case: str) -> list[list[int]]:
    return _loaded[0](width, *CASES[case])


def compare(workers: dict[str, ProcessPoolExecutor], width: int, case: str, repeats: int) -> dict[str, Any]:
    beams: dict[str, list[list[int]]] = {}

    def step(name: str) -> Step:
        def run() -> None:
            beams[name] = workers[name].submit(_search_in_worker, width, case).result()

        # The pause lets the last contender's threads stop polling for work.
        return Step(run, reset=lambda: time.sleep(1.2))

    timings = interleave({name: step(name) for name in workers}, 0, repeats)
    results: dict[str, Any] = {}
    print(case)
    for name, (first_call, rounds) in timings.items():
        seconds = Spread.of(rounds)
        results[name] = {"seconds": seconds._asdict(), "first_call_seconds": first_call}
        quartiles = f"{seconds.lower_quartile:.2f} to {seconds.upper_quartile:.2f}"
        print(f"  {name:<13} {seconds.median:6.2f} ({quartiles}), first call {first_call:.1f}")
    results["speedup"] = speedup = Spread.of(timings[BASELINE].rounds / timings[LIBRARY].rounds).median
    results["same_beams"] = same = sum(a == b for a, b in zip(beams[LIBRARY], beams[BASELINE], strict=True))
    print(f"  {speedup:.2f} times {BASELINE}, {'meets' if speedup >= TARGET else 'MISSES'} {TARGET:g}.")
    print(f"  {same} of the {width} beams are the same, and in the same place.", flush=True)
    return results


def main(
    repeats: int = typer.Option(3, min=1),
    beam_width: int = typer.Option(16, min=1, max=32),
    output: Path | None = None,
) -> None:
    from benchmarks import machine  # It loads JAX, which the peer's process does without.

    results = {**machine.describe(), "model": MODEL, "beam_width": beam_width}
    print(f"{MODEL} in float32, {beam_width} beams, on {results['hardware']}.")
    print("Seconds a search: medians, with quartiles in brackets.")
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in LOADERS}
        for name, worker in workers.items():
            if version := worker.submit(_load_in_worker, name).result():
                results["versions"][name] = version
        results["cases"] = {case: compare(workers, beam_width, case, repeats) for case in CASES}
    output = output or machine.RESULTS / "beams.json"
    machine.write_results(output, results)
    print(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(main)
