"""One small sampler, automaton and model, so that the tests of loops share their programs."""

import functools

import jax.numpy as jnp
import numpy as np

import jax_sampling as js
from examples.scripted_model import ScriptedModel
from jax_sampling.automata import Capacity
from jax_sampling.controllers import Choice, Regex
from jax_sampling.penalizers import CountPenalties

PIECES = [bytes([letter]) for letter in b"abcdefghijk"] + [b"<eos>"]
VOCAB, EOS, DIGESTS = 12, 11, 97
TABLE = 1.5 * np.random.default_rng(0).standard_normal((DIGESTS, VOCAB)).astype(np.float32)
OPTIONS = {"penalizers": [CountPenalties()], "truncations": ["top_k"], "backend": "cpu"}
SAMPLER = js.Sampler(VOCAB, eos_token_ids=[EOS], **OPTIONS)
GRAMMARS = [Regex("[a-d]{4}[e-h]{3}", fast_forward=False), Choice(["ab", "cde"], fast_forward=False)]


def digest(history):
    """The model's logits are the row of TABLE that its whole history hashes to, so any stray token shows."""
    return functools.reduce(lambda value, token_id: (value * 31 + token_id + 1) % DIGESTS, history, 0)


def digests_of(histories):
    return jnp.array([digest(history) for history in histories], jnp.int32)


def next_digests(digests, token_ids):
    return (digests * 31 + token_ids + 1) % DIGESTS


MODEL = ScriptedModel(lambda history: TABLE[digest(history.tolist())], PIECES)


def compiled(grammars, eos_token_ids):
    capacity = Capacity(grammars=2, states=32, masks=16)
    return js.Automaton.compile(grammars, MODEL.tokenizer, eos_token_ids=eos_token_ids, capacity=capacity)


@functools.cache
def automaton():
    return compiled(GRAMMARS, [EOS])


def engine():
    return js.Engine(MODEL, max_batch_size=4, batch_buckets=[4], **OPTIONS)


def unpadded(token_ids):
    return [[int(token_id) for token_id in row if token_id >= 0] for row in np.asarray(token_ids)]


def padded(rows, length):
    return np.array([[*row, *[-1] * (length - len(row))] for row in rows], np.int32)
