"""Greedy decoding of a real model: `Engine` beside one program that holds the prefill and `decode_loop`.

python -m benchmarks.model_on_device [--model NAME] [--rows 4] [--tokens 16]
"""

import jax
import numpy as np
import typer

import jax_sampling as js
from jax_sampling._util.timing import Spread, Step, interleave
from jax_sampling_models import Transformer, load

PROMPT_LENGTH = 8


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rows: int = 4, tokens: int = 16, seconds: float = 8
) -> None:
    loaded, max_length = load(model), PROMPT_LENGTH + tokens
    prompt_ids = np.random.default_rng(0).integers(loaded.vocab_size, size=(rows, PROMPT_LENGTH))
    params = js.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    sampler = js.Sampler(loaded.vocab_size, logits_width=loaded.logits_width, truncations=(), penalizers=())
    state = sampler.init([params] * rows)

    @jax.jit
    def generate(weights: Transformer, state: js.SamplerState, prompt_ids: jax.Array) -> jax.Array:
        logits, cache = weights.prefill(prompt_ids, max_length)
        run = js.decode_loop(sampler, state, weights.step, logits=logits, cache=cache, num_steps=tokens)
        return run.token_ids

    def in_one_program() -> list[list[int]]:
        return generate(loaded.weights, state, prompt_ids).tolist()

    def in_engine() -> list[list[int]]:
        return [list(result.outputs[0].token_ids) for result in engine.generate(prompt_ids.tolist(), params)]

    with js.Engine(loaded, rows, max_length=max_length, truncations=(), penalizers=()) as engine:
        timings = interleave({"Engine": Step(in_engine), "one program": Step(in_one_program)}, seconds)
        same = "the same" if in_one_program() == in_engine() else "OTHER"
    print(f"{rows} rows of {tokens} tokens on {jax.devices()[0].device_kind}, with {same} tokens in both")
    for name, timing in timings.items():
        speed = rows * tokens / Spread.of(timing.rounds).median
        ratio = Spread.of(timing.rounds / timings["Engine"].rounds).median
        first = timing.first_call
        print(f"  {name:<12} {speed:6.0f} tokens/s, {ratio:.2f} of Engine's time, first call {first:.1f} s")


if __name__ == "__main__":
    typer.run(main)
