"""`decode_loop` in windows of several sizes, against a host loop that fetches each step's tokens.

The model only looks its logits up, so the times are those of sampling and of the trips to the host.

python -m benchmarks.decode_loop [--rows 32] [--vocab-size 32000]
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import typer

import jax_sampling as js
from jax_sampling._util.timing import Spread, Step, interleave

STEPS, TABLE_ROWS = 64, 64
BASELINE = "host loop"

type Window = Callable[[jax.Array, js.SamplerState, jax.Array], tuple[jax.Array, js.SamplerState, jax.Array]]


def one_step(sampler: js.Sampler, table: jax.Array, state: js.SamplerState, logits: jax.Array) -> Any:
    token_ids = sampler.sample(state, logits).token_ids
    return token_ids[:, None], sampler.update(state, token_ids), table[token_ids % TABLE_ROWS]


def many_steps(
    sampler: js.Sampler, table: jax.Array, state: js.SamplerState, logits: jax.Array, **options: Any
) -> Any:
    def step(cache: Any, token_ids: jax.Array) -> tuple[jax.Array, Any]:
        return table[token_ids % TABLE_ROWS], cache

    run = js.decode_loop(sampler, state, step, logits=logits, cache=(), **options)
    return run.token_ids, run.state, run.logits


def decode(window: Window, table: jax.Array, state: js.SamplerState, logits: jax.Array) -> np.ndarray:
    columns: list[np.ndarray] = []
    while len(columns) < STEPS:
        token_ids, state, logits = window(table, state, logits)
        columns += list(np.asarray(token_ids).T)
    return np.stack(columns, 1)


def main(rows: int = 32, vocab_size: int = 32_000, seconds: float = 5) -> None:
    sampler = js.Sampler(vocab_size, penalizers=(), truncations=("top_k",))
    state = sampler.init([js.SamplingParams(top_k=50, seed=row) for row in range(rows)])
    table = 3 * jax.random.normal(jax.random.key(0), (TABLE_ROWS, vocab_size), jnp.bfloat16)
    logits = table[jnp.arange(rows) % TABLE_ROWS]
    windows = {
        BASELINE: functools.partial(one_step, sampler),
        "windows of 8": functools.partial(many_steps, sampler, num_steps=8),
        "one of 64, unchecked": functools.partial(many_steps, sampler, num_steps=STEPS, check_every=None),
    }
    runs = {
        name: functools.partial(decode, jax.jit(each), table, state, logits) for name, each in windows.items()
    }
    timings = interleave({name: Step(run) for name, run in runs.items()}, seconds)
    print(f"{rows} rows of {vocab_size:,} on {jax.devices()[0].device_kind}")
    expected = runs[BASELINE]()
    for name, timing in timings.items():
        micros = Spread.of(timing.rounds).median / STEPS * 1e6
        ratio = Spread.of(timing.rounds / timings[BASELINE].rounds).median
        same = "the same" if np.array_equal(runs[name](), expected) else "OTHER"
        print(f"  {name:<22} {micros:7.0f} µs a step, {ratio:.2f} of the {BASELINE}'s time, {same} tokens")


if __name__ == "__main__":
    typer.run(main)
