"""Whole generations on the real model: `Engine` beside transformers and vLLM's CPU engine.

python -m benchmarks.generation [--repeats 3] [--peers transformers,vLLM] [--sizes 1,16]

Each contender lives in a process of its own, since they set up threads in ways that disturb one another.
"""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import typer

from jax_sampling._util.timing import Spread, Step, interleave

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Write a short story about a lighthouse keeper who finds a letter."}]
NEW_TOKENS, MAX_LENGTH = 64, 256
SETTINGS = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}
LIBRARY, BASELINE = "jax_sampling", "transformers"
TARGETS = {1: 2.0, 16: 1.5}
"""For each n, the least that the library should reach, in times the baseline's speed."""

type Generate = Callable[[int], list[int]]
"""Generates n answers to one prompt, prefill included, and returns their lengths."""


def load_library() -> tuple[Generate, str]:
    import jax_sampling as js
    from jax_sampling_models import load

    engine = js.Engine(
        load(MODEL, dtype="float32"), share_prefixes=False
    )  # Each repeat pays for its prefill.

    def generate(n: int) -> list[int]:
        (result,) = engine.chat(
            [MESSAGES], js.SamplingParams(n=n, max_tokens=NEW_TOKENS, ignore_eos=True, **SETTINGS)
        )
        return [len(output.token_ids) for output in result.outputs]

    return generate, ""


def load_transformers() -> tuple[Generate, str]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def generate(n: int) -> list[int]:
        inputs = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
        sequences = model.generate(
            **inputs, do_sample=True, num_return_sequences=n, max_new_tokens=NEW_TOKENS, **SETTINGS
        )
        return [len(sequence) - inputs.input_ids.shape[1] for sequence in sequences]

    return generate, f"{transformers.__version__} (torch {torch.__version__})"


def load_vllm() -> tuple[Generate, str]:
    # No reports, loopback alone, and every core for the model.
    os.environ.update(
        VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_LOGGING_LEVEL="ERROR"
    )
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_NUM_OF_RESERVED_CPU="0", VLLM_CPU_KVCACHE_SPACE="1"
    )
    import vllm

    engine = vllm.LLM(
        MODEL,
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=MAX_LENGTH,
        max_num_seqs=max(TARGETS),
    )

    def generate(n: int) -> list[int]:
        params = vllm.SamplingParams(n=n, max_tokens=NEW_TOKENS, ignore_eos=True, **SETTINGS)
        (result,) = engine.chat(MESSAGES, params, use_tqdm=False)
        return [len(output.token_ids) for output in result.outputs]

    return generate, f"{vllm.__version__} (CPU build, eager)"


LOADERS = {LIBRARY: load_library, BASELINE: load_transformers, "vLLM": load_vllm}
_loaded: list[Generate] = []


def _load_in_worker(name: str) -> str:
    generate, version = LOADERS[name]()
    _loaded.append(generate)
    return version


def _generate_in_worker(n: int) -> None:
    if (lengths := _loaded[0](n)) != [NEW_TOKENS] * n:
        raise RuntimeError(f"expected {n} answers of {NEW_TOKENS} tokens, got the lengths {lengths}")


def compare(workers: dict[str, ProcessPoolExecutor], n: int, repeats: int) -> list[dict]:
    def step(worker: ProcessPoolExecutor) -> Step:
        # The pause lets the last contender's threads stop polling for work.
        return Step(lambda: worker.submit(_generate_in_worker, n).result(), reset=lambda: time.sleep(1.2))

    timings = interleave({name: step(worker) for name, worker in workers.items()}, 0, repeats)
    records = []
    for name, (first_call, rounds) in timings.items():
        rate = Spread.of(n * NEW_TOKENS / rounds)
        record = {
            "n": n,
            "contender": name,
            "tokens_per_second": rate._asdict(),
            "first_call_seconds": first_call,
        }
        line = f"  n = {n:<3} {name:<13} {rate.median:6.1f}"
        line += f" ({rate.lower_quartile:.1f} to {rate.upper_quartile:.1f})"
        if BASELINE in timings and name != BASELINE:
            record["speedup"] = speedup = Spread.of(timings[BASELINE].rounds / rounds).median
            line += f", {speedup:.2f} times {BASELINE}"
            if name == LIBRARY:
                line += f", {'meets' if speedup >= TARGETS[n] else 'MISSES'} {TARGETS[n]:g}"
        print(line, flush=True)
        records.append(record)
    return records


def main(
    repeats: int = typer.Option(3, min=1),
    peers: str = "transformers,vLLM",
    sizes: str = typer.Option("1,16", help="The values of n, with commas."),
    output: Path | None = None,
) -> None:
    from benchmarks import machine  # It loads JAX, which the peers' processes do without.

    names = [LIBRARY, *filter(None, peers.split(","))]
    if not set(names) <= set(LOADERS):
        raise typer.BadParameter(f"--peers takes transformers and vLLM, got {peers!r}")
    selected_sizes = [n for n in TARGETS if str(n) in sizes.split(",")]
    if len(selected_sizes) != len(sizes.split(",")):
        raise typer.BadParameter(f"--sizes takes 1 and 16, got {sizes!r}")
    results = {
        **machine.describe(),
        "model": MODEL,
        "new_tokens": NEW_TOKENS,
        "settings": SETTINGS,
        "not_run": [],
    }
    with contextlib.ExitStack() as stack:
        workers = {}
        for name in names:
            worker = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            loading = worker.submit(_load_in_worker, name)
            if name != LIBRARY and (error := loading.exception()):
                print(f"{name} cannot run: {error!r}")
                results["not_run"].append(name)
                continue
            workers[name] = worker
            if version := loading.result():
                results["versions"][name] = version
        print(f"{MODEL} in float32, {NEW_TOKENS} new tokens, on {results['hardware']}.")
        print("Tokens a second: medians, with quartiles in brackets.")
        results["generations"] = [record for n in selected_sizes for record in compare(workers, n, repeats)]
    output = output or machine.RESULTS / "generation.json"
    machine.write_results(output, results)
    print(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(main)
