import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_sampling_models import RowCache, load
from tests.compilations import compilations
from tests.models.checkpoints import LOGITS_WIDTH, VOCAB_SIZE, write_checkpoint
from tests.models.reference import reference_logits

TEXTS = np.random.default_rng(0).integers(0, VOCAB_SIZE, (4, 300))
NUM_SLOTS, MAX_LENGTH, BUCKET = 4, 300, 160


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


def test_reprs_give_sizes_and_no_arrays(model):
    layers, count = len(model.weights.layers), sum(leaf.size for leaf in jax.tree.leaves(model.weights))
    assert repr(model) == (
        f"Model(layers={layers}, hidden_size={model.weights.head.shape[0]}, vocab_size={VOCAB_SIZE}, "
        f"max_length={model.max_length}, dtype=float32)"
    )
    assert repr(model.weights) == f"Transformer(layers={layers}, parameters={count:_})"
    assert repr(model.tokenizer).startswith(f"Tokenizer(vocab_size={VOCAB_SIZE}, eos_token_id=")
    cache = RowCache(model.init_cache(2, 8), np.array([3, 0]), 8)
    assert repr(cache) == f"RowCache(layers={layers}, lengths=array([3, 0]), max_length=8)"
    assert repr(cache.held_axes) == "RowCache(layers=None, lengths=0, max_length=8)"


class Slots:
    """Drives a model from a cache full of NaN, and checks every token's logits against the reference."""

    def __init__(self, model, folder, tolerance=1e-4, count=NUM_SLOTS):
        self.model, self.folder, self.tolerance = model, folder, tolerance
        # All bits set is a NaN in every float type.
        self.cache = jax.tree.map(lambda bits: ~jnp.zeros_like(bits), model.init_cache(count, MAX_LENGTH))
        self.texts = {slot: [] for slot in range(count)}

    def run(self, *runs, size=BUCKET):
        """Each run is (slot, first position, tokens)."""
        flat = [(token, slot, start + i) for slot, start, tokens in runs for i, token in enumerate(tokens)]
        columns = np.array(flat + [(0, -1, 0)] * (size - len(flat)), np.int32).T
        logits, self.cache = self.model.forward(self.cache, *columns, np.arange(size, dtype=np.int32))
        expected = []
        for slot, start, tokens in runs:
            self.texts[slot] = [*self.texts[slot][:start], *tokens]
            expected.extend(reference_logits(self.folder, self.texts[slot])[start:])
        assert logits.dtype == np.float32
        assert np.isfinite(logits).all()
        np.testing.assert_allclose(np.asarray(logits)[: len(flat)], expected, atol=self.tolerance)

    def copy(self, source, target, length):
        self.cache = self.model.copy_prefix(self.cache, source, target, length)
        self.texts[target] = self.texts[source][:length]


@pytest.mark.oldest
@pytest.mark.parametrize(
    "options",
    [
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
        {"model_type": "qwen2", "tie_word_embeddings": False, "shards": 3, "stored_dtype": "float16"},
        {"model_type": "qwen3", "num_key_value_heads": 1, "stored_dtype": "bfloat16"},
    ],
    ids=["llama", "qwen2", "qwen3"],
)
def test_each_architecture_matches_the_reference(tmp_path, options):
    write_checkpoint(tmp_path, **options)
    Slots(load(tmp_path), tmp_path).run((1, 0, TEXTS[0, :7]), size=8)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.25), ("float16", 0.03)])
def test_half_precision_is_close_and_halves_the_cache(model, folder, dtype, tolerance):
    slots = Slots(load(folder, dtype), folder, tolerance)
    slots.run((0, 0, TEXTS[0, :8]), size=8)
    slots.copy(0, 2, 8)
    slots.run((2, 8, TEXTS[0, 8:9]), size=1)
    assert 2 * slots.cache[0].nbytes == model.init_cache(NUM_SLOTS, MAX_LENGTH)[0].nbytes


@pytest.mark.parametrize("chunks", [[160, 140], [1, 2, 8, 9, 64, 43, 1, 1, 65, 106], [127, 1, 128, 1, 43]])
def test_any_chunks_give_the_logits_of_the_whole_text(model, folder, chunks):
    slots = Slots(model, folder)
    for end, length in zip(np.cumsum(chunks), chunks, strict=True):
        slots.run((3, end - length, TEXTS[0, end - length : end]), size=1 if length == 1 else BUCKET)


