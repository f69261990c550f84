"""`decode_loop` under JAX's transformations and on meshes, and what it refuses. Little is compiled."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from tests.loops import setups
from tests.loops.setups import SAMPLER, TABLE, VOCAB
from tests.sampler.sharding.meshes import assert_same, put, sharding
from tests.sampler.test_strict_modes import serialized, strictly

pytestmark = pytest.mark.oldest

ROWS = 4
PLAIN = dataclasses.replace(SAMPLER, penalizers=(), truncations=(), backend="accelerator")
PARAMS = [js.SamplingParams(seed=row, max_tokens=3 + 2 * row) for row in range(ROWS)]
LOGITS, BOTH = TABLE[:ROWS], P("data", "model")
IDS = np.zeros((ROWS, 2), np.int32)


def trace(**changes):
    def run(state):
        arguments = {"sampler": PLAIN, "state": state, "step": lambda cache, token_ids: (LOGITS, cache)}
        arguments |= {"logits": LOGITS, "cache": {"keys": jnp.zeros((2, ROWS))}, "num_steps": 4}
        return js.decode_loop(**arguments | changes)

    return jax.eval_shape(run, jax.eval_shape(lambda: PLAIN.init(PARAMS)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"sampler": None}, TypeError, "sampler must be a Sampler"),
        ({"state": PARAMS}, TypeError, "state must be a SamplerState, got list"),
        ({"sampler": SAMPLER}, ValueError, "the state is not from this Sampler"),
        ({"step": None}, TypeError, "step must be a function"),
        ({"num_steps": 0}, ValueError, "num_steps, which is static, must be an integer of at least 1"),
        ({"check_every": 0}, ValueError, "check_every, which is static, must be an integer of at least 1"),
        ({"max_logprobs": -1}, ValueError, "max_logprobs, which is static, must be"),
        ({"logits": TABLE[:3]}, ValueError, "logits must have shape (4, 12), got (3, 12)"),
        ({"nodes": IDS[:, 0]}, TypeError, "automaton and nodes go together"),
        ({"automaton": setups.GRAMMARS[0]}, TypeError, "automaton must be a compiled Automaton, got Regex"),
        ({"feed_ids": IDS}, TypeError, "feed_ids needs cache_axes"),
        ({"feed_ids": IDS[0], "cache_axes": 1}, ValueError, "feed_ids must have shape (4, length)"),
        ({"feed_ids": IDS + 12, "cache_axes": 1}, ValueError, "feed_ids must be in [0, 11], or -1, got 12"),
        ({"cache_axes": 0}, ValueError, "must have 4 rows on axis 0, got shape (2, 4)"),
        ({"cache_axes": {"values": 1}}, ValueError, "cache_axes must be an axis, or a prefix"),
        ({"step": lambda cache, _: LOGITS}, TypeError, "step must return (logits, cache)"),
        ({"step": lambda cache, _: (IDS, cache)}, TypeError, "the logits from step must hold floats"),
        ({"step": lambda cache, _: (LOGITS, ())}, TypeError, "a cache like the one that it got"),
        ({"step": lambda *_: (LOGITS, {"keys": IDS})}, TypeError, "cache['keys'] was float32[2,4]"),
    ],
)
def test_bad_input_is_refused(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        trace(**changes)


def test_nodes_and_vocabularies_that_do_not_fit_are_refused():
    with pytest.raises(TypeError, match="automaton and nodes go together"):
        trace(automaton=setups.automaton())
    with pytest.raises(ValueError, match=r"nodes must have shape \(4,\), got \(4, 2\)"):
        trace(automaton=setups.automaton(), nodes=IDS)
    wider = {
        "sampler": dataclasses.replace(PLAIN, vocab_size=40, logits_width=40),
        "logits": np.zeros((4, 40)),
    }
    with pytest.raises(ValueError, match="cover 32 token ids, but the sampler has 40"):
        trace(automaton=setups.automaton(), nodes=IDS[:, 0], **wider)


@pytest.mark.parametrize(("from_step", "kept"), [(jnp.bfloat16, jnp.bfloat16), (jnp.float16, jnp.float32)])
def test_logits_stay_narrow_unless_that_would_round_them(from_step, kept):
    run = trace(logits=LOGITS.astype(jnp.bfloat16), step=lambda cache, _: (LOGITS.astype(from_step), cache))
    assert run.logits.dtype == kept
    assert run.logprobs is run.nodes is run.feed_ids is None


def two_windows(sampler, state, logits, automaton, nodes, feed_ids, check_every=2):
    """A scan refuses results whose types or shardings are not those of the arguments."""

    def step(cache, token_ids):
        logits = jnp.sin(cache["logits"] * 3 + token_ids[:, None].astype(jnp.float32))
        return logits, {"logits": logits}

    def window(carry, _):
        run = js.decode_loop(
            sampler,
            step=step,
            **carry,
            num_steps=4,
            automaton=automaton,
            cache_axes=0,
            check_every=check_every,
            max_logprobs=1,
        )
        return {name: getattr(run, name) for name in carry}, (run.token_ids, run.sampled, run.logprobs)

    start = {"state": state, "logits": logits, "cache": {"logits": logits}}
    return jax.lax.scan(window, start | {"nodes": nodes, "feed_ids": feed_ids}, length=2)[1]


def arguments_for(sampler, rows=()):
    arguments = LOGITS, setups.automaton(), setups.automaton().start(np.array([-1, 1, 0, 0]))
    arguments += (setups.padded([[5], [], [], [1, 2]], 2),)
    if (split := sampler.logits_sharding) is not None:
        specs = split.spec, (), rows, rows
        arguments = [put(each, split, *spec) for each, spec in zip(arguments, specs, strict=True)]
    return sampler.init(PARAMS), *arguments


@pytest.mark.slow
def test_a_mesh_gives_the_same_tokens():
    split = sharding("ee", BOTH, data=2, model=2)
    sampler, run = (
        dataclasses.replace(PLAIN, logits_sharding=split),
        jax.jit(two_windows, static_argnums=(0, 6)),
    )
    expected = run(PLAIN, *arguments_for(PLAIN), None)
    assert (np.asarray(expected[0]) >= 0).sum((0, 2))[2:].tolist() == [7, 8]
    with jax.set_mesh(split.mesh):
        assert_same(run(sampler, *arguments_for(sampler), 2), expected)


@pytest.mark.parametrize(("types", "spec"), [("aa", P(None, None, None)), ("ee", P(None, "data", None))])
def test_results_can_stay_split_by_row(types, spec):
    split = sharding(types, BOTH, data=2, model=2)
    sampler = dataclasses.replace(PLAIN, logits_sharding=split, replicate_outputs=False)
    traced = jax.jit(two_windows, static_argnums=0).trace(sampler, *arguments_for(sampler, ["data"]))
    assert traced.jaxpr.out_avals[0].sharding.spec == spec


@pytest.mark.parametrize(("check_every", "collectives"), [(1, 1), (None, 0)])
def test_in_a_callers_shard_map_the_check_is_the_only_collective(check_every, collectives):
    split = sharding("e", P("data"), data=2)
    rows = P("data")
    inside = jax.shard_map(
        lambda *arguments: two_windows(PLAIN, *arguments, check_every),
        mesh=split.mesh,
        in_specs=(rows, rows, P(), rows, rows),
        out_specs=P(None, "data"),
    )
    arguments = arguments_for(dataclasses.replace(PLAIN, logits_sharding=split), ["data"])
    assert jax.jit(inside).lower(*arguments).as_text().count("stablehlo.all_reduce") == collectives


@pytest.mark.parametrize("replicate_outputs", [True, False])
def test_held_arrays_keep_their_own_split(replicate_outputs):
    split = sharding("ee", BOTH, data=2, model=2)
    sampler = dataclasses.replace(PLAIN, logits_sharding=split, replicate_outputs=replicate_outputs)
    cache = [put(IDS[:, 0], split, "data"), put(IDS[:, 0], split), put(IDS, split, "model", "data")]

    def window(state, logits, cache):
        def step(cache, _):
            return logits, [each + 1 for each in cache]

        return js.decode_loop(
            sampler, state, step, logits=logits, cache=cache, cache_axes=0, num_steps=2
        ).cache

    with jax.set_mesh(split.mesh):
        traced = jax.jit(window).trace(sampler.init(PARAMS), put(LOGITS, split, *BOTH), cache)
    assert [each.sharding.spec for each in traced.jaxpr.out_avals] == [P("data"), P(None), P("model", "data")]


@pytest.mark.parametrize(("data", "model"), [(2, 2), (2, 1), (1, 2)])
def test_in_a_callers_shard_map_the_state_comes_back_with_its_own_specs(data, model):
    split = sharding("aa", BOTH, data=data, model=model)
    sampler = dataclasses.replace(PLAIN, logits_sharding=split)
    state = sampler.init(PARAMS)
    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, state)

    @jax.shard_map(mesh=split.mesh, in_specs=(specs, BOTH), out_specs=(specs, P("data")))
    def window(state, logits):
        options = {"logits": logits, "cache": jnp.zeros(len(logits), int), "cache_axes": 0, "num_steps": 2}
        run = js.decode_loop(sampler, state, lambda lengths, _: (logits, lengths + 1), **options)
        return run.state, run.cache

    after, lengths = jax.eval_shape(window, state, put(LOGITS, split, *BOTH))
    assert after.num_rows == len(lengths) == ROWS


def test_a_window_traces_under_the_strict_modes_and_exports():
    def window(state, logits, nodes, feed_ids):
        options = {"automaton": automaton, "nodes": nodes, "feed_ids": feed_ids, "cache_axes": 0}
        return js.decode_loop(
            PLAIN, state, lambda cache, _: (cache, cache), logits=logits, cache=logits, num_steps=3, **options
        )

    state, _, automaton, nodes, feed_ids = arguments_for(PLAIN)
    arguments = jax.eval_shape(lambda: (state, jnp.zeros((ROWS, VOCAB), jnp.bfloat16), nodes, feed_ids))
    with strictly(leaks=False), jax.enable_x64(True), jax.transfer_guard_device_to_host("allow"):
        exported = serialized(window, *arguments)
    run = exported.out_tree.unflatten(exported.out_avals)
    assert run.token_ids.shape == (ROWS, 3) and run.token_ids.dtype == run.steps_run.dtype == jnp.int32
