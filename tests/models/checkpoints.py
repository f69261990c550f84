"""Writes tiny random checkpoints in the hub's format, with no PyTorch."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ADDED_TOKENS = ["<think>", "</think>"]
MERGES = [("h", "e"), ("Ġ", "t"), ("Ġt", "he"), ("i", "n"), ("l", "l"), ("Ġ", "a"), ("Ã", "©"), ('"', ":")]
EOS_TOKEN_ID = 256 + len(MERGES) + SPECIAL_TOKENS.index("<|im_end|>")
VOCAB_SIZE = 256 + len(MERGES) + len(SPECIAL_TOKENS) + len(ADDED_TOKENS)
LOGITS_WIDTH = 288

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


def write_checkpoint(
    folder, model_type="llama", *, seed=0, shards=1, stored_dtype="float32", generation_config=None, **fields
):
    """Writes a complete checkpoint that `jax_sampling_models.load` reads, and returns its folder.

    Ids 0 to 255 are the bytes themselves; MERGES, SPECIAL_TOKENS and ADDED_TOKENS follow, and then padding
    columns up to LOGITS_WIDTH. `fields` go into config.json, and the weights are shaped to match.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": [ARCHITECTURES[model_type]],
        "model_type": model_type,
        "vocab_size": LOGITS_WIDTH,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16 if model_type == "qwen3" else 8,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000.0,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": EOS_TOKEN_ID,
        **fields,
    }
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": EOS_TOKEN_ID, **(generation_config or {})})
    write_json(folder / "tokenizer.json", byte_level_tokenizer())
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "chat_template": CHAT_TEMPLATE,
        },
    )
    tensors = {name: value.astype(jnp.dtype(stored_dtype)) for name, value in _tensors(config, seed).items()}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        shard = {name: value for name, value in tensors.items() if weight_map[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    return folder


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | changes)


def byte_level_tokenizer():
    """The content of a tokenizer.json in the style of GPT-2, Llama 3 and Qwen."""
    stand_ins = iter(range(256, 512))
    alphabet = [chr(b if chr(b).isprintable() and b != ord(" ") else next(stand_ins)) for b in range(256)]
    pieces = alphabet + [left + right for left, right in MERGES]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    added = [
        _added_token(len(pieces) + index, text, special=text in SPECIAL_TOKENS)
        for index, text in enumerate(SPECIAL_TOKENS + ADDED_TOKENS)
    ]
    return _tokenizer(pieces, MERGES, added, pre_tokenizer=byte_level, decoder=byte_level)


def sentencepiece_tokenizer():
    """The content of a tokenizer.json in the style of Llama 2: a BOS, "▁" for a space, and byte fallback."""
    specials = ["<unk>", "<s>", "</s>"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "é", "hi", "▁hi"]
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    specification = _tokenizer(
        pieces,
        [("h", "i"), ("▁", "hi")],
        [_added_token(index, text, special=True) for index, text in enumerate(specials)],
        normalizer={
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        post_processor={
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        decoder={
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    )
    specification["model"] |= {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    return specification


def _added_token(token_id, text, *, special):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": text, "special": special, **flags}


def _tokenizer(pieces, merges, added, **components):
    absent = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor"))
    model = {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": merges}
    return {"version": "1.0", **absent, "added_tokens": added, **components, "model": model}


def _tensors(config, seed):
    rng = np.random.default_rng(seed)
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    tensors = {}

    def linear(name, outputs, inputs, bias=False, gain=1.5):
        tensors[f"{name}.weight"] = rng.normal(0, gain * inputs**-0.5, (outputs, inputs))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, outputs)

    def norm(name, size):
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, size)

    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        for name, outputs in {"q_proj": queries, "k_proj": keys, "v_proj": keys}.items():
            linear(f"{layer}.self_attn.{name}", outputs, hidden, attention_bias or family == "qwen2")
        linear(f"{layer}.self_attn.o_proj", hidden, queries, attention_bias)
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", config["head_dim"])
            norm(f"{layer}.self_attn.k_norm", config["head_dim"])
        linear(f"{layer}.mlp.gate_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, mlp_bias)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2)
    return tensors
