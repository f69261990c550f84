"""The decoder as pytrees, each of which takes its own tensors from a checkpoint.

Matrices and the cache have the model's dtype. Activations are float32, and are rounded only on their way
into a matrix product or the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jax_sampling_models.attention import Heads
from jax_sampling_models.cache import Entries
from jax_sampling_models.config import Config
from jax_sampling_models.linear import Linear
from jax_sampling_models.rope import Rope, Rotation, rotate
from jax_sampling_models.weights import Weights

type Hidden = Float[Array, "tokens hidden"]
type Mix[Kept] = Callable[[Heads, Entries], tuple[Heads, Kept]]
"""Knows which tokens see which. From queries, keys and values, it gives mixed values and what to keep."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RMSNorm:
    """Scales the last axis to a root mean square of one, and then by a learned gain."""

    gain: Float[Array, " size"]
    epsilon: float = field(metadata={"static": True})

    @classmethod
    def take(cls, weights: Weights, name: str, size: int, epsilon: float) -> Self:
        return cls(jax.device_put(weights.take(f"{name}.weight", size).astype(np.float32)), epsilon)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * self.gain


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Attention:
    """The projections around grouped-query attention."""

    qkv: Linear
    output: Linear
    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    num_heads: int = field(metadata={"static": True})
    num_kv_heads: int = field(metadata={"static": True})

    @classmethod
    def take(cls, config: Config, weights: Weights, name: str) -> Self:
        hidden, size, epsilon = config.hidden_size, config.head_size, config.norm_epsilon
        heads = {"q_proj": config.num_heads, "k_proj": config.num_kv_heads, "v_proj": config.num_kv_heads}
        sizes = {f"{name}.{part}": count * size for part, count in heads.items()}
        mixed = config.num_heads * size
        return cls(
            qkv=Linear.take(weights, hidden, sizes, config.qkv_bias),
            output=Linear.take(weights, mixed, {f"{name}.o_proj": hidden}, config.output_bias),
            query_norm=RMSNorm.take(weights, f"{name}.q_norm", size, epsilon) if config.qk_norm else None,
            key_norm=RMSNorm.take(weights, f"{name}.k_norm", size, epsilon) if config.qk_norm else None,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
        )

    def __call__[Kept](self, x: Hidden, rotation: Rotation, mix: Mix[Kept]) -> tuple[Hidden, Kept]:
        heads = self.qkv(x).reshape(len(x), self.num_heads + 2 * self.num_kv_heads, -1)
        queries, keys, values = jnp.split(heads, [self.num_heads, self.num_heads + self.num_kv_heads], axis=1)
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        entries = jnp.stack([rotate(keys, rotation), values], axis=1).astype(self.qkv.matrix.dtype)
        mixed, kept = mix(rotate(queries, rotation), entries)
        return self.output(mixed.reshape(len(x), -1)), kept


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GatedMLP:
    """down(silu(gate(x)) * up(x))."""

    gate_and_up: Linear
    down: Linear

    @classmethod
    def take(cls, config: Config, weights: Weights, name: str) -> Self:
        hidden, inner = config.hidden_size, config.intermediate_size
        sizes = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        return cls(
            gate_and_up=Linear.take(weights, hidden, sizes, config.mlp_bias),
            down=Linear.take(weights, inner, {f"{name}.down_proj": hidden}, config.mlp_bias),
        )

    def __call__(self, x: Hidden) -> Hidden:
        gate, up = jnp.split(self.gate_and_up(x), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layer:
    """Attention and then an MLP, each normalized before and added to its input."""

    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: GatedMLP

    @classmethod
    def take(cls, config: Config, weights: Weights, name: str) -> Self:
        size, epsilon = config.hidden_size, config.norm_epsilon
        return cls(
            attention_norm=RMSNorm.take(weights, f"{name}.input_layernorm", size, epsilon),
            attention=Attention.take(config, weights, f"{name}.self_attn"),
            mlp_norm=RMSNorm.take(weights, f"{name}.post_attention_layernorm", size, epsilon),
            mlp=GatedMLP.take(config, weights, f"{name}.mlp"),
        )

    def __call__[Kept](self, x: Hidden, rotation: Rotation, mix: Mix[Kept]) -> tuple[Hidden, Kept]:
        attended, kept = self.attention(self.attention_norm(x), rotation, mix)
        x = x + attended
        return x + self.mlp(self.mlp_norm(x)), kept


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ends:
    """The embedding before the layers and the head after them, which may share one matrix."""

    embedding: Linear
    norm: RMSNorm
    head: Linear | None
    rope: Rope = field(metadata={"static": True})

    @classmethod
    def take(cls, config: Config, weights: Weights) -> Self:
        size, width = config.hidden_size, config.num_embeddings
        embedding = Linear.take(weights, size, {"model.embed_tokens": width})
        norm = RMSNorm.take(weights, "model.norm", size, config.norm_epsilon)
        head = None
        if not config.tied_head or "lm_head.weight" in weights:
            head = Linear.take(weights, size, {"lm_head": width})
            # Some tied checkpoints store the head anyway. It is kept only if it differs.
            if config.tied_head and jnp.array_equal(head.matrix, embedding.matrix):
                head = None
        return cls(embedding, norm, head, config.rope)

    @property
    def output(self) -> Linear:
        return self.embedding if self.head is None else self.head

    def embed(self, token_ids: Int[Array, " tokens"]) -> Hidden:
        return self.embedding.rows(token_ids)

    def logits(self, x: Hidden) -> Float[Array, "tokens width"]:
        return self.output(self.norm(x))
