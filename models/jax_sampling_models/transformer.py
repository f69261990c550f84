"""All of a model's weights as one pytree, with the pure functions that run inside a caller's `jit`."""

import contextlib
import functools
import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jax_sampling_models.batch import traceable_indices
from jax_sampling_models.cache import Entries, LayerCache, layout
from jax_sampling_models.config import Config
from jax_sampling_models.layers import Ends, Hidden, Layer
from jax_sampling_models.meshes import rows_of, run_split, specs_of
from jax_sampling_models.rope import Rotation
from jax_sampling_models.row_attention import attend_next, attend_within, store
from jax_sampling_models.row_cache import RowCache
from jax_sampling_models.weights import Weights

type Logits = Float[Array, "rows width"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Transformer:
    """`Model.weights`: a pytree whose leaves are all trainable. Pass it to your `jit` as an argument.

    Token ids are padded with -1, on either side or in between. An id in a JAX array cannot be checked: one
    past the model's embeddings gives NaN in its row.
    """

    ends: Ends
    layers: tuple[Layer, ...]

    def __repr__(self) -> str:
        # After `jax.tree.map` the leaves can be anything, such as shardings.
        count = sum(math.prod(getattr(leaf, "shape", ())) for leaf in jax.tree.leaves(self))
        return f"Transformer(layers={len(self.layers)}, parameters={count:_})"

    @classmethod
    def take(cls, config: Config, weights: Weights) -> Self:
        ends = Ends.take(config, weights)
        layers = tuple(Layer.take(config, weights, f"model.layers.{i}") for i in range(config.num_layers))
        weights.check_all_taken()
        return cls(ends, layers)

    @property
    def head(self) -> Float[Array, "hidden width"]:
        """The logits are `hidden_states(token_ids) @ head`. In a tied model this is the embedding."""
        return self.ends.output.columns

    def hidden_states(self, token_ids: Int[Any, "*rows length"]) -> Float[Array, "*rows length hidden"]:
        """What the head turns into the logits that follow each token, in float32. It is differentiable.

        Padding repeats the state of the last token before it, or is zero if there is none. So, however a
        prompt is padded, its last column has the state that predicts the first token of the output.
        """
        token_ids = self._read("token_ids", token_ids)
        if token_ids.ndim == 0 or token_ids.size == 0 or token_ids.shape[-1] > self.ends.rope.max_length:
            raise ValueError(
                f"token_ids must have at least one row, of 1 to the model's {self.ends.rope.max_length} ids, "
                f"not shape {token_ids.shape}"
            )
        return _hidden_states(self, token_ids)

    def prefill(self, prompt_ids: Int[Any, "rows length"], max_length: int) -> tuple[Logits, RowCache]:
        """The float32 logits that follow each prompt, and a cache with room for `max_length` tokens a row.

        `max_length` is static, and counts the prompt. A row of padding alone is empty, with logits of zero.
        """
        prompt_ids, longest = self._read("prompt_ids", prompt_ids), self.ends.rope.max_length
        if prompt_ids.ndim != 2 or prompt_ids.size == 0:
            raise ValueError(f"prompt_ids must be [rows, length] and not empty, not {prompt_ids.shape}")
        if not isinstance(max_length, numbers.Integral):
            raise TypeError(f"max_length must be a static integer, not {type(max_length).__name__}")
        if not prompt_ids.shape[1] <= max_length <= longest:
            raise ValueError(
                f"max_length must be from the prompts' {prompt_ids.shape[1]} columns to the model's "
                f"{longest}, not {max_length}"
            )
        return _prefill(self, prompt_ids, int(max_length))

    def step(self, cache: RowCache, token_ids: Int[Any, " rows"]) -> tuple[Logits, RowCache]:
        """Adds a token to each row, and gives the float32 logits that follow it.

        A row that gets -1 stays as it is, with logits of zero. A row that is full stays as it is too, with
        logits of NaN, which a sampler reports as that row's failure. It cannot be differentiated.
        """
        if not isinstance(cache, RowCache):
            raise TypeError(f"cache must be a RowCache, as from prefill, not {type(cache).__name__}")
        token_ids, rows = self._read("token_ids", token_ids), len(cache.lengths)
        if token_ids.shape != (rows,):
            raise ValueError(f"token_ids must have shape ({rows},), like the cache, not {token_ids.shape}")
        wanted = [self._cache_layout(rows, cache.max_length)] * len(self.layers)
        if [(layer.shape, layer.dtype) for layer in cache.layers] != wanted:
            raise ValueError(
                f"cache must come from a model of this architecture and dtype, with {rows} rows in each array"
            )
        return _step(self, cache, token_ids)

    def _read(self, name: str, token_ids: Any) -> Array:
        ids = traceable_indices(name, token_ids, self._width)
        return jax.device_put(ids) if isinstance(ids, np.ndarray) else ids

    @property
    def _width(self) -> int:
        return self.ends.output.matrix.shape[self.ends.output.transposed]

    def _cache_layout(self, rows: int, max_length: int) -> tuple[tuple[int, ...], np.dtype]:
        attention, head_size = self.layers[0].attention, 2 * len(self.ends.rope.frequencies)
        return layout(rows, attention.num_kv_heads, max_length, head_size, attention.qkv.matrix.dtype)


@contextlib.contextmanager
def _standard_promotion() -> Iterator[None]:
    """A caller's strict modes are about the caller's own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@jax.jit
@_standard_promotion()
def _hidden_states(
    weights: Transformer, token_ids: Int[Array, "*rows length"]
) -> Float[Array, "*rows length hidden"]:
    def run(weights: Transformer, token_ids: Array) -> Array:
        hidden, _ = _run_rows(weights, token_ids.reshape(-1, token_ids.shape[-1]))
        return hidden.reshape(*token_ids.shape, -1)

    return run_split(run, specs_of(token_ids), weights, token_ids)


@functools.partial(jax.jit, static_argnums=2)
@_standard_promotion()
def _prefill(
    weights: Transformer, prompt_ids: Int[Array, "rows length"], max_length: int
) -> tuple[Logits, RowCache]:
    run = functools.partial(_run_prompts, max_length=max_length)
    return run_split(run, rows_of(prompt_ids), weights, prompt_ids)


@jax.jit
@_standard_promotion()
def _step(weights: Transformer, cache: RowCache, token_ids: Int[Array, " rows"]) -> tuple[Logits, RowCache]:
    logits, cache = run_split(_run_next, (rows_of(cache.lengths), specs_of(cache)), weights, cache, token_ids)
    return _refusing_derivatives(logits), cache


@jax.custom_jvp
def _refusing_derivatives(logits: Logits) -> Logits:
    """The cache holds bits, so JAX would silently leave every key and value out of a derivative."""
    return logits


@_refusing_derivatives.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "step cannot be differentiated: take gradients through hidden_states, and to decode inside grad, "
        "use jax.lax.stop_gradient(weights)"
    )


def _run_prompts(
    weights: Transformer, prompt_ids: Int[Array, "rows length"], max_length: int
) -> tuple[Logits, RowCache]:
    hidden, entries = _run_rows(weights, prompt_ids)
    positions, empty = _positions(prompt_ids), jnp.zeros(*weights._cache_layout(len(prompt_ids), max_length))
    layers = tuple(store(empty, positions, layer_entries) for layer_entries in entries)
    return weights.ends.output(hidden[:, -1]), RowCache(layers, positions.max(1) + 1, max_length)


def _run_next(
    weights: Transformer, cache: RowCache, token_ids: Int[Array, " rows"]
) -> tuple[Logits, RowCache]:
    x, rotation = weights.ends.embed(jnp.maximum(token_ids, 0)), weights.ends.rope.rotation(cache.lengths)
    layers = []
    for layer, layer_cache in zip(weights.layers, cache.layers, strict=True):
        x, layer_cache = _step_layer(layer, x, rotation, layer_cache, cache.lengths)
        layers.append(layer_cache)
    is_token, has_room = token_ids >= 0, cache.lengths < cache.max_length
    # Marking the hidden state spares a pass over the logits.
    hidden = jnp.where(has_room[:, None], weights.ends.norm(x), jnp.nan)
    logits = weights.ends.output(jnp.where(is_token[:, None], hidden, 0))
    return logits, replace(cache, layers=tuple(layers), lengths=cache.lengths + (is_token & has_room))


def _run_rows(
    weights: Transformer, token_ids: Int[Array, "rows length"]
) -> tuple[Float[Array, "rows length hidden"], list[Entries]]:
    """The hidden states, and each layer's keys and values."""
    is_token = token_ids >= 0
    x = weights.ends.embed(jnp.maximum(token_ids, 0).ravel())
    rotation, entries = weights.ends.rope.rotation(_positions(token_ids).ravel()), []
    for layer in weights.layers:
        x, layer_entries = _rows_layer(layer, x, rotation, is_token)
        entries.append(layer_entries)
    hidden = weights.ends.norm(x).reshape(*token_ids.shape, -1)
    last_token = lax.cummax(jnp.where(is_token, jnp.arange(token_ids.shape[1]), -1), axis=1)[..., None]
    return jnp.where(last_token >= 0, jnp.take_along_axis(hidden, last_token, 1), 0), entries


def _positions(token_ids: Int[Array, "rows length"]) -> Int[Array, "rows length"]:
    """Each token's position in its sequence; -1 for padding."""
    return jnp.where(token_ids >= 0, jnp.cumsum(token_ids >= 0, 1, dtype=jnp.int32) - 1, -1)


# With a `jit` of its own, a layer is traced once for the whole stack.


@jax.jit
@jax.checkpoint  # A gradient keeps only each layer's input, and not its attention scores.
def _rows_layer(layer: Layer, x: Hidden, rotation: Rotation, is_token: Array) -> tuple[Hidden, Entries]:
    return layer(x, rotation, functools.partial(attend_within, is_token))


@jax.jit
def _step_layer(
    layer: Layer, x: Hidden, rotation: Rotation, cache: LayerCache, positions: Array
) -> tuple[Hidden, LayerCache]:
    return layer(x, rotation, functools.partial(attend_next, cache, positions))
