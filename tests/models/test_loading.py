import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_sampling_models import load
from tests.models.checkpoints import (
    EOS_TOKEN_ID,
    LOGITS_WIDTH,
    VOCAB_SIZE,
    edit_json,
    write_checkpoint,
    write_json,
)

pytestmark = pytest.mark.oldest


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path)


def refusal(*arguments, kind=ValueError, **options):
    with pytest.raises(kind) as caught:
        load(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_reads_sizes_and_generation_defaults(tmp_path, capfd):
    defaults = {"temperature": 0.7, "top_k": 40, "eos_token_id": [1, 6]}
    model = load(str(write_checkpoint(tmp_path, generation_config=defaults)))
    assert (model.vocab_size, model.logits_width, model.max_length) == (VOCAB_SIZE, LOGITS_WIDTH, 2048)
    assert (model.generation_config, model.eos_token_ids) == (defaults, (1, 6, EOS_TOKEN_ID))
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("configured", "eos_token", "expected"),
    [
        (0, "<|im_end|>", (0, EOS_TOKEN_ID)),
        (0, {"content": "<|im_end|>"}, (0, EOS_TOKEN_ID)),
        ([EOS_TOKEN_ID, 0], "<|im_end|>", (EOS_TOKEN_ID, 0)),
        (2.0, None, (2,)),
        (0, "<not a token>", (0,)),
    ],
)
def test_the_tokenizers_eos_stops_too(folder, configured, eos_token, expected):
    edit_json(folder / "generation_config.json", eos_token_id=configured)
    edit_json(folder / "tokenizer_config.json", eos_token=eos_token)
    ids = load(folder).eos_token_ids
    assert ids == expected and {type(token_id) for token_id in ids} == {int}


def test_optional_files_may_be_absent(folder):
    (folder / "generation_config.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    model = load(folder)
    assert (model.generation_config, model.eos_token_ids) == ({}, (EOS_TOKEN_ID,))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_json_as_windows_saves_it(folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert load(folder).tokenizer.encode("é the") == [262, 258]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters must be one flat object"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "'sliding_attention'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be a positive integer, not '2'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"num_key_value_heads": 3}, "num_key_value_heads (3) must divide"),
        ({"vocab_size": 100}, "the tokenizer has 269 tokens"),
    ],
)
def test_a_config_is_refused_before_weights_are_needed(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    (folder / "model.safetensors").unlink()
    assert message in refusal(folder)


def test_only_an_active_sliding_window_is_refused(tmp_path):
    window = {"sliding_window": 16, "max_window_layers": 1}
    assert load(write_checkpoint(tmp_path, "qwen2", **window, use_sliding_window=False)).max_length == 2048
    edit_json(tmp_path / "config.json", use_sliding_window=True)
    assert "use_sliding_window" in refusal(tmp_path)
    edit_json(tmp_path / "config.json", max_window_layers=2)
    assert load(tmp_path).max_length == 2048


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lack model.layers.2."),
        ({"num_hidden_layers": 1}, "holds model.layers.1."),
        ({"intermediate_size": 64}, "has shape (48, 32), but config.json calls for (64, 32)"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
    ],
)
def test_weights_must_match_the_config(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert message in refusal(folder)


def test_integer_weights_are_refused(folder):
    tensors = load_file(folder / "model.safetensors") | {"model.norm.weight": np.ones(32, np.int8)}
    save_file(tensors, folder / "model.safetensors")
    assert "model.norm.weight is I8" in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors"])
def test_a_missing_file_is_named(tmp_path, name):
    (write_checkpoint(tmp_path, shards=2) / name).unlink()
    assert f"has no {name}" in refusal(tmp_path, kind=FileNotFoundError)


@pytest.mark.parametrize("kept", [0, 0.9])
@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
)
def test_a_truncated_file_is_named(folder, name, kept):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(kept * len(data))])
    assert name in refusal(folder)


def test_an_index_names_only_files_beside_it(tmp_path):
    write_checkpoint(tmp_path / "other")
    folder = write_checkpoint(tmp_path / "sharded", shards=2)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"x": "../other/model.safetensors"}})
    assert "must name files beside it" in refusal(folder)


def test_code_and_pickles_in_a_checkpoint_are_never_used(folder):
    (folder / "modeling.py").write_text("raise SystemExit('ran')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    assert load(folder).vocab_size == VOCAB_SIZE
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "has no model.safetensors" in refusal(folder, kind=FileNotFoundError)


@pytest.mark.parametrize("value", [VOCAB_SIZE, -1, "2", [True], 2.5])
def test_a_bad_eos_id_is_refused(folder, value):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": value}))
    assert "eos_token_id must be ids from 0 to 268" in refusal(folder)


@pytest.mark.parametrize("dtype", ["float16", np.float16, jnp.float16, np.dtype("float16")])
def test_a_dtype_may_be_a_name_or_a_type(folder, dtype):
    assert load(folder, dtype).init_cache(1, 8)[0].dtype.itemsize == 2


def test_bad_arguments_are_refused(folder):
    assert "float32, bfloat16, float16, not 'int8'" in refusal(folder, "int8")
    assert "revision='main'" in refusal(folder, revision="main")
    assert "no model folder" in refusal(str(folder / "absent"), kind=FileNotFoundError)
    assert "give the folder" in refusal(folder / "config.json", kind=NotADirectoryError)
    assert "neither a folder nor a hub name" in refusal("a/b/c", kind=FileNotFoundError)
