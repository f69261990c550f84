"""Importance ratios, for each thing that makes a draw differ from the model's softmax."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from jax_sampling.ops.arrays.masks import pack_bitmask
from tests.sampler.sharding.meshes import sharding

pytestmark = pytest.mark.slow

VOCAB, WIDTH, D, EOS, MAX_TOKENS, MAX_KEPT = 70, 72, 6, 69, 8, 4
rng = np.random.default_rng(0)
HIDDEN = rng.standard_normal((VOCAB, D), np.float32)
"""A bigram model: the hidden state after each token."""
HEAD = 0.6 * rng.standard_normal((D, WIDTH), np.float32)
SAMPLER = js.Sampler(VOCAB, logits_width=WIDTH, eos_token_ids=[EOS], truncations=["top_k", "top_p", "xtc"])
EVEN = list(range(0, VOCAB, 2))


@dataclasses.dataclass
class Case:
    params: dict = dataclasses.field(default_factory=dict)
    mask_in_step: float = 0
    """What `step` adds to the logits of odd ids."""

    node: int = -1
    overflows: bool = True


# The trainer's distribution is the very one that was drawn from.
EXACT = {
    "temperature": Case({"temperature": 1.7}),
    "-inf in step": Case(mask_in_step=-np.inf),
    "-1e9 in step": Case({"temperature": 0.6}, mask_in_step=-1e9),
    "-1e4 in step, with top-k": Case({"top_k": 3}, mask_in_step=-1e4, overflows=False),
    "automaton": Case(node=0),
    "allowed ids": Case({"allowed_token_ids": EVEN}),
    "few ids left by a mask in step": Case({"allowed_token_ids": [1, 2, 3, 4, 5, 6]}, -1e9, overflows=False),
    "banned sequences": Case({"bad_token_sequences": [[i] for i in EVEN], "no_repeat_ngram_size": 1}),
    "bans by bias": Case({"logit_bias": dict.fromkeys(EVEN, -100)}),
    "bans by bias, at temperature 2": Case({"logit_bias": dict.fromkeys(EVEN, -100), "temperature": 2}),
    "-100 in step, at temperature 2": Case({"temperature": 2}, mask_in_step=-100),
    "a bias on listed ids": Case({"logit_bias": {3: 9, 40: 9}}),
    "min_tokens": Case({"min_tokens": MAX_TOKENS, "stop_token_ids": list(range(8))}),
    "penalties, with top-k": Case(
        {"repetition_penalty": 2, "presence_penalty": -1, "top_k": 4}, overflows=False
    ),
}
# Only `drawn_logprobs` knows of these.
INEXACT = {
    "top-p": Case({"top_p": 0.9}),
    "top-p, under an automaton": Case({"top_p": 0.9}, node=0),
    "xtc": Case({"xtc_probability": 1, "xtc_threshold": 0.03}),
    "penalties on unlisted ids": Case({"frequency_penalty": 2}),
    "greedy": Case({"temperature": 0}),
}
CASES = EXACT | INEXACT
PROMPTS = np.arange(len(CASES))[:, None]
PARAMS = [js.SamplingParams(**{"min_tokens": MAX_TOKENS} | case.params) for case in CASES.values()]
NODES = np.int32([case.node for case in CASES.values()])
MASKS_IN_STEP = np.float32([np.where(np.arange(WIDTH) % 2, case.mask_in_step, 0) for case in CASES.values()])


class EvenIds:
    """An automaton of one node."""

    def bitmask(self, nodes):
        return jnp.where(nodes[:, None] < 0, -1, pack_bitmask(EVEN, VOCAB))

    def advance(self, nodes, token_ids):
        return nodes

    def is_finished(self, nodes):
        return jnp.zeros_like(nodes, bool)


def step(cache, token_ids):
    return jnp.asarray(HIDDEN)[token_ids] @ HEAD + MASKS_IN_STEP, cache


def roll_out(state, max_kept, sampler=SAMPLER, max_tokens=MAX_TOKENS):
    options = {"key": jax.random.key(0), "prompt_ids": PROMPTS, "cache": (), "max_tokens": max_tokens}
    options |= {"automaton": EvenIds(), "nodes": NODES, "max_kept": max_kept}
    return js.rl.rollout(sampler, state, step, logits=step((), PROMPTS[:, 0])[0], **options)


@functools.cache
def rollouts(max_kept=MAX_KEPT):
    return jax.device_get(jax.jit(roll_out, static_argnums=1)(SAMPLER.init(PARAMS), max_kept))


def hidden_states():
    return HIDDEN[np.column_stack([PROMPTS, rollouts().token_ids[:, :-1]])]


@functools.cache
def true_logprobs():
    """By decoding the same tokens step by step."""
    state, previous, columns = SAMPLER.init(PARAMS, PROMPTS.tolist()), PROMPTS[:, 0], []
    state = SAMPLER.restart(state, PROMPTS, rollouts().seeds)
    for token_ids in rollouts().token_ids.T:
        log_p = SAMPLER.log_distribution(state, step((), previous)[0], EvenIds().bitmask(NODES))
        columns.append(np.asarray(log_p)[np.arange(len(CASES)), token_ids])
        state, previous = SAMPLER.update(state, token_ids), token_ids
    return np.column_stack(columns)


def row_of(name):
    return list(CASES).index(name)


def test_a_trainer_that_knows_only_the_model_starts_at_ratios_of_one():
    got, hidden = rollouts(), hidden_states()
    assert got.sampled.all()
    assert got.kept.overflowed.any(-1).tolist() == [case.overflows for case in CASES.values()]
    from_hidden = js.rl.trainer_logprobs(hidden, HEAD, got.token_ids, kept=got.kept).logprobs
    from_logits = js.rl.kept_logprobs(hidden @ HEAD, got.token_ids, got.kept)
    np.testing.assert_allclose(np.exp(np.stack([from_hidden, from_logits]) - got.logprobs), 1, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_the_logprobs_are_the_true_ones_unless_an_overflow_hides_something(name):
    error = np.abs(rollouts().logprobs - true_logprobs())[row_of(name)].max()
    assert error < 1e-5 if name in EXACT else error > 1e-3


def test_an_overflowed_nucleus_is_off_by_at_most_top_p():
    got, rows = rollouts(), [row_of("top-p"), row_of("top-p, under an automaton")]
    weights = np.exp(got.logprobs - got.drawn_logprobs)[rows]
    assert (weights >= 0.9 - 1e-5).all() and (weights <= 1 + 1e-5).all()


@pytest.mark.parametrize("max_kept", [MAX_KEPT, None])
def test_drawn_logprobs_are_the_true_ones(max_kept):
    np.testing.assert_array_equal(rollouts(max_kept).token_ids, rollouts().token_ids)
    np.testing.assert_allclose(rollouts(max_kept).drawn_logprobs, true_logprobs(), atol=1e-5)
    assert not rollouts(max_kept).drawn_logprobs[row_of("greedy")].any()


def test_without_kept_sets_the_raw_logprobs_match_unless_step_masks():
    got = rollouts(None)
    trainers = js.rl.trainer_logprobs(hidden_states(), HEAD, got.token_ids, vocab_size=VOCAB).logprobs
    matches = (np.abs(trainers - got.logprobs) < 1e-5).all(-1)
    assert matches.tolist() == [case.mask_in_step == 0 for case in CASES.values()]


@pytest.mark.parametrize("max_kept", [1, 11])
def test_a_drawn_token_never_counts_as_banned(monkeypatch, max_kept):
    monkeypatch.setattr("jax_sampling.ops.backends.general.kept_sets.BANNED_BELOW", -0.25)
    sampler = js.Sampler(11, penalizers=(), truncations=(), backend="accelerator")
    logits = np.tile(-0.2 * np.arange(11, dtype=np.float32), (64, 1))
    state = sampler.init([js.SamplingParams(seed=seed) for seed in range(64)])
    out = sampler.sample(state, logits, max_kept=max_kept)
    assert (out.token_ids > 7).any() and (out.kept.token_ids < 0).any() == (max_kept == 11)
    assert np.isfinite(js.rl.kept_logprobs(logits, out.token_ids, out.kept)).all()


@pytest.mark.slow
def test_dropping_the_masks_inside_jit_frees_their_memory():
    sampler = dataclasses.replace(SAMPLER, penalizers=(), truncations=["top_k"])
    state, max_tokens = sampler.init([js.SamplingParams()] * len(CASES)), 100_000

    def size(dropped):
        def run(state):
            kept = roll_out(state, MAX_KEPT, sampler, max_tokens).kept
            return dataclasses.replace(kept, allowed=None) if dropped else kept

        memory = jax.jit(run).lower(state).compile().memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes

    assert size(False) - size(True) >= 0.99 * len(CASES) * max_tokens * 4 * -(-VOCAB // 32)


@pytest.mark.slow
@pytest.mark.parametrize("max_kept", [MAX_KEPT, None])
def test_a_split_vocabulary_records_the_same(max_kept):
    split = sharding("a", P(None, "model"), model=2)
    sampler = dataclasses.replace(SAMPLER, logits_sharding=split)
    with jax.set_mesh(split.mesh):
        got = jax.jit(roll_out, static_argnums=(1, 2))(sampler.init(PARAMS), max_kept, sampler)
    for each, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(rollouts(max_kept)), strict=True):
        np.testing.assert_allclose(each, wanted, rtol=0, atol=1e-5)
