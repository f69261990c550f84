"""The models, tokenizers and chat templates against transformers'."""

import numpy as np
import pytest
import torch
import transformers

from jax_sampling_models import load
from tests.models.checkpoints import edit_json, sentencepiece_tokenizer, write_checkpoint, write_json

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}
YARN = {"rope_type": "yarn", **STRETCH}
CHECKPOINTS = {
    "llama": {},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama-shards-untied": {"shards": 3, "tie_word_embeddings": False, "stored_dtype": "bfloat16"},
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "llama-llama3": {"rope_scaling": LLAMA3},
    "llama-llama3-newer-form": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "llama-yarn-options": {
        "rope_scaling": YARN
        | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "mscale": 2.0, "mscale_all_dim": 1.0}
    },
    "qwen2": {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False},
    "qwen2-yarn": {"model_type": "qwen2", "rope_scaling": YARN},
    "qwen2-yarn-top-level-length": {
        "model_type": "qwen2",
        "original_max_position_embeddings": 256,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0},
    },
    "llama-yarn-two-lengths": {"original_max_position_embeddings": 128, "rope_scaling": YARN},
    "llama-llama3-two-lengths": {"original_max_position_embeddings": 128, "rope_scaling": LLAMA3},
    "qwen3": {"model_type": "qwen3"},
    "qwen3-biases-untied": {"model_type": "qwen3", "attention_bias": True, "tie_word_embeddings": False},
}
TEXTS = [
    "",
    "Hello, world! It's 2048.",
    "  two spaces,\ttab\r\n\n\nand a tail  ",
    "café naïve 日本語 한국어 🙂👩‍👩‍👧",
    "def f(x):\n    return x ** 2  # <|im_end|> <think>hi</think>",
]
CONVERSATIONS = [
    [{"role": "user", "content": "Hi"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Ça va ?"},
        {"role": "assistant", "content": " Oui.\n"},
        {"role": "user", "content": "{{ Why? }}"},
    ],
]


def assert_same_greedy_run(name, prompt, steps, tolerance):
    """Prefills and then decodes from the cache, and compares the logits at every position."""
    model = load(name)
    token_ids, rows = list(prompt), []
    cache = model.init_cache(2, len(prompt) + steps)
    for _ in range(steps):
        positions = np.arange(len(rows), len(token_ids))
        new = token_ids[len(rows) :]
        logits, cache = model.forward(cache, new, [1] * len(new), positions, range(len(new)))
        rows.extend(np.asarray(logits))
        token_ids.append(int(rows[-1].argmax()))

    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    with torch.no_grad():
        expected = peer.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=steps)
        expected_logits = peer(expected[:, :-1]).logits[0].numpy()
    assert token_ids == expected[0].tolist()
    np.testing.assert_allclose(rows, expected_logits, atol=tolerance, rtol=0)


@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_tiny_checkpoints(tmp_path, options):
    prompt = np.random.default_rng(0).integers(0, 256, 150).tolist()
    assert_same_greedy_run(write_checkpoint(tmp_path, **options), prompt, steps=12, tolerance=5e-4)


def test_a_checkpoint_that_transformers_wrote(tmp_path):
    source = write_checkpoint(tmp_path / "source", "qwen3", rope_scaling=YARN)
    saved = tmp_path / "saved"
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(saved, max_shard_size="40KB")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(saved)
    assert_same_greedy_run(saved, list(range(150)), steps=12, tolerance=5e-4)
    assert load(saved).tokenizer.render_chat(CONVERSATIONS[1]) == load(source).tokenizer.render_chat(
        CONVERSATIONS[1]
    )


def test_smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    question = [{"role": "user", "content": "Explain why the sky is blue. " * 12}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    assert_same_greedy_run(SMOLLM2, prompt, steps=48, tolerance=1e-3)


@pytest.fixture(scope="module", params=["smollm2", "byte-level", "sentencepiece"])
def tokenizers(request, tmp_path_factory):
    name = SMOLLM2 if request.param == "smollm2" else write_checkpoint(tmp_path_factory.mktemp("tokenizer"))
    if request.param == "sentencepiece":
        write_json(name / "tokenizer.json", sentencepiece_tokenizer())
        edit_json(name / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
        edit_json(name / "generation_config.json", eos_token_id=2)
    return load(name).tokenizer, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("add_special_tokens", [True, False])
@pytest.mark.parametrize("text", TEXTS)
def test_encoding(tokenizers, text, add_special_tokens):
    ours, peer = tokenizers
    options = {"add_special_tokens": add_special_tokens}
    assert ours.encode(text, **options) == peer.encode(text, **options)


def test_every_token_spells_the_same_text(tokenizers):
    ours, peer = tokenizers
    # After another token, since a SentencePiece decoder strips a text's first space.
    first = peer.convert_tokens_to_ids("h")
    expected = peer.batch_decode([[first, token_id] for token_id in range(len(peer))])
    assert ["h" + piece.decode(errors="replace") for piece in ours.token_bytes] == expected
    assert ours.special_token_ids == {i for i, token in peer.added_tokens_decoder.items() if token.special}


@pytest.mark.parametrize("add_generation_prompt", [True, False])
@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_chat_templates(tokenizers, messages, add_generation_prompt):
    ours, peer = tokenizers
    options = {"add_generation_prompt": add_generation_prompt}
    assert ours.render_chat(messages, **options) == peer.apply_chat_template(
        messages, tokenize=False, **options
    )
