"""Extracts a record from free text. The schema makes the answer valid JSON, however small the model.

Run it with `python -m examples.json_extraction`.
"""

import json
from typing import Any

import jax_sampling as js
from jax_sampling.controllers import JsonSchema
from jax_sampling_models import load

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "city": {"type": "string", "maxLength": 40},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
TEXTS = ["Maria is 34 years old and lives in Lisbon.", "Tom, who is 58, has just moved to Oslo."]


def extract(engine: js.Engine, texts: list[str]) -> list[dict[str, Any]]:
    task = "Give the person's name, age and city as JSON."
    conversations = [[{"role": "user", "content": f"{text}\n\n{task}"}] for text in texts]
    results = engine.chat(conversations, js.SamplingParams(temperature=0), controller=JsonSchema(PERSON))
    return [json.loads(result.outputs[0].text) for result in results]


def main() -> None:
    with js.Engine(load("HuggingFaceTB/SmolLM2-135M-Instruct"), max_batch_size=4) as engine:
        for person in extract(engine, TEXTS):
            print(person)


if __name__ == "__main__":
    main()
