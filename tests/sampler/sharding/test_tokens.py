"""The same results however the logits are split."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from tests import oracle
from tests.sampler.setups import BARE_ON, BARE_ROWS, TOP
from tests.sampler.sharding.meshes import TRUNCATIONS, assert_same, put, seeded, sharding, tied_logits

ONE_DEVICE = BARE_ON["cpu"]
WIDTH = 4_744  # Eight shards of 593, which start inside blocks and inside a bitmask's words.


def spoiled_logits(seed):
    logits = tied_logits(BARE_ROWS, WIDTH, seed=seed)
    logits[:, ONE_DEVICE.vocab_size :] = np.nan
    logits[8, 4_000], logits[9], logits[10, 600:], logits[12] = np.nan, -np.inf, -np.inf, 0
    return logits


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    "split",
    [
        sharding("a", P("rows"), rows=2),
        sharding("ea", P(None, "columns"), unused=1, columns=4),
        sharding("eee", P(None, ("z", "x", "y")), x=2, y=2, z=2),
    ],
    ids=["2-by-row", "4-by-column", "8-by-a-tuple"],
)
def test_tokens_and_logprobs_equal_those_of_one_device(split):
    sampler = dataclasses.replace(ONE_DEVICE, logits_width=WIDTH, backend="auto", logits_sharding=split)
    # The first batch needs whole rows, and the second only a shortlist.
    for params in seeded(TRUNCATIONS, BARE_ROWS - 1), seeded(TRUNCATIONS[:3:2], BARE_ROWS - 1):
        state, single = (each.init(params, num_rows=BARE_ROWS) for each in (sampler, ONE_DEVICE))
        for step in range(4):
            logits = spoiled_logits(step)
            out = sampler.sample(state, jax.device_put(logits, split), max_logprobs=TOP)
            expected = ONE_DEVICE.sample(single, logits[:, : ONE_DEVICE.logits_width], max_logprobs=TOP)
            assert_same(out, expected)
            assert (np.asarray(out.token_ids) >= 0).sum() == BARE_ROWS - 3
            assert out.token_ids.sharding.is_fully_replicated
            state, single = (
                sampler.update(state, out.token_ids),
                ONE_DEVICE.update(single, expected.token_ids),
            )


def test_the_distribution_is_the_oracles_and_states_keep_their_shardings_on_auto_axes():
    split = sharding("aa", P("data", "model"), data=1, model=2)
    sampler = js.Sampler(
        299, logits_width=300, penalizers=[js.penalizers.CountPenalties()], logits_sharding=split
    )
    params, logits = TRUNCATIONS[2:6], tied_logits(4, 300)
    state = sampler.init(params)
    for each, row, got in zip(
        params, logits, np.asarray(sampler.log_distribution(state, logits)), strict=True
    ):
        np.testing.assert_allclose(got, [*oracle.log_distribution(each, row[:299]), -np.inf], atol=1e-5)
    later = sampler.update(sampler.write(state, [3, 2, 1, 0], state), [1, 2, 3, 4], donate=True)
    assert [leaf.sharding for leaf in jax.tree.leaves(later)] == [
        leaf.sharding for leaf in jax.tree.leaves(state)
    ]


def test_the_stateless_draw_in_a_callers_shard_map_equals_that_of_one_device():
    split = sharding("ee", P("data", "model"), data=2, model=2)
    logits, key = tied_logits(16, 600), jax.random.key(3)
    top_k = np.tile([0, 5, 100, 1], 4)

    def draw(logits, top_k, **where):
        return js.sample(key, logits, 2.0, top_k, 0.9, vocab_size=597, **where)

    inside = jax.shard_map(
        lambda *arguments: draw(*arguments, logits_sharding=split),
        mesh=split.mesh,
        in_specs=(split.spec, P("data")),
        out_specs=P("data"),
    )
    tokens = jax.jit(inside)(jax.device_put(logits, split), put(top_k, split, "data"))
    np.testing.assert_array_equal(tokens, draw(logits, top_k, backend="accelerator"))


def test_ops_take_the_sharding_from_the_logits():
    split = sharding("ee", P("data", "model"), data=2, model=2)
    logits, k = tied_logits(2, 600), np.array([7, 300])
    kept = js.ops.top_k(jax.device_put(logits, split), k)
    assert kept.sharding == split
    np.testing.assert_array_equal(
        jnp.isfinite(kept), [oracle.top_k(*row) for row in zip(logits, k, strict=True)]
    )


def test_each_row_has_its_own_penalties_whichever_device_holds_its_slot():
    penalizers, split = [js.penalizers.CountPenalties()], sharding("e", P("rows"), rows=2)
    sampler = js.Sampler(256, penalizers=penalizers, truncations=(), logits_sharding=split)
    logits = np.zeros((4, 256), np.float32)
    logits[:, 7], logits[:, 9] = 2, 1
    for penalized in range(4):
        params = [
            js.SamplingParams(temperature=0, presence_penalty=2 * (slot == penalized)) for slot in range(4)
        ]
        state = sampler.init(params, output_ids=[[7]] * 4)
        for rows in itertools.permutations(range(4)):
            drawn = sampler.sample(state, logits, rows=np.array(rows)).token_ids
            assert drawn.tolist() == [9 if slot == penalized else 7 for slot in rows]
