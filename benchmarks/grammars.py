"""What a JSON schema costs in a decode step, and what fast-forwarding saves, on the real model.

python -m benchmarks.grammars [--only step|record]
"""

import json
import statistics
import time

import typer

import jax_sampling as js
from jax_sampling.controllers import JsonSchema
from jax_sampling.engine import Model
from jax_sampling_models import load

ROWS = 16


def record_of(**properties: dict) -> dict:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


PERSON = record_of(name={"type": "string"}, age={"type": "integer"}, biography={"type": "string"})
PEOPLE = {"type": "array", "items": PERSON, "minItems": 50}
ORDER = record_of(
    customer_first_name={"type": "string", "maxLength": 12},
    customer_last_name={"type": "string", "maxLength": 12},
    shipping_address_city={"type": "string", "maxLength": 12},
    number_of_items_ordered={"type": "integer", "minimum": 1, "maximum": 99},
    order_total_in_euros={"type": "integer", "minimum": 1, "maximum": 999},
    payment_method={"enum": ["card", "cash", "transfer"]},
    is_gift_wrapped={"type": "boolean"},
    delivery_status={"enum": ["pending", "shipped", "delivered"]},
)
ORDER_TEXT = "As JSON: Ann Lee of Oslo bought 3 items for 40 euros by card. No gift wrap. It has shipped."


def decode_step(model: Model, num_steps: int) -> None:
    """Two engines take steps in turns. Without fast-forwarding, each step of both runs one token a row."""
    params = js.SamplingParams(n=ROWS, seed=0, temperature=0.8, top_k=50, min_tokens=200, output_kind="delta")
    engines = [js.Engine(model, ROWS, max_length=256, batch_buckets=[ROWS]) for _ in range(2)]
    prompt = engines[0].encode_chat([{"role": "user", "content": "Invent some people, as a JSON list."}])
    for engine, controller in zip(engines, [None, JsonSchema(PEOPLE, fast_forward=False)], strict=True):
        engine.add_request("people", prompt, params, controller=controller)
        while engine.statistics.generated_tokens < 3 * ROWS:
            engine.step()

    initial_tokens = [engine.statistics.generated_tokens for engine in engines]
    seconds: list[list[float]] = [[], []]
    for step in range(num_steps):
        for which in (step % 2, 1 - step % 2):
            # A row whose controller is late samples in a later step, so that step's time counts too.
            start, expected_tokens = time.perf_counter(), (step + 1) * ROWS + initial_tokens[which]
            while engines[which].statistics.generated_tokens < expected_tokens:
                assert engines[which].has_work(), f"the request ended before {num_steps} steps"
                engines[which].step()
            seconds[which].append(time.perf_counter() - start)
    free, constrained = (1e3 * statistics.median(times) for times in seconds)
    added = statistics.median(b / a for a, b in zip(*seconds, strict=True)) - 1
    print(f"A decode step of {ROWS} rows: {free:.1f} ms free, {constrained:.1f} ms under a schema")
    print(f"  the schema adds {added:.1%}, as the median of {num_steps} pairs (target: at most 5%)")


def fast_forward(model: Model, repeats: int) -> None:
    engine, params = js.Engine(model, 1, max_length=256), js.SamplingParams(temperature=0)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    lengths = {}
    for _ in range(repeats + 1):
        for forwards, times in seconds.items():
            start, schema = time.perf_counter(), JsonSchema(ORDER, fast_forward=forwards)
            (result,) = engine.chat([{"role": "user", "content": ORDER_TEXT}], params, controller=schema)
            times.append(time.perf_counter() - start)
            lengths[forwards] = len(result.outputs[0].token_ids)
            assert list(json.loads(result.outputs[0].text)) == ORDER["required"]
    masked, forwarded = (statistics.median(times[1:]) for times in seconds.values())  # The first compiles.
    print(f"A record of {len(ORDER['required'])} fixed keys, prefill included:")
    print(
        f"  masks alone {masked:.2f} s ({lengths[False]} tokens), "
        f"fast-forwarded {forwarded:.2f} s ({lengths[True]} tokens)"
    )
    print(f"  {masked / forwarded:.2f}x (target: at least 1.5x)")


def main(only: str | None = None, steps: int = 100, repeats: int = 3) -> None:
    if only not in (None, "step", "record"):
        raise typer.BadParameter(f"--only must be step or record, got {only!r}")
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    if only != "record":
        decode_step(model, steps)
    if only != "step":
        fast_forward(model, repeats)


if __name__ == "__main__":
    typer.run(main)
