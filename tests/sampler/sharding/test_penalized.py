"""Every penalizer and every method, on shards that are narrower than a block."""

import dataclasses

import chex
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from jax_sampling import SamplingParams
from tests import oracle
from tests.sampler import setups
from tests.sampler.setups import ROWS, TOP, VOCAB_SIZE
from tests.sampler.sharding.meshes import assert_same, put, seeded, sharding, tied_logits

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

WIDTH = 344  # Four shards of 86.
SPLIT = sharding("ae", P("data", "model"), data=2, model=4)
SINGLE = setups.FULL_ON["accelerator"]
SHARDED = dataclasses.replace(SINGLE, logits_width=WIDTH, logits_sharding=SPLIT, replicate_outputs=False)

PROMPTS = [[85, 86, 300, 171, 85, 86]] * ROWS
OUTPUTS = [[300, 172, 85, 86][: 4 - row % 2] for row in range(ROWS)]
PARAMS = seeded(
    [
        SamplingParams(repetition_penalty=3, frequency_penalty=-2, presence_penalty=0.5, top_k=20),
        SamplingParams(logit_bias={85: 3, 86: 4, 332: -np.inf}, repetition_penalty=1.5),
        SamplingParams(dry_multiplier=2, dry_allowed_length=1, top_p=0.9),
        SamplingParams(no_repeat_ngram_size=2, temperature=0),
        SamplingParams(allowed_token_ids=[2, 85, 86, 257, 258], min_tokens=9, stop_token_ids=[258]),
        SamplingParams(bad_token_sequences=[[85, 86], [200]], extra_args={"recency": -2}),
        SamplingParams(allowed_token_ids=[2], min_tokens=9),
        SamplingParams(extra_args={"recency": 1}, top_k=100),
    ],
    ROWS,
)


@pytest.fixture(scope="module")
def states():
    return [each.init(PARAMS, PROMPTS, output_ids=OUTPUTS) for each in (SHARDED, SINGLE)]


def inputs(*leading):
    allowed = np.random.default_rng(1).random((*leading, VOCAB_SIZE)) < 0.8
    allowed[..., [2, 85, 86]] = True
    masks = {"bitmask": oracle.pack_bitmask(allowed), "bias": tied_logits(*leading, setups.WIDTH, seed=2) / 4}
    return tied_logits(*leading, WIDTH), masks


def assert_same_state(sharded, single):
    """The counts of the two differ in their padding."""
    for got, expected in zip(*map(jax.tree.leaves, (sharded, single)), strict=True):
        got = np.asarray(got)
        np.testing.assert_array_equal(got[:, : setups.WIDTH] if got.shape[1:] == (WIDTH,) else got, expected)


@pytest.mark.parametrize("rows", [[3, 2, -1, 0, 7, 6, 5, 4], [7, 2, 5, -1, 0, 6, 1, 4]], ids=["near", "far"])
def test_penalties_equal_the_oracles_wherever_the_slots_are(states, rows):
    logits, masks = inputs(ROWS)
    edited = np.asarray(SHARDED.apply_penalties(states[0], jax.device_put(logits, SPLIT), rows=rows, **masks))
    for index, slot in enumerate(rows):
        row = setups.row_of(PARAMS[slot], PROMPTS[slot], OUTPUTS[slot])
        row = row if slot >= 0 else setups.row_of(SamplingParams())
        expected = setups.penalize(row, logits[index], masks["bitmask"][index], masks["bias"][index])
        np.testing.assert_allclose(edited[index], expected, rtol=1e-6, atol=1e-6)


def test_verify_equals_that_of_one_device(states):
    logits, masks = inputs(ROWS, 3)
    logits[:, :2, 86] += 6
    drafts, proposals = np.full((ROWS, 2), 86), jax.nn.log_softmax(logits[:, :2, : setups.WIDTH] / 2)
    proposals = np.pad(proposals, ((0, 0), (0, 0), (0, WIDTH - setups.WIDTH)))
    out = SHARDED.verify(states[0], logits, drafts, proposals, **masks, max_logprobs=TOP)
    narrow = logits[..., : setups.WIDTH], drafts, proposals[..., : setups.WIDTH]
    assert_same(out, SINGLE.verify(states[1], *narrow, **{**setups.options(ROWS, 3), **masks}))
    assert set((np.asarray(out.token_ids) >= 0).sum(-1)) == {1, 2, 3}
    assert out.token_ids.sharding.is_equivalent_to(put(drafts, SPLIT, "data").sharding, 2)


def test_states_move_as_on_one_device_and_keep_their_shardings(states):
    rows = np.array([7, 2, 5, -1, 0, 6, 1, 4], np.int32)
    tokens, seeds = np.arange(ROWS, dtype=np.int32) * 43, np.arange(2 * ROWS, dtype=np.uint32).reshape(-1, 2)
    moves = [
        lambda sampler, state: sampler.update(state, tokens),
        lambda sampler, state: sampler.update(state, np.stack([tokens, tokens + 1], 1), rows=rows),
        lambda sampler, state: sampler.filter(sampler.merge(state, state), rows * 2 + 1),
        lambda sampler, state: sampler.write(state, rows, state),
        lambda sampler, state: sampler.restart(state, tokens[:, None], seeds, rows > 3),
    ]

    @jax.jit
    @chex.assert_max_traces(1)
    def callers_step(state):
        return state.output_lengths

    sharded, single = states
    assert (ROWS // 2, WIDTH // 4) in {
        each.addressable_shards[0].data.shape for each in jax.tree.leaves(sharded)
    }
    for move in [lambda sampler, state: state, *moves]:
        sharded, single = move(SHARDED, sharded), move(SINGLE, single)
        assert_same_state(sharded, single)
        assert [each.sharding for each in jax.tree.leaves(sharded)] == [
            each.sharding for each in jax.tree.leaves(states[0])
        ]
        callers_step(sharded)
    assert js.seeds_to_ints(sharded.seeds) == js.seeds_to_ints(single.seeds)
