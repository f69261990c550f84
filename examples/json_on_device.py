"""Extracts records from free text in one compiled program: prompts, model, sampler and schema.

Nothing goes to the host between the prompts' ids and the answers' ids. Run it with
`python -m examples.json_on_device`.
"""

import argparse
import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_sampling as js
from jax_sampling.controllers import JsonSchema
from jax_sampling_models import Model, Transformer, load

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{1,15}$"},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "city": {"type": "string", "pattern": "^[A-Z][a-z]{1,15}$"},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
TEXTS = ["Maria is 34 years old and lives in Lisbon.", "Tom, who is 58, has just moved to Oslo."]

# A worked example needs no chat template, so it suits base models and chat models alike.
PROMPT = """Text: Anna, a nurse from Vienna, turned 41 today.
JSON:
{{"name": "Anna", "age": 41, "city": "Vienna"}}

Text: {text}
JSON:
"""
MAX_TOKENS = 80  # The longest record fits, even at one byte a token.


@functools.partial(jax.jit, static_argnums=0)
def generate(
    sampler: js.Sampler,
    state: js.SamplerState,
    weights: Transformer,
    automaton: js.Automaton,
    prompt_ids: jax.Array,
) -> jax.Array:
    """The weights and the automaton are arguments, so the program holds neither as a constant."""
    rows, length = prompt_ids.shape
    logits, cache = weights.prefill(prompt_ids, max_length=length + MAX_TOKENS)
    run = js.decode_loop(
        sampler,
        state,
        weights.step,
        logits=logits,
        cache=cache,
        num_steps=MAX_TOKENS,
        automaton=automaton,
        nodes=automaton.start(jnp.zeros(rows, jnp.int32)),
    )
    return run.token_ids


def extract(model: Model, texts: Sequence[str]) -> list[dict[str, Any]]:
    tokenizer, eos_ids = model.tokenizer, model.eos_token_ids
    prompts = [tokenizer.encode(PROMPT.format(text=text)) for text in texts]
    length = max(map(len, prompts))
    prompt_ids = np.array([prompt + [-1] * (length - len(prompt)) for prompt in prompts], np.int32)

    automaton = js.Automaton.compile([JsonSchema(PERSON)], tokenizer, eos_token_ids=eos_ids)
    sampler = js.Sampler(
        model.vocab_size,
        logits_width=model.logits_width,
        eos_token_ids=eos_ids,
        truncations=(),
        penalizers=(),
    )
    state = sampler.init([js.SamplingParams(temperature=0, max_tokens=MAX_TOKENS)] * len(texts))
    answers = generate(sampler, state, model.weights, automaton, prompt_ids).tolist()
    return [json.loads(b"".join(tokenizer.token_bytes[i] for i in ids if i >= 0)) for ids in answers]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the hub"
    )
    for person in extract(load(parser.parse_args(arguments).model), TEXTS):
        print(person)


if __name__ == "__main__":
    main()
