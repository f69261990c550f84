"""A plain float64 decoder in NumPy, with no cache, that shares no code with the library."""

import json

import numpy as np
from safetensors.numpy import load_file


def read_tensors(folder):
    return {
        name: value.astype(np.float64)
        for file in folder.glob("*.safetensors")
        for name, value in load_file(file).items()
    }


def reference_logits(folder, token_ids, tensors=None):
    """The logits after each token, for a checkpoint with unscaled RoPE, or for other tensors in its place."""
    config = json.loads((folder / "config.json").read_text())
    tensors = tensors or read_tensors(folder)
    length, size = len(token_ids), config["head_dim"]
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    turns = np.exp(1j * np.outer(np.arange(length), config["rope_theta"] ** (-np.arange(0, size, 2) / size)))

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(x, name):
        return (
            x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * tensors[f"{name}.weight"]
        )

    def heads(x, name, letter):
        x = linear(x, f"{name}.{letter}_proj").reshape(length, -1, size).swapaxes(0, 1)
        if letter == "v":
            return x
        if config["model_type"] == "qwen3":
            x = norm(x, f"{name}.{letter}_norm")
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = tensors["model.embed_tokens.weight"][np.asarray(token_ids)]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        q, k, v = (
            heads(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", letter) for letter in "qkv"
        )
        weights = np.tril(np.exp(q @ k.repeat(group, 0).swapaxes(1, 2) / np.sqrt(size)))
        mixed = weights / weights.sum(-1, keepdims=True) @ v.repeat(group, 0)
        x = x + linear(mixed.swapaxes(0, 1).reshape(length, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(
            gate / (1 + np.exp(-gate)) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj"
        )
    return linear(norm(x, "model.norm"), "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head")
