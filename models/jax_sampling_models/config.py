"""Reads config.json into the few numbers that define a decoder, and refuses what is not implemented."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_sampling_models.fields import count, flag, positive
from jax_sampling_models.rope import Rope

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


@dataclass(frozen=True)
class Config:
    """The shape of a decoder. The three families differ only in their biases and in `qk_norm`."""

    num_embeddings: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Config":
        """Reads the content of config.json. Absent fields take the defaults that transformers gives them."""
        family = _family(fields)
        num_layers = count(fields, "num_hidden_layers")
        _refuse_unimplemented(fields, family, num_layers)
        hidden_size = count(fields, "hidden_size")
        num_heads = count(fields, "num_attention_heads")
        num_kv_heads = count(fields, "num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise ValueError(
                f"config.json: num_key_value_heads ({num_kv_heads}) must divide "
                f"num_attention_heads ({num_heads})"
            )
        head_size = count(fields, "head_dim", 128 if family == "qwen3" else hidden_size // num_heads)
        max_length = count(fields, "max_position_embeddings", 2048 if family == "llama" else 32768)
        attention_bias = family != "qwen2" and flag(fields, "attention_bias")
        return cls(
            num_embeddings=count(fields, "vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=count(fields, "intermediate_size"),
            num_layers=num_layers,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=head_size,
            norm_epsilon=positive(fields, "rms_norm_eps", 1e-6),
            rope=Rope.parse(fields, head_size, max_length),
            qkv_bias=family == "qwen2" or attention_bias,
            output_bias=attention_bias,
            mlp_bias=family == "llama" and flag(fields, "mlp_bias"),
            qk_norm=family == "qwen3",
            tied_head=flag(fields, "tie_word_embeddings"),
        )


def _family(fields: Mapping[str, Any]) -> str:
    family, architectures = fields.get("model_type"), fields.get("architectures")
    for known, architecture in _ARCHITECTURES.items():
        if family == known and architectures in (None, [], [architecture]):
            return known
    raise ValueError(
        f"config.json: architectures={architectures!r} with model_type={family!r} is not supported; "
        f"supported are {', '.join(_ARCHITECTURES.values())}"
    )


def _refuse_unimplemented(fields: Mapping[str, Any], family: str, num_layers: int) -> None:
    allowed_values = {
        "hidden_act": ("silu", "swish"),
        "is_causal": (True,),
        "quantization_config": (None,),
        "rope_interleaved": (False,),
    }
    for name, allowed in allowed_values.items():
        if fields.get(name) not in (None, *allowed):
            only = "only unquantized weights are" if allowed == (None,) else f"only {allowed[0]!r} is"
            raise ValueError(f"config.json: {name}={fields[name]!r} is not supported; {only}")

    layer_types = fields.get("layer_types")
    if layer_types is not None:
        if not isinstance(layer_types, list):
            raise ValueError(f"config.json: layer_types must be a list, not {layer_types!r}")
        for kind in layer_types:
            if kind != "full_attention":
                raise ValueError(f"config.json: layer_types has {kind!r}; only 'full_attention' is supported")
    elif family != "llama" and flag(fields, "use_sliding_window") and fields.get("sliding_window", 4096):
        # Qwen's window starts at layer max_window_layers, which may be past the last one.
        first = 0 if fields.get("max_window_layers") == 0 else count(fields, "max_window_layers", 28)
        if first < num_layers:
            raise ValueError("config.json: use_sliding_window=true is not supported; only full attention is")
