"""The model inside a caller's `jit`, against the float64 reference and against the Engine."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from jax_sampling_models import Transformer, load
from jax_sampling_models.attention import Plan, attend, make_tiles
from tests.compilations import compilations
from tests.models.checkpoints import EOS_TOKEN_ID, LOGITS_WIDTH, VOCAB_SIZE, write_checkpoint
from tests.models.reference import read_tensors, reference_logits
from tests.models.test_model import TEXTS, Slots
from tests.sampler.sharding.meshes import put, sharding

# Padding on the right, on the left and in between, and a row of nothing else.
PROMPTS = np.int32([[5, 6, 7, -1, -1], [-1, 8, -1, 9, 10], [-1] * 5])
NEXT = np.int32([11, 12, 13])
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": False, "num_key_value_heads": 4},
    "qwen3": {"model_type": "qwen3", "num_key_value_heads": 1},
}
SAMPLER_OPTIONS = {"backend": "cpu", "truncations": (), "penalizers": ()}
SAMPLER = js.Sampler(VOCAB_SIZE, logits_width=LOGITS_WIDTH, eos_token_ids=[EOS_TOKEN_ID], **SAMPLER_OPTIONS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), **ARCHITECTURES["llama"])


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """Runs here what other platforms would. Traces are cached, so only use shapes that no other test has."""
    taken = []

    def take_default(*, cpu, default):
        taken.append(default)
        return default()

    monkeypatch.setattr(jax.lax, "platform_dependent", take_default)
    yield
    assert taken


def unpadded(row):
    return [int(token_id) for token_id in row if token_id >= 0]


def assert_follow(logits, folder, texts, tolerance=1e-4):
    expected = [
        reference_logits(folder, unpadded(text))[-1] if unpadded(text) else np.zeros(LOGITS_WIDTH)
        for text in texts
    ]
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected, atol=tolerance)


def check_prefill_and_step(weights, folder, tolerance=1e-4):
    logits, cache = weights.prefill(PROMPTS, 8)
    assert_follow(logits, folder, PROMPTS, tolerance)
    logits, cache = weights.step(cache, NEXT)
    assert_follow(logits, folder, np.c_[PROMPTS, NEXT], tolerance)
    assert cache.lengths.tolist() == [4, 4, 1]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_matches_the_reference(tmp_path, name):
    check_prefill_and_step(load(write_checkpoint(tmp_path, **ARCHITECTURES[name])).weights, tmp_path)


def test_bfloat16_is_close(folder):
    weights = load(folder, "bfloat16").weights
    check_prefill_and_step(weights, folder, 0.25)
    np.testing.assert_allclose(
        weights.head.astype(float), read_tensors(folder)["model.embed_tokens.weight"].T, 0.01
    )


def test_hidden_states_times_the_head_are_the_logits_and_padding_repeats_them(model, folder):
    hidden = model.weights.hidden_states(PROMPTS[None])
    assert hidden.shape == (1, 3, 5, 32)
    logits = np.asarray(hidden)[0] @ np.asarray(model.weights.head)
    for column in range(5):
        assert_follow(logits[:, column], folder, PROMPTS[:, : column + 1])


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_every_gradient_matches_the_references_finite_differences(tmp_path, name):
    options = ARCHITECTURES[name] | {"num_hidden_layers": 1, "tie_word_embeddings": name == "llama"}
    here, other = (write_checkpoint(tmp_path / str(seed), seed=seed, **options) for seed in range(2))
    mixture = np.random.default_rng(0).normal(size=(*PROMPTS.shape, LOGITS_WIDTH)).astype(np.float32)
    mixture[PROMPTS < 0] = 0

    def loss(weights):
        return (jnp.tanh(weights.hidden_states(PROMPTS) @ weights.head) * mixture).sum()

    def reference_loss(names, distance):
        moved = tensors | {name: tensors[name] + distance * direction[name] for name in names}
        logits = [reference_logits(here, unpadded(row), moved) for row in PROMPTS[:2]]
        return (np.tanh(np.concatenate(logits)) * mixture[PROMPTS >= 0]).sum()

    # The second checkpoint is the direction, one leaf at a time. A leaf may hold several of its tensors.
    tensors, direction = read_tensors(here), read_tensors(other)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        gradient = jax.jit(jax.grad(loss))(load(here).weights)
    covered = []
    for slope, leaf in zip(
        *map(jax.tree.leaves, jax.device_get((gradient, load(other).weights))), strict=True
    ):
        names = [name for name, value in direction.items() if np.isin(value, leaf).all()]
        expected = (reference_loss(names, 1e-6) - reference_loss(names, -1e-6)) / 2e-6
        assert (slope * leaf).sum() == pytest.approx(expected, rel=1e-3, abs=1e-3), names
        covered += names
    assert sorted(covered) == sorted(tensors)


def test_a_step_refuses_a_derivative_that_would_miss_the_cache(model):
    def total(weights, prepare):
        weights = prepare(weights)
        return weights.step(weights.prefill(PROMPTS, 8)[1], NEXT)[0].sum()

    with pytest.raises(
        TypeError, match="step cannot be differentiated: take gradients through hidden_states"
    ):
        jax.eval_shape(jax.grad(lambda weights: total(weights, lambda same: same)), model.weights)
    gradient = jax.eval_shape(jax.grad(lambda weights: total(weights, jax.lax.stop_gradient)), model.weights)
    assert gradient.ends.norm.gain.shape == (32,)


def test_rows_and_weights_may_be_split_over_explicit_axes(model, folder):
    split = sharding("ee", P("data"), data=3, model=2)
    weights, prompt_ids = put(model.weights, split, "model"), put(PROMPTS, split, "data")

    @jax.jit
    def run(weights, prompt_ids):
        _, cache = weights.prefill(prompt_ids, 8)
        return weights.step(cache.write([1, 0, -1], cache), NEXT)

    logits, cache = run(weights, prompt_ids)
    assert_follow(logits, folder, np.c_[PROMPTS[[1, 0, 2]], NEXT])
    assert {leaf.sharding.spec[0] for leaf in jax.tree.leaves((logits, cache))} == {"data"}
    with jax.set_mesh(split.mesh):
        traced = jax.jit(jax.grad(lambda w, ids: w.hidden_states(ids).sum())).trace(weights, prompt_ids)
    assert {each.sharding.spec[0] for each in traced.jaxpr.out_avals} == {"model"}


def check_steps_across_a_block(weights, folder, rows):
    texts = TEXTS[:rows, :130].copy()
    texts[0, 3:126] = -1
    _, cache = weights.prefill(texts[:, :126], 256)
    stale = np.arange(256)[:, None] >= np.asarray(cache.lengths)[:, None, None, None, None]
    layers = tuple(np.where(stale, ~np.uint32(0), layer) for layer in cache.layers)  # NaN
    cache = dataclasses.replace(cache, layers=layers)
    for column in range(126, 130):
        logits, cache = weights.step(cache, texts[:, column])
        assert_follow(logits, folder, texts[:, : column + 1])


@pytest.mark.oldest
def test_steps_cross_a_block_and_see_nothing_stale(model, folder):
    check_steps_across_a_block(model.weights, folder, rows=2)


def test_an_accelerators_steps_do_so_too(model, folder, as_on_an_accelerator):
    check_steps_across_a_block(model.weights, folder, rows=4)


def test_an_accelerators_flat_batches_match_the_reference(model, folder, as_on_an_accelerator):
    slots, rng = Slots(model, folder), np.random.default_rng(0)
    # The most tiles of each size that four slots can have, and then mixtures.
    for lengths in [[73, 9, 9, 9], [1] * 4, [2, 8, 3, 5], [1, 99, 0, 0], [65, 30, 2, 1], [0, 0, 0, 101]]:
        runs = [(slot, len(slots.texts[slot]), TEXTS[slot, :n]) for slot, n in enumerate(lengths) if n]
        slots.run(*(runs[i] for i in rng.permutation(len(runs))), size=101)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_accelerators_get_no_loop_and_no_weights_as_constants(model, platform):
    def run(weights, prompt_ids):
        logits, cache = weights.prefill(prompt_ids, 8)
        return weights.step(cache, logits.argmax(-1))

    traced = jax.jit(run).trace(model.weights, PROMPTS)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert not re.search("stablehlo.(while|custom_call|optimization_barrier)", text)
    assert "stablehlo.while" in traced.lower(lowering_platforms=("cpu",)).as_text()
    constants = re.findall(r"stablehlo.constant dense<[\[\"].*: tensor<(.*)xf32>", text)
    assert set(constants) == {"4"}  # RoPE's frequencies.


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_flat_batch_loops_over_key_blocks_alone_on_accelerators(platform):
    slots = np.arange(70, dtype=np.int32)
    cache, plan = np.zeros((70, 2, 2, 256, 8), np.uint32), Plan(slots, slots, *make_tiles(slots))
    traced = jax.jit(attend).trace(cache, plan, np.zeros((70, 4, 8), "f"), np.zeros((70, 2, 2, 8), "f"))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.while") == 3  # One for each size of tile.
    # A CPU has another around each, and two more for the groups of single tokens.
    assert traced.lower(lowering_platforms=("cpu",)).as_text().count("stablehlo.while") == 8
    assert "tensor<70x2x2x128xf32>" in text  # The scores of all 70 rows for a block.


def test_a_row_can_wait_and_a_full_one_fails_alone(model, folder):
    _, cache = model.weights.prefill(PROMPTS, 8)
    for _ in range(5):
        logits, cache = model.weights.step(cache, [1, -1, 2])
    assert_follow(logits, folder, [[5, 6, 7, *[1] * 5], [], [2] * 5])
    logits, cache = model.weights.step(cache, NEXT)
    assert np.isnan(logits[0]).all() and cache.lengths.tolist() == [8, 4, 6]
    assert_follow(logits[1:], folder, [[8, 9, 10, 12], [*[2] * 5, 13]])


def test_rows_are_replaced(model, folder):
    _, cache = model.weights.prefill(PROMPTS, 130)
    _, new = model.weights.prefill(PROMPTS[::-1] * 2 + 1, 8)
    logits, _ = model.weights.step(cache.write([0, 2, -1], new), NEXT)
    assert_follow(logits, folder, [[11], [8, 9, 10, 12], [17, 19, 21, 13]])


@pytest.mark.parametrize("x64", [False, True])
def test_strict_modes(model, x64):
    def run(weights, prompt_ids, rows):
        logits, cache = weights.prefill(prompt_ids, 7)
        return weights.step(cache.write(rows, cache), rows), logits, weights.hidden_states(prompt_ids)

    with (
        jax.enable_x64(x64),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        shapes = jax.eval_shape(run, model.weights, PROMPTS[:2].astype(int), np.arange(2))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(shapes)} == {"float32", "int32", "uint32"}


@pytest.mark.slow
def test_trained_weights_give_the_same_tokens_in_a_rollout_and_in_a_reloaded_engine(model):
    params, optimizer = js.SamplingParams(max_tokens=6), optax.sgd(0.05)

    @jax.jit
    def sample(weights, state):
        logits, cache = weights.prefill(PROMPTS[:2], 16)
        arguments = {"prompt_ids": PROMPTS[:2], "logits": logits, "cache": cache, "max_tokens": 6, "n": 2}
        return js.rl.rollout(SAMPLER, state, weights.step, key=jax.random.key(0), **arguments)

    def logprobs(weights, token_ids):
        hidden = weights.hidden_states(jnp.concatenate([PROMPTS[:2].repeat(2, 0), token_ids], 1))[:, 4:-1]
        every = jax.nn.log_softmax((hidden @ weights.head)[..., :VOCAB_SIZE])
        return jnp.where(token_ids >= 0, jnp.take_along_axis(every, token_ids[..., None], -1)[..., 0], 0)

    @jax.jit
    def unlearn(weights, token_ids):
        scores, pull_back = jax.vjp(lambda weights: logprobs(weights, token_ids), weights)
        updates, _ = optimizer.update(*pull_back(jnp.ones_like(scores)), optimizer.init(weights))
        return optax.apply_updates(weights, updates), scores

    def from_engine(rollouts):
        seeds = [int(high) << 32 | int(low) for high, low in np.asarray(rollouts.seeds)[::2]]
        requests = [dataclasses.replace(params, n=2, seed=seed) for seed in seeds]
        results = engine.generate([unpadded(row) for row in PROMPTS[:2]], requests)
        return [list(output.token_ids) for result in results for output in result.outputs]

    state = SAMPLER.init([params] * 2)
    before = sample(model.weights, state)
    trained, scores = unlearn(model.weights, before.token_ids)
    np.testing.assert_allclose(scores, before.logprobs, atol=1e-4)
    with js.Engine(model, 4, max_length=16, batch_buckets=[4], **SAMPLER_OPTIONS) as engine:
        assert from_engine(before) == [unpadded(row) for row in before.token_ids.tolist()]
        with compilations() as compiled:
            after = sample(trained, state)
            engine.reload(model.with_weights(trained))
            assert from_engine(after) == [unpadded(row) for row in after.token_ids.tolist()]
    assert after.token_ids.tolist() != before.token_ids.tolist()
    assert not compiled


def test_windows_with_a_woken_row_and_a_replaced_one(model, folder):
    def greedy(text, count):
        for _ in range(count):
            text = [*text, int(reference_logits(folder, text)[-1, :VOCAB_SIZE].argmax())]
        return text[-count:]

    @jax.jit
    def window(weights, state, logits, cache, feed_ids):
        arguments = {"logits": logits, "cache": cache, "cache_axes": cache.held_axes, "feed_ids": feed_ids}
        return js.decode_loop(SAMPLER, state, weights.step, num_steps=3, **arguments)

    going, [stop] = js.SamplingParams(temperature=0), greedy([5, 6, 7], 1)
    state = SAMPLER.init([dataclasses.replace(going, stop_token_ids=[stop]), going], num_rows=3)
    run = window(model.weights, state, *model.weights.prefill(PROMPTS, 8), np.int32([[-1, -1]] * 3))
    assert run.token_ids.tolist() == [[stop, -1, -1], greedy([8, 9, 10], 3), [-1] * 3]
    assert run.cache.lengths.tolist() == [4, 6, 0]

    logits, cache = model.weights.prefill(PROMPTS, 8)
    state = SAMPLER.write(run.state, [1], SAMPLER.init([going]))
    logits, cache = run.logits.at[1].set(logits[0]), run.cache.write([1, -1, -1], cache)
    run = window(model.weights, state, logits, cache, np.int32([[40, 41], [-1, -1], [-1, -1]]))
    woken = [40, 41, *greedy([5, 6, 7, stop, 40, 41], 1)]
    assert run.token_ids.tolist() == [woken, greedy([5, 6, 7], 3), [-1] * 3]
    assert_follow(run.logits[:1], folder, [[5, 6, 7, stop, *woken]])


def test_new_weights_may_be_anywhere_and_leave_the_old_model_alone(model, tmp_path):
    other = load(write_checkpoint(tmp_path, seed=1, **ARCHITECTURES["llama"])).weights
    old = model.weights
    for weights in (jax.device_get(other), jax.device_put(other, jax.devices()[1])):
        new = model.with_weights(weights).weights
        assert all(leaf.devices() == {jax.devices()[0]} for leaf in jax.tree.leaves(new))
        jax.tree.map(np.testing.assert_array_equal, new, other)
    assert model.weights is old


def test_bad_weights_are_refused(model):
    def changed(change):
        return jax.tree.map(lambda leaf: change(np.asarray(leaf)), model.weights)

    with pytest.raises(ValueError, match=r"structure of model\.weights.* this dict does not"):
        model.with_weights({})
    with pytest.raises(ValueError, match=r"weights\.ends\.embedding\.matrix must be float32 .* not float16"):
        model.with_weights(changed(np.float16))
    with pytest.raises(ValueError, match=r"of shape \(288, 32\), not float32 of shape \(287, 32\)"):
        model.with_weights(changed(lambda leaf: leaf[1:]))
    with pytest.raises(TypeError, match="must be an array, not int"):
        model.with_weights(changed(len))
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(model.with_weights, model.weights)
    donated = changed(lambda leaf: jax.device_put(leaf.copy()))
    donated.ends.norm.gain.delete()
    with pytest.raises(ValueError, match=r"weights\.ends\.norm\.gain has been deleted"):
        model.with_weights(donated)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, c: w.prefill([[1, 2], [3]], 8), "pad them with -1"),
        (lambda w, c: w.prefill([1, 2], 8), r"must be \[rows, length\]"),
        (lambda w, c: w.prefill([[288]], 8), "from -1 to 287, not 288"),
        (lambda w, c: w.prefill(c.lengths[None] * 0.5, 8), "must be integers, not float32"),
        (lambda w, c: w.prefill(PROMPTS, 4), "prompts' 5 columns to the model's 2048, not 4"),
        (lambda w, c: w.prefill(PROMPTS, 2049), "model's 2048, not 2049"),
        (lambda w, c: jax.jit(Transformer.prefill)(w, PROMPTS, 8), "must be a static integer"),
        (lambda w, c: w.hidden_states([0] * 2049), "1 to the model's 2048 ids"),
        (lambda w, c: w.step(c, [1]), r"must have shape \(3,\)"),
        (lambda w, c: w.step(c.layers, NEXT), "must be a RowCache"),
        (lambda w, c: w.step(dataclasses.replace(c, layers=c.layers[1:]), NEXT), "this architecture"),
        (lambda w, c: c.write([0, 1], c), r"must have shape \(3,\)"),
        (lambda w, c: c.write([0, 1, 3], c), "from -1 to 2, not 3"),
        (lambda w, c: c.write([0, 1, 1], c), "must not repeat"),
        (lambda w, c: c.write([0, 1, 2], dataclasses.replace(c, max_length=9)), "this cache only 8"),
        (lambda w, c: c.write([0, 1, 2], dataclasses.replace(c, layers=c.layers[1:])), "same architecture"),
    ],
)
def test_bad_arguments_are_refused(model, call, message):
    _, cache = model.weights.prefill(PROMPTS, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        call(model.weights, cache)
