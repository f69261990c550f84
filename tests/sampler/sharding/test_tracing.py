"""Meshes and callers of every kind. JAX's types prove where each result lies, so nothing is compiled."""

import contextlib
import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from tests.sampler.setups import FULL, Recency
from tests.sampler.sharding.meshes import sharding

pytestmark = pytest.mark.oldest

ROWS, WIDTH = 8, 344
WIDE = dataclasses.replace(FULL, logits_width=WIDTH)
LIGHT = dataclasses.replace(WIDE, penalizers=[js.penalizers.CountPenalties(), Recency()])
BOTH = P("data", "model")


def rollout(sampler, state, logits):
    """A scan refuses a state that changes its type, and that holds its sharding."""

    def step(state, _):
        out = sampler.sample(state, logits, max_logprobs=1)
        return sampler.update(state, out.token_ids), out.token_ids

    state, token_ids = jax.lax.scan(step, state, length=2)
    return state, token_ids[0]


def shapes(sampler, split):
    """Of a state and of logits, placed as `sampler` places them."""
    state = jax.eval_shape(lambda: sampler.init([], num_rows=ROWS))
    specs = jax.tree.map(lambda leaf: split.spec if leaf.shape[1:] == (WIDTH,) else P(*split.spec[:1]), state)

    def placed(leaf, spec):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=split.update(spec=spec))

    return jax.tree.map(placed, state, specs), jax.ShapeDtypeStruct((ROWS, WIDTH), "bfloat16", sharding=split)


@pytest.mark.parametrize(
    ("split", "set_mesh", "token_spec"),
    [
        (sharding("aa", BOTH, data=2, model=4), True, P(None)),
        (sharding("ea", BOTH, data=2, model=4), True, P("data")),
        (sharding("eee", P(("b", "a"), "c"), a=2, b=2, c=2), True, P(("b", "a"))),
        (sharding("eee", BOTH, data=2, unused=2, model=2), False, P("data")),
    ],
    ids=["auto", "mixed", "tuple", "no-current-mesh"],
)
def test_a_rollout_lowers_on_each_kind_of_mesh(split, set_mesh, token_spec):
    sampler = dataclasses.replace(LIGHT, logits_sharding=split, replicate_outputs=False)
    with jax.set_mesh(split.mesh) if set_mesh else contextlib.nullcontext():
        traced = jax.jit(partial(rollout, sampler)).trace(*shapes(sampler, split))
        assert "all_reduce" in traced.lower().as_text()
    assert traced.jaxpr.out_avals[-1].sharding.spec == token_spec


@pytest.mark.parametrize(
    ("sampler", "split", "manual", "check_vma"),
    [
        (WIDE, sharding("ee", BOTH, data=2, model=4), {"data", "model"}, True),
        (LIGHT, sharding("ee", BOTH, data=2, model=4), {"data", "model"}, False),
        (LIGHT, sharding("ea", BOTH, data=2, model=4), {"data"}, True),
        (LIGHT, sharding("ee", BOTH, data=2, model=4), {"model"}, False),
        (LIGHT, sharding("ee", BOTH, data=2, model=1), {"data", "model"}, True),
        (WIDE, sharding("e", P("data"), data=2), {"data"}, True),
    ],
    ids=["manual", "unchecked", "rows-manual", "columns-manual", "one-column-shard", "unsharded-sampler"],
)
def test_a_rollout_lowers_inside_a_callers_shard_map(sampler, split, manual, check_vma):
    if "model" in split.mesh.shape:
        sampler = dataclasses.replace(sampler, logits_sharding=split)
    arguments = shapes(sampler, split if split.mesh.shape.get("model") != 1 else split.update(spec=P("data")))
    arguments = arguments[0], arguments[1].update(sharding=split)
    specs = jax.tree.map(
        lambda leaf: P(*(axis if axis in manual else None for axis in leaf.sharding.spec)), arguments
    )
    inside = jax.shard_map(
        partial(rollout, sampler),
        in_specs=specs,
        out_specs=(specs[0], specs[0].live),
        axis_names=manual,
        check_vma=check_vma,
    )
    with jax.set_mesh(split.mesh):
        assert jax.jit(inside).lower(*arguments).out_info[1].shape == (ROWS,)


