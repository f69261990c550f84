"""The few samplers and shapes that the tests share. Each new one costs seconds of compilation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_sampling as js
from tests import oracle

BACKENDS = ("cpu", "accelerator")
TOP = 5
"""The `max_logprobs` of every call that asks for logprobs."""


class Recency(js.Penalizer):
    """A user's penalizer: the last token of the prompt and output loses the value times their length."""

    name = "recency"

    def init(self, value, prompt_ids, vocab):
        present = prompt_ids >= 0
        last = prompt_ids[jnp.where(present, jnp.arange(len(prompt_ids)), 0).argmax()]
        return {"last": last, "length": present.sum(dtype=jnp.int32)}

    def apply(self, value, state, logits, vocab):
        return logits - jnp.where(vocab.ids == state["last"], value * jnp.float32(state["length"]), 0)

    def update(self, value, state, token_id, vocab):
        return {"last": token_id, "length": state["length"] + 1}


# Every penalizer, over three blocks of tokens, the last with padding.
ROWS, VOCAB_SIZE, WIDTH, WORDS, EOS, MAX_HISTORY = 8, 333, 341, 11, 2, 40
FULL = js.Sampler(
    VOCAB_SIZE,
    logits_width=WIDTH,
    eos_token_ids=[EOS],
    penalizers=[*js.DEFAULT_PENALIZERS, Recency()],
    limits=js.Limits(max_history=MAX_HISTORY, max_logit_biases=8, max_bad_token_sequences=8),
)
FULL_ON = {
    "cpu": dataclasses.replace(FULL, backend="cpu", logprobs_mode="raw"),
    "accelerator": dataclasses.replace(FULL, backend="accelerator", logprobs_mode="scaled"),
}

# No penalizer, over enough blocks that the CPU's lazy cut cannot watch them all.
BARE_ROWS = 32
BARE = js.Sampler(4_700, logits_width=4_739, penalizers=(), logprobs_mode="processed")
BARE_ON = {backend: dataclasses.replace(BARE, backend=backend) for backend in BACKENDS}

# Many rows of few tokens, for counting what is drawn from drafts.
TRIALS = 2_048
TINY = js.Sampler(
    4, penalizers=[js.penalizers.CountPenalties()], truncations=["min_p", "top_k", "top_p", "xtc"]
)
TINY_ON = {backend: dataclasses.replace(TINY, backend=backend) for backend in BACKENDS}

# For BARE_ROWS rows in bfloat16, and in float16 with 8 top logprobs.
ODD = js.Sampler(385, penalizers=(), backend="cpu")
PADDED = js.Sampler(5, logits_width=8, penalizers=(), logprobs_mode="scaled", backend="accelerator")

WIDE_ROWS = 6
WIDE = js.Sampler(151_669, logits_width=151_936, penalizers=(), logprobs_mode="processed", backend="cpu")


def row_of(params, prompt=(), output=()):
    """The oracle's view of a row of `FULL`."""
    return oracle.Row(
        params, prompt, output, vocab_size=VOCAB_SIZE, eos_token_ids=[EOS], max_history=MAX_HISTORY
    )


def state_of(rows):
    """A state of `FULL` with these rows of the oracle, then empty ones."""
    prompts, outputs = [row.prompt for row in rows], [row.output for row in rows]
    return FULL.init([row.params for row in rows], prompts, output_ids=outputs, num_rows=ROWS)


def penalize(row, logits, bitmask=None, bias=None):
    """The oracle's penalties, and then `Recency`."""
    edited = oracle.penalize(row, logits, bitmask, bias)
    if row.history:
        edited[row.history[-1]] -= (row.params.extra_args or {}).get("recency", 0) * len(row.history)
    return edited


def masks(*leading):
    """A bitmask and a bias for `FULL` that change nothing."""
    return {
        "bitmask": np.full((*leading, WORDS), -1, np.int32),
        "bias": np.zeros((*leading, WIDTH), np.float32),
    }


def options(*leading):
    """Every optional argument of `sample` or `verify`, so that all calls share one program."""
    return {**masks(*leading), "temperature": np.full(ROWS, np.nan, np.float32), "max_logprobs": TOP}


def spread(rows, shape, dtype=np.float32):
    """Short rows of logits at the start of a batch that is otherwise -inf. One row alone is repeated."""
    rows = np.asarray(rows, np.float64)
    batch = np.full(shape, -np.inf)
    batch[: len(rows) if rows.ndim > 1 else None, ..., : rows.shape[-1]] = rows
    return batch.astype(dtype)


def column(values, length=ROWS):
    return np.array([*values, *[-1] * (length - len(values))], np.int32)


def seeded(params, count, first_seed=0):
    return [params.replace(seed=first_seed + index) for index in range(count)]


def on_host(tree):
    return jax.tree.map(np.asarray, tree)


def draws(sampler, state, logits, steps, sample=None, **arguments):
    """The tokens of successive positions, `[steps, rows]`."""
    drawn, logits = [], jnp.asarray(logits)
    for _ in range(steps):
        drawn.append((sample or sampler.sample)(state, logits, **arguments).token_ids)
        state = sampler.update(state, drawn[-1])
    return np.array(drawn)


def trials(params, key=0, prompt=()):
    """A state of `TINY` whose rows differ in their seeds alone."""
    state = TINY.filter(TINY.init([params]), np.zeros(TRIALS, np.int32))
    prompts = np.tile(column(prompt, 2), (TRIALS, 1))
    return TINY.restart(state, prompts, js.make_seeds(jax.random.key(key), TRIALS))