def test_random_mixed_batches_with_cuts_and_copies(model, folder):
    rng = np.random.default_rng(1)
    slots = Slots(model, folder)
    for _ in range(30):
        runs, room = [], BUCKET
        for slot in rng.permutation(NUM_SLOTS).tolist():
            live = len(slots.texts[slot])
            start = live if rng.random() < 0.7 else int(rng.integers(live + 1))
            length = min(rng.choice([1, 1, 3, 8, 20, 70, 150]), MAX_LENGTH - start, room)
            room -= length
            if length:
                runs.append((slot, start, rng.integers(0, VOCAB_SIZE, length)))
        slots.run(*runs)
        source, target = rng.integers(NUM_SLOTS, size=2).tolist()
        slots.copy(source, target, int(rng.integers(len(slots.texts[source]) + 1)))


def test_a_copy_and_its_source_go_on_independently(model, folder):
    slots = Slots(model, folder)
    slots.run((0, 0, TEXTS[0, :140]), (1, 0, TEXTS[1, :20]))
    slots.copy(0, 1, 129)
    slots.run((1, 129, TEXTS[1, :5]), (0, 3, TEXTS[2, :1]))
    slots.run((0, 4, TEXTS[2, :1]), (1, 134, TEXTS[3, :1]))


@pytest.mark.parametrize(("start", "length"), [(0, 9), (13, 14), (16, 16), (23, 140)])
def test_a_suffix_is_copied_onto_what_the_slots_share(model, folder, start, length):
    slots = Slots(model, folder)
    slots.run((0, 0, TEXTS[0, :140]))
    slots.run((1, 0, [*TEXTS[0, :start], *TEXTS[1, :40]]))
    slots.cache = model.copy_suffix(slots.cache, 0, 1, start, length)
    slots.texts[1] = slots.texts[0][:length]
    slots.run((1, length, TEXTS[2, :2]))


@pytest.mark.parametrize(
    "lengths", [[3, 130, 64, 140, 1, 63, 135], [150, 2, 3, 4, 5]], ids=["groups", "uneven"]
)
def test_slots_of_several_lengths_decode_beside_a_prefill(model, folder, lengths):
    slots = Slots(model, folder, count=8)
    for slot, length in enumerate(lengths):
        slots.run((slot, 0, TEXTS[slot % 4, slot : slot + length]))
    slots.run((7, 0, TEXTS[0, :5]), *((slot, length, [slot]) for slot, length in enumerate(lengths)))


def test_padding_writes_to_no_slot(model, folder):
    slots = Slots(model, folder)
    slots.run((0, 0, TEXTS[0, :5]), (NUM_SLOTS - 1, 0, TEXTS[1, :5]))
    before = jax.tree.map(np.array, slots.cache)
    _, after = model.forward(slots.cache, [0] * 8, [-1] * 8, [0] * 8, range(8))
    np.testing.assert_array_equal(after, before)


def test_logit_indices_choose_the_rows(model, folder):
    cache = model.init_cache(NUM_SLOTS, MAX_LENGTH)
    logits, _ = model.forward(cache, TEXTS[0, :8], [2] * 8, range(8), [7, 2, 0, 0])
    assert logits.shape == (4, LOGITS_WIDTH)
    np.testing.assert_allclose(logits, reference_logits(folder, TEXTS[0, :8])[[7, 2, 0, 0]], atol=1e-4)
    assert all(layer.is_deleted() for layer in cache)


@pytest.mark.parametrize("scale", [1, 2])
def test_a_head_that_a_tied_checkpoint_stores_is_used(tmp_path, folder, scale):
    tensors = load_file(write_checkpoint(tmp_path) / "model.safetensors")
    tensors["lm_head.weight"] = scale * tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    model = load(tmp_path)
    logits, _ = model.forward(model.init_cache(NUM_SLOTS, MAX_LENGTH), [5], [0], [0], [0])
    np.testing.assert_allclose(logits, scale * reference_logits(folder, [5]), atol=1e-4)


def test_padding_warms_a_shape_up_for_all_values(model):
    cache = model.init_cache(3, 200)
    with compilations() as compiled:
        _, cache = model.forward(cache, [0] * 5, [-1] * 5, [0] * 5, [0, 0])
        cache = model.copy_prefix(cache, 0, 0, 0)
    assert compiled
    with compilations() as compiled:
        _, cache = model.forward(cache, [1, 2, 3, 4, 5], [0] * 5, range(5), [4, 0])
        cache = model.copy_prefix(cache, 0, 2, 5)
        _, cache = model.forward(cache, [1, 2, 3, 4, 0], [2, 0, 1, 1, -1], [5, 3, 0, 1, 0], [1, 3])
    assert not compiled


