"""The device half under JAX's strict modes, and in a serialized export."""

import contextlib
import dataclasses
import gc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from jax_sampling import SamplingParams
from tests.ops.backends.pallas.setups import lean, runnable
from tests.sampler.setups import BACKENDS, Recency
from tests.sampler.sharding.meshes import put, sharding

pytestmark = pytest.mark.oldest

# No other test has this width, so nothing here is found already traced.
ROWS, SIZE, WIDTH, WORDS = 2, 270, 274, 9
KEY = jax.random.key(0)
LOGITS = np.float32(np.random.default_rng(0).normal(size=(ROWS, WIDTH)))


@contextlib.contextmanager
def looking_for_leaks():
    """JAX walks the heap after every trace, which takes minutes if that includes what earlier tests left."""
    gc.freeze()
    try:
        with jax.checking_leaks():
            yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def strictly(leaks=True):
    """Looking for leaks turns JAX's caches off, which the longest traces cannot afford."""
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
        looking_for_leaks() if leaks else contextlib.nullcontext(),
    ):
        yield


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct((ROWS, *shape), dtype)


ids = partial(shaped, dtype="int32")


class Centered(js.Penalizer):
    """Calls all that a `Vocab` has."""

    name = "centered"

    def init(self, value, prompt_ids, vocab):
        return prompt_ids[:1]

    def apply(self, value, state, logits, vocab):
        shift = vocab.sum(jnp.exp(logits)) + vocab.max(logits) + vocab.take(logits, state, 0)[0]
        return logits.at[vocab.columns(state)].add(value * shift, mode="drop")


def full(**options):
    penalizers = [*js.DEFAULT_PENALIZERS, Recency(), Centered()]
    return js.Sampler(SIZE, logits_width=WIDTH, eos_token_ids=[1], penalizers=penalizers, **options)


def empty_state(sampler):
    return jax.eval_shape(lambda: sampler.init([], num_rows=ROWS))


@pytest.mark.parametrize("backend", BACKENDS)
def test_verify_with_every_penalizer_and_argument_traces(backend):
    sampler = full(backend=backend)
    with strictly(leaks=False):
        out = jax.eval_shape(
            partial(sampler.verify, max_logprobs=2),
            empty_state(sampler),
            shaped(2, WIDTH, dtype="bfloat16"),
            ids(1),
            shaped(1, WIDTH, dtype="float16"),
            ids(2, WORDS),
            bias=shaped(2, SIZE),
            temperature=ids(),
            rows=ids(),
        )
    assert out.top_logprobs == shaped(2, 2)


def test_a_leak_is_found():
    kept = []
    with pytest.raises(Exception, match="Leaked trace"), strictly():
        jax.eval_shape(lambda logits: kept.append(logits), shaped(WIDTH))


def test_the_cpus_shortcuts_leak_no_tracer():
    with strictly():
        assert jax.eval_shape(partial(js.sample, top_p=0.9, backend="cpu"), KEY, shaped(WIDTH)) == ids()


def test_the_other_methods_trace_on_a_mesh():
    split = sharding("aa", P("data", "model"), data=2, model=2)
    sampler = full(logits_sharding=split, truncations=["min_p"])

    def calls(state, logits, token_ids, key):
        state = sampler.restart(state, token_ids, js.make_seeds(key, ROWS), state.finished)
        state = sampler.write(sampler.update(state, token_ids), token_ids[:, 0], state)
        state = sampler.filter(sampler.merge(state, state), token_ids[:, 0])
        return sampler.log_distribution(state, logits), sampler.apply_penalties(state, logits, token_ids)

    with strictly(leaks=False):
        results = jax.eval_shape(calls, empty_state(sampler), shaped(WIDTH), ids(1), KEY)
    assert [each.shape for each in results] == [(ROWS, WIDTH)] * 2


def test_the_functions_of_plain_arrays_and_their_gradients_lower():
    def loss(logits, token_ids, bitmask, key):
        kept = js.ops.min_p(js.ops.apply_bitmask(logits, bitmask), token_ids)
        token_ids = js.sample(key, kept, temperature=token_ids, bitmask=bitmask, backend="accelerator")
        return js.ops.token_logprobs(kept, token_ids, 1).logprobs.sum()

    with strictly(leaks=False):
        lowered = jax.jit(jax.grad(loss)).lower(shaped(WIDTH, dtype="bfloat16"), ids(), ids(WORDS), KEY)
    assert lowered.out_info.dtype == jnp.bfloat16