def test_stateless_calls_follow_explicit_axes():
    split = sharding("ee", P("data", None, "model"), data=2, model=4)

    def calls(logits):
        first, words = logits[:, 0], jnp.zeros((ROWS, 3, 11), jnp.int32)
        return (
            js.sample(jax.random.key(0), logits, top_k=np.ones((ROWS, 3), int), bitmask=words),
            js.ops.token_logprobs(first, np.zeros(ROWS, int), 2).ranks,
            js.ops.min_p(logits, 0.1),
            js.ops.apply_bitmask(logits, words),
        )

    results = jax.jit(calls).trace(jax.ShapeDtypeStruct((ROWS, 3, WIDTH), "float32", sharding=split))
    specs = [each.sharding.spec for each in results.jaxpr.out_avals]
    assert specs == [P("data", None), P("data"), split.spec, split.spec]


def test_wide_results_have_the_type_of_the_logits():
    split = sharding("ee", BOTH, data=2, model=1)
    sampler = js.Sampler(WIDTH, penalizers=(), backend="pallas", logits_sharding=split)

    def calls(state, logits):
        return sampler.log_distribution(state, logits), sampler.apply_penalties(state, logits, [[1]] * ROWS)

    results = jax.jit(calls).trace(*shapes(sampler, split))
    assert [each.sharding.spec for each in results.jaxpr.out_avals] == [BOTH, BOTH]
    assert "all_reduce" not in results.lower().as_text()


def test_what_cannot_be_split_is_refused():
    split = sharding("ee", BOTH, data=2, model=4)
    with pytest.raises(ValueError, match="multiple of its 4 shards, got 10"):
        js.Sampler(10, logits_sharding=split)
    with pytest.raises(ValueError, match="'pallas' needs whole rows"):
        js.Sampler(8, backend="pallas", logits_sharding=split)
    with pytest.raises(ValueError, match="at most 1048576, got 1048577"):
        js.Sampler(2**20 + 1, backend="pallas")
    with pytest.raises(TypeError, match="must be a NamedSharding"):
        js.Sampler(8, logits_sharding=BOTH)
    with pytest.raises(ValueError, match=r"P\(row axes, vocabulary axes\)"):
        js.Sampler(8, logits_sharding=split.update(spec=P("data", None, "model")))
    with pytest.raises(ValueError, match="num_rows must be a multiple of the 2 row shards, got 3"):
        js.Sampler(8, logits_sharding=split).init([], num_rows=3)
    with pytest.raises(ValueError, match="the Sampler needs logits_sharding"):
        jax.eval_shape(LIGHT.sample, *shapes(LIGHT, split))
    with pytest.raises(ValueError, match="token_ids is sharded as"):
        state, _ = shapes(LIGHT, split)
        jax.eval_shape(LIGHT.update, state, state.output_lengths)


def test_a_state_still_fits_specs_that_leave_out_an_axis_of_one_device():
    split = sharding("aa", BOTH, data=1, model=2)
    sampler = dataclasses.replace(LIGHT, logits_sharding=split)
    state, _ = shapes(sampler, split.update(spec=P(None, "model")))
    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, state)

    @jax.shard_map(mesh=split.mesh, in_specs=(specs, P("data")), out_specs=specs)
    def move(state, ids):
        return sampler.restart(sampler.update(state, ids), ids[:, None], state.seeds, ids > 0)

    assert jax.eval_shape(move, state, np.arange(ROWS)).num_rows == ROWS


def test_the_kernel_lowers_for_a_tpu_inside_a_callers_checked_shard_map():
    split = sharding("e", P("data"), data=2)
    inside = jax.shard_map(
        lambda logits: js.sample(jax.random.key(0), logits, top_p=0.9, backend="pallas"),
        mesh=split.mesh,
        in_specs=split.spec,
        out_specs=split.spec,
    )
    traced = jax.jit(inside).trace(jax.ShapeDtypeStruct((16, WIDTH), "bfloat16", sharding=split))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("backend", ["cpu", "accelerator"])
def test_logits_that_are_whole_on_an_explicit_mesh_need_no_current_mesh(backend):
    sampler = js.Sampler(
        140, truncations=["top_k"], penalizers=[js.penalizers.CountPenalties()], backend=backend
    )
    state = jax.eval_shape(lambda: sampler.init([], num_rows=2))

    def calls(state, logits, key):
        token_ids = sampler.verify(state, logits, [[3], [4]], max_logprobs=1).token_ids
        return [
            js.sample(key, logits, top_p=0.9, backend=backend),
            js.ops.top_k(logits, 70),
            js.ops.token_logprobs(logits, token_ids).ranks,
            sampler.filter(sampler.update(state, token_ids), [1]).output_lengths,
        ]

    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))
    logits = jax.ShapeDtypeStruct((2, 2, 140), "float32", sharding=jax.NamedSharding(mesh, P()))
    lowered = jax.jit(calls).lower(state, logits, jax.random.key(0))
    assert [each.shape for each in lowered.out_info] == [(2, 2), (2, 2, 140), (2, 2), (1,)]
