"""Makes the batch results and the seeded tokens that the tests hold later code to.

    python -m tests.release.record results   # In the release that introduces the format, and never again.
    python -m tests.release.record openai    # The same, for the OpenAI Batch format.
    python -m tests.release.record tokens    # Only when a release means to change what a seed draws.

The stored ones are those of 0.1.0.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jax_sampling as js
from examples.scripted_model import ScriptedModel
from jax_sampling.cli import main
from tests.controllers.loop import EOS, TEXT
from tests.sampler.setups import FULL, FULL_ON, ROWS, WIDTH, options

FILES = Path(__file__).parent / "format_1"
REQUESTS, COMPLETE, HALF_FINISHED = (FILES / f"{n}.jsonl" for n in ("requests", "complete", "half_finished"))
OPENAI_REQUESTS, OPENAI_COMPLETE, OPENAI_HALF_FINISHED = (
    FILES / f"openai_{name}.jsonl" for name in ("requests", "complete", "half_finished")
)
TOKENS = Path(__file__).parent / "seeded_tokens.jsonl"
STEPS = 10


def alphabet(history):
    """The stored results' model. It goes on from the last letter, or from "a", and "!" gives NaN."""
    last = history[-1]
    wanted = EOS if last == ord("z") else last + 1 if ord("a") <= last < ord("z") else ord("a")
    return (np.nan if last == ord("!") else 30.0) * (np.arange(len(TEXT.token_bytes)) == wanted)


def batch(results, *flags, script=alphabet, requests=REQUESTS):
    """Runs the stored requests, with the model and shapes of the command line's other tests."""
    model = ScriptedModel(script, TEXT.token_bytes, eos_token_ids=[EOS])
    shared = ["--raw", "--max-batch-size", "4", "--max-tokens", "4", "--seed", "11"]
    threshold = jax.config.jax_persistent_cache_min_compile_time_secs
    try:
        with mock.patch("jax_sampling_models.load", return_value=model):
            return main(["batch", str(requests), "-o", str(results), *shared, *flags])
    finally:  # The command changes this for the whole process.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", threshold)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def draw(sampler, requests):
    """Each request's tokens. All see the same logits, so that a request's row does not matter."""
    random = np.random.RandomState(0)  # NumPy never changes this stream.
    # The same tokens lead at each step, or the penalties would have no repeats to act on.
    steps = 2.5 * random.standard_normal(WIDTH) + 0.5 * random.standard_normal((STEPS, WIDTH))
    prompt = np.argsort(-steps[0, : FULL.vocab_size])[:3].tolist()
    drawn = []
    for start in range(0, len(requests), ROWS):
        params = [js.SamplingParams(**fields) for fields in requests[start : start + ROWS]]
        state, tokens = FULL.init(params, [prompt] * len(params), num_rows=ROWS), []
        for logits in steps.astype(np.float32):
            tokens.append(sampler.sample(state, np.tile(logits, (ROWS, 1)), **options(ROWS)).token_ids)
            state = FULL.update(state, tokens[-1])
        drawn += np.transpose(tokens)[: len(params)].tolist()
    return drawn


def write_first_half(complete_path, half_finished_path):
    """Results are appended as they finish, so a kill leaves the start of the complete file."""
    lines = complete_path.read_bytes().splitlines(keepends=True)
    half = len(lines) // 2
    half_finished_path.write_bytes(b"".join(lines[:half]) + lines[half][: len(lines[half]) // 2])


def record_results():
    if batch(COMPLETE, "--overwrite"):
        sys.exit("the batch failed")
    write_first_half(COMPLETE, HALF_FINISHED)


def record_openai_results():
    if (status := batch(OPENAI_COMPLETE, "--overwrite", requests=OPENAI_REQUESTS)) != 1:
        sys.exit(f"expected exit status 1, for the one invalid request, got {status}")
    write_first_half(OPENAI_COMPLETE, OPENAI_HALF_FINISHED)


def record_tokens():
    requests = [row["params"] for row in read(TOKENS)]
    rows = zip(requests, draw(FULL_ON["cpu"], requests), strict=True)
    TOKENS.write_text("".join(json.dumps({"params": p, "tokens": tokens}) + "\n" for p, tokens in rows))


if __name__ == "__main__":
    for name in sys.argv[1:] or sys.exit(__doc__):
        {"results": record_results, "openai": record_openai_results, "tokens": record_tokens}[name]()