def test_tokens_on_the_device_are_not_read_and_compile_nothing_new(model, folder, monkeypatch):
    batch = [0] * 3 + [1] * 2, [0, 1, 2, 0, 1], [2, 4]
    _, cache = model.forward(model.init_cache(3, 200), [0] * 5, *batch)
    good, bad = jax.device_put(np.int32([[1, 2, 3, 4, 5], [1, 2, 3, 4, -1]]))
    elsewhere = jax.device_put(good, jax.devices()[1])
    with compilations() as compiled, monkeypatch.context() as patch:
        for method in ("__array__", "__buffer__", "block_until_ready", "tolist", "__iter__"):
            patch.setattr(type(good), method, lambda *_, **__: pytest.fail("it waited"), raising=False)
        logits, cache = model.forward(cache, good, *batch)
        spoiled, cache = model.forward(cache, bad, *batch)
    assert model.takes_device_tokens and not compiled
    expected = [reference_logits(folder, text)[-1] for text in ([1, 2, 3], [4, 5])]
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    np.testing.assert_array_equal(spoiled, [logits[0], np.full(LOGITS_WIDTH, np.nan)])
    moved, _ = model.forward(cache, elsewhere, *batch)
    assert moved.devices() == logits.devices()
    np.testing.assert_array_equal(moved, logits)


def test_works_with_64_bit_mode_on(model, folder):
    with jax.enable_x64():
        slots = Slots(model, folder)
        slots.run((0, 0, TEXTS[0, :2]), size=2)
        slots.copy(0, 1, 2)
        slots.run((1, 2, TEXTS[1, :1]), size=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([LOGITS_WIDTH], [0], [0], [0]), "token_ids must be from 0 to 287, not 288"),
        (([1.5], [0], [0], [0]), "token_ids must be a list of integers"),
        ((jnp.ones(1), [0], [0], [0]), "token_ids must be a list of integers"),
        (([1], [4], [0], [0]), "slots must be from -1 to 3, not 4"),
        (([1], [0], [384], [0]), "positions must be from 0 to 383, not 384"),
        (([1], [0], [0], [1]), "logit_indices must be from 0 to 0, not 1"),
        (([1, 1], [0], [0], [0]), "must have one length"),
        (([], [], [], []), "must have one length of at least 1"),
        (([1, 1], [-1, 0], [0, 0], [0]), "must come last"),
        (([1, 1, 1], [0, 1, 0], [0, 0, 1], [0]), "must be adjacent"),
        (([1, 1], [0, 0], [0, 2], [0]), "consecutive positions"),
    ],
)
def test_a_bad_batch_is_refused_and_the_cache_survives(model, arguments, message):
    cache = model.init_cache(NUM_SLOTS, MAX_LENGTH)
    with pytest.raises(ValueError, match=message):
        model.forward(cache, *arguments)
    assert not any(layer.is_deleted() for layer in cache)


def test_bad_cache_arguments_are_refused(model):
    with pytest.raises(ValueError, match="num_slots must be at least 1, not 0"):
        model.init_cache(0, 8)
    with pytest.raises(ValueError, match="model's 2048, not 2049"):
        model.init_cache(1, 2049)
    with pytest.raises(ValueError, match="source and target must be from 0 to 3, not -1"):
        model.copy_prefix(model.init_cache(NUM_SLOTS, MAX_LENGTH), 0, -1, 1)
    with pytest.raises(ValueError, match="start must be from 0 to 5, not 6"):
        model.copy_suffix(model.init_cache(NUM_SLOTS, MAX_LENGTH), 0, 1, 6, 5)


@pytest.mark.real_model
def test_smollm2_answers_a_question(capfd):
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert capfd.readouterr().out == ""
    assert (model.vocab_size, model.max_length, model.eos_token_ids) == (49152, 8192, (2,))
    chat = model.tokenizer.render_chat([{"role": "user", "content": "What is the capital of France?"}])
    new, position, answer = model.tokenizer.encode(chat, add_special_tokens=False), 0, b""
    cache = model.init_cache(1, 64)
    for _ in range(8):
        positions = position + np.arange(len(new))
        logits, cache = model.forward(cache, new, [0] * len(new), positions, [len(new) - 1])
        new, position = [int(np.argmax(np.asarray(logits)))], positions[-1] + 1
        answer += model.tokenizer.token_bytes[new[0]]
    assert answer == b"The capital of France is Paris.<|im_end|>"