@pytest.mark.parametrize(("backend", "platform"), [("pallas_tpu", "tpu"), runnable("pallas_gpu", "cpu")])
def test_the_kernels_lower(backend, platform):
    sampler = lean(WIDTH, backend)
    with strictly(leaks=backend == "pallas_tpu"):  # JAX holds on to the refs of a GPU kernel.
        step = jax.jit(partial(sampler.sample, max_logprobs=1))
        traced = step.trace(empty_state(sampler), shaped(WIDTH, dtype="bfloat16"), ids(WORDS))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("pallas_call" if platform == "tpu" else "buffer_callback") in str(traced.jaxpr)
    assert ("tpu_custom_call" in text) == (platform == "tpu")


LIGHT = js.Sampler(WIDTH, penalizers=[js.penalizers.CountPenalties()], truncations=[], backend="accelerator")
GREEDY = [SamplingParams(temperature=0, frequency_penalty=2, seed=7)] * ROWS
RANKED = np.argsort(-LOGITS)


def test_calls_on_device_arrays_transfer_nothing_that_the_guard_refuses():
    split = sharding("a", P("data"), data=2)
    sampler = dataclasses.replace(LIGHT, logits_sharding=split)
    logits, key = put(LOGITS, split, "data"), put(KEY, split)
    with strictly():
        state = sampler.init(GREEDY, [[1], [2]])
        out = sampler.sample(state, logits)
        state = sampler.update(state, out.token_ids)
        token_ids = [
            out.token_ids_or(0),
            js.sample(key, logits, temperature=0, backend="accelerator"),
            js.ops.min_p(logits, 1).argmax(-1),
        ]
        finished, seeds = state.finished, js.make_seeds(key, ROWS)
        assert js.seeds_to_ints(state.seeds) == [7, 7]
    np.testing.assert_array_equal(token_ids, [RANKED[:, 0]] * 3)
    assert not finished.any() and js.seeds_to_ints(seeds) == js.seeds_to_ints(js.make_seeds(KEY, ROWS))


def test_the_guard_still_finds_the_callers_arrays_on_the_host():
    for logits, temperature in [(LOGITS, 1.0), (jnp.asarray(LOGITS), np.ones(ROWS))]:
        with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed host-to-device"):
            js.sample(KEY, logits, temperature, backend="accelerator")


def roll_out(state, logits, key, step=lambda cache, token_ids: (cache, cache)):
    prompt_ids = jnp.zeros((ROWS, 1), jnp.int32)
    options = {"max_tokens": 2, "n": 2, "max_kept": 2}
    return js.rl.rollout(
        LIGHT, state, step, key=key, prompt_ids=prompt_ids, logits=logits, cache=logits, **options
    )


def serialized(function, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*arguments).serialize())


def test_a_rollout_and_a_trainers_gradient_trace_and_export():
    def train(state, logits, key):
        rollouts = roll_out(state, logits, key)
        loss = partial(js.rl.kept_logprobs, token_ids=rollouts.token_ids, kept=rollouts.kept)
        gradient = jax.grad(lambda logits: loss(logits).sum())(jnp.zeros((2 * ROWS, 2, WIDTH), logits.dtype))
        return rollouts, rollouts.lengths, gradient

    with strictly():
        exported = serialized(train, empty_state(LIGHT), shaped(WIDTH, dtype="bfloat16"), KEY)
    rollouts, lengths, gradient = exported.out_tree.unflatten(exported.out_avals)
    assert rollouts.kept.vocab_size == WIDTH and lengths.shape == (2 * ROWS,)
    assert gradient.dtype == jnp.bfloat16


def test_the_callers_own_code_stays_under_its_modes():
    class Mixed(js.Penalizer):
        name = "mixed"

        def apply(self, value, state, logits, vocab):
            return logits + vocab.ids

    sampler = dataclasses.replace(LIGHT, penalizers=[Mixed()])
    with strictly(), pytest.raises(jax.dtypes.TypePromotionError):
        jax.eval_shape(sampler.apply_penalties, empty_state(sampler), shaped(WIDTH))
    with strictly(), pytest.raises(ValueError, match="rank_promotion"):
        step = lambda cache, token_ids: (cache + cache[0], cache)  # noqa: E731
        jax.eval_shape(partial(roll_out, step=step), empty_state(LIGHT), shaped(WIDTH, dtype="bfloat16"), KEY)


def test_a_serialized_step_takes_and_returns_the_librarys_pytrees():
    def step(state, logits):
        out = LIGHT.sample(state, logits)
        return LIGHT.update(state, out.token_ids), out

    state = LIGHT.init(GREEDY)
    exported = serialized(step, state, LOGITS)
    for place in range(2):
        state, out = exported.call(state, LOGITS)
        assert out.token_ids.tolist() == RANKED[:, place].tolist() and out.logprobs is None
    assert state.output_lengths.tolist() == [2, 2]


def test_every_penalizers_state_and_logprobs_serialize():
    trees = empty_state(full()), jax.eval_shape(js.ops.token_logprobs, shaped(WIDTH), ids())
    assert serialized(lambda *trees: trees, *trees).out_tree == jax.tree.structure(trees)
