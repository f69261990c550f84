"""JAX 0.11.2 crashes when an array of no elements enters a `shard_map`, so none may, on any JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from tests.sampler.sharding.meshes import put, sharding

pytestmark = pytest.mark.oldest

ROWS, WIDTH = 4, 8
LOGITS = np.float32(np.eye(ROWS, WIDTH))


class Stateless(js.Penalizer):
    name = "stateless"

    def init(self, value, prompt_ids, vocab):
        return jnp.zeros((0, vocab.width))

    def apply(self, value, state, logits, vocab):
        return logits + value + state.sum(0)


def bare(types, penalizers=()):
    split = sharding(types, P("data", "model"), data=2, model=2)
    return js.Sampler(WIDTH, penalizers=penalizers, truncations=[], logits_sharding=split)


def edges(jaxpr):
    """The shapes that go into and come out of each `shard_map`."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "shard_map":
            yield from (each.aval.shape for each in (*equation.invars, *equation.outvars))
    for inner in subjaxprs(jaxpr):
        yield from edges(inner)


@pytest.mark.parametrize("types", ["aa", "ee"])
def test_no_call_passes_one(types):
    sampler, nothing = bare(types, [Stateless()]), np.zeros((ROWS, 0), np.int32)

    def calls(logits):
        state, no_rows = sampler.init([], num_rows=ROWS), sampler.init([])
        state = sampler.restart(sampler.update(state, nothing), nothing, state.seeds)
        state = sampler.write(sampler.merge(no_rows, state), [], sampler.filter(state, []))
        return (
            sampler.verify(state, logits[:, None], nothing, bitmask=nothing[:, None], max_logprobs=0),
            sampler.update(state, [], rows=[]).num_rows,
        )

    traced = jax.jit(calls).trace(LOGITS)
    shapes = list(edges(traced.jaxpr.jaxpr))
    assert shapes and not [shape for shape in shapes if 0 in shape]
    assert traced.out_info[0].top_token_ids.shape == (ROWS, 1, 0)


def test_no_state_holds_one_for_a_callers_own_shard_map():
    least = js.Limits(**dict.fromkeys(vars(js.Limits()), 1))
    for penalizers in [(), js.DEFAULT_PENALIZERS]:
        sampler = js.Sampler(WIDTH, penalizers=penalizers, truncations=[], limits=least)
        state = jax.eval_shape(partial(sampler.init, [], num_rows=ROWS))
        assert all(leaf.size for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(("types", "penalizers"), [("aa", ()), ("ee", [Stateless()])], ids=["none", "empty"])
def test_such_samplers_draw(types, penalizers):
    sampler = bare(types, penalizers)
    state = sampler.init([js.SamplingParams(temperature=0)] * ROWS)
    out = sampler.sample(state, put(LOGITS, sampler.logits_sharding, "data", "model"), max_logprobs=0)
    assert out.token_ids.tolist() == [0, 1, 2, 3] and out.top_token_ids.shape == (ROWS, 0)
    assert sampler.update(state, out.token_ids).output_lengths.tolist() == [1] * ROWS
