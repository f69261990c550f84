"""A loaded model: the decoder's layers, run over a cache of slots."""

import copy
import functools
import uuid
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jax_sampling_models.attention import Plan, attend, make_tiles
from jax_sampling_models.batch import beside, check_layout, indices, tokens
from jax_sampling_models.cache import BLOCK, SMALL_BLOCK, LayerCache, allocate, copy_blocks
from jax_sampling_models.config import Config
from jax_sampling_models.layers import Ends, Hidden, Layer
from jax_sampling_models.rope import Rotation
from jax_sampling_models.tokenizer import Tokenizer
from jax_sampling_models.transformer import Transformer
from jax_sampling_models.weights import Weights

type Cache = tuple[LayerCache, ...]


class Model:
    """A decoder with its tokenizer and generation defaults. `load` makes one.

    Attributes:
        tokenizer: Text to token ids, token ids to bytes, and the chat template.
        vocab_size: The number of ids that can be drawn.
        logits_width: The number of columns of the logits; those past `vocab_size` are padding.
        max_length: The longest sequence that the model is made for.
        eos_token_ids: The ids that end a sequence.
        generation_config: The content of generation_config.json, empty if there is none.
        takes_device_tokens: Tells an engine that `forward` takes token ids that are still being computed.
        weights_version: Unique to these weights, so that an engine can keep what it has cached from them.
    """

    takes_device_tokens = True

    def __init__(
        self,
        config: Config,
        weights: Weights,
        tokenizer: Tokenizer,
        eos_token_ids: tuple[int, ...],
        generation_config: Mapping[str, Any],
    ) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = len(tokenizer.token_bytes)
        self.logits_width = config.num_embeddings
        self.max_length = config.rope.max_length
        self.eos_token_ids = eos_token_ids
        self.generation_config = generation_config
        self._config = config
        self._dtype = weights.dtype
        self._hold(Transformer.take(config, weights))

    def __repr__(self) -> str:
        return (
            f"Model(layers={self._config.num_layers}, hidden_size={self._config.hidden_size}, "
            f"vocab_size={self.vocab_size}, max_length={self.max_length}, dtype={self._dtype})"
        )

    @property
    def weights(self) -> Transformer:
        """The model's arrays as a pytree, with methods that can be traced and differentiated."""
        return self._weights

    def with_weights(self, weights: Transformer) -> Self:
        """A model that has these weights, such as `self.weights` after training, and is otherwise the same.

        Arrays that are on the model's device are shared, not copied. This model stays as it is.
        """
        wanted: Any = jax.tree.structure(self._weights)
        if wanted != jax.tree.structure(weights):
            raise ValueError(
                "weights must have the structure of model.weights, as do those of the same architecture "
                f"loaded in the same dtype; this {type(weights).__name__} does not"
            )
        model = copy.copy(self)
        model._hold(jax.tree.map_with_path(_replacement, self._weights, weights))
        return model

    def _hold(self, weights: Transformer) -> None:
        self._weights, self.weights_version = weights, uuid.uuid4()
        self._ends = _flatten(weights.ends)
        self._layers = [_flatten(layer) for layer in weights.layers]

    def init_cache(self, num_slots: int, max_length: int) -> Cache:
        """Room for `num_slots` sequences of up to `max_length` tokens."""
        if num_slots < 1:
            raise ValueError(f"num_slots must be at least 1, not {num_slots}")
        if not 1 <= max_length <= self.max_length:
            raise ValueError(f"max_length must be from 1 to the model's {self.max_length}, not {max_length}")
        shape = num_slots, self._config.num_kv_heads, max_length, self._config.head_size
        return tuple(allocate(*shape, self._dtype) for _ in self._layers)

    def forward(
        self,
        cache: Cache,
        token_ids: Int[np.ndarray | Array, " tokens"],
        slots: Int[np.ndarray, " tokens"],
        positions: Int[np.ndarray, " tokens"],
        logit_indices: Int[np.ndarray, " m"],
    ) -> tuple[Float[Array, "m width"], Cache]:
        """Runs a flat batch of tokens, and returns float32 logits for those at `logit_indices`.

        A slot's tokens are adjacent, at consecutive positions. A token sees positions 0 to its own, so
        writing at a position cuts the slot short there. Padding tokens come last, with slot -1. What is
        compiled depends only on the two sizes and the cache's shape. The old cache is consumed, and the
        call returns before the device is done.

        `token_ids` may be a JAX array, which is not waited for. Its values cannot be checked then: an id
        outside the model's embeddings gives NaN logits in its slot.
        """
        num_slots, _, _, capacity, _ = cache[0].shape
        token_ids = tokens(token_ids, self.logits_width, self._weights.ends.norm.gain)
        slots = indices("slots", slots, -1, num_slots)
        positions = indices("positions", positions, 0, capacity)
        check_layout(token_ids, slots, positions)
        logit_indices = indices("logit_indices", logit_indices, 0, len(token_ids))

        x, rotation, plan = _embed(*self._ends, token_ids, slots, positions, *make_tiles(slots))
        new_cache = []
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            x, layer_cache = _run_layer(*layer, x, layer_cache, rotation, plan)
            new_cache.append(layer_cache)
        return _logits(*self._ends, _select(x, logit_indices)), tuple(new_cache)

    def copy_prefix(self, cache: Cache, source: int, target: int, length: int) -> Cache:
        """Makes slot `target` hold the first `length` tokens of slot `source`. The old cache is consumed."""
        return _copy(BLOCK, cache, source, target, 0, length)

    def copy_suffix(self, cache: Cache, source: int, target: int, start: int, length: int) -> Cache:
        """`copy_prefix`, for a target whose first `start` tokens are already those of the source."""
        return _copy(SMALL_BLOCK, cache, source, target, start, length)


def _copy(block: int, cache: Cache, source: int, target: int, start: int, length: int) -> Cache:
    num_slots, _, _, capacity, _ = cache[0].shape
    slots = indices("source and target", [source, target], 0, num_slots)
    (stop,) = indices("length", [length], 0, capacity + 1)
    slots_and_range = np.array([*slots, *indices("start", [start], 0, int(stop) + 1), stop], np.int32)
    return copy_blocks(block, tuple(cache), jax.device_put(slots_and_range))


def _replacement(path: jax.tree_util.KeyPath, old: Array, new: Any) -> Array:
    name = f"weights{jax.tree_util.keystr(path)}"
    if isinstance(new, jax.core.Tracer):
        raise TypeError(f"{name} is being traced: call with_weights outside jit and grad")
    if not isinstance(new, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be an array, not {type(new).__name__}")
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise ValueError(
            f"{name} must be {old.dtype} of shape {old.shape}, not {new.dtype} of shape {new.shape}"
        )
    if isinstance(new, np.ndarray):
        new = jax.device_put(new.copy())  # A CPU could otherwise share the caller's memory.
    if new.is_deleted():
        raise ValueError(f"{name} has been deleted, as happens to an argument that is donated")
    return beside(old, new)


class _Structure:
    """A module without its arrays, as a static argument that is quick to compare."""

    def __init__(self, treedef: Any) -> None:
        self.unflatten = treedef.unflatten


# Equal structures become one object, so that all layers, and models of one shape, share their compiled code.
_structure = functools.cache(_Structure)


def _flatten(module: Ends | Layer) -> tuple[_Structure, list[Array]]:
    """Splits a module once, which spares `jit` a walk through its fields at every call."""
    arrays, treedef = jax.tree.flatten(module)
    return _structure(treedef), arrays


# Each piece is compiled alone, and one layer's code runs them all. A scan over stacked weights would copy
# them on a CPU, and an unrolled stack takes many times longer to compile.


@functools.partial(jax.jit, static_argnums=0)
def _embed(
    structure: _Structure, arrays: list[Array], token_ids: Array, *plan_fields: Array
) -> tuple[Hidden, Rotation, Plan]:
    """Also returns the plan, which is then on the device for all the layers."""
    ends, plan = structure.unflatten(arrays), Plan(*plan_fields)
    return ends.embed(token_ids), ends.rope.rotation(plan.positions), plan


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(2, 3))
def _run_layer(
    structure: _Structure, arrays: list[Array], x: Hidden, cache: LayerCache, rotation: Rotation, plan: Plan
) -> tuple[Hidden, LayerCache]:
    return structure.unflatten(arrays)(x, rotation, functools.partial(attend, cache, plan))


@jax.jit
def _select(x: Hidden, logit_indices: Array) -> Hidden:
    return x[logit_indices]


@functools.partial(jax.jit, static_argnums=0)
def _logits(structure: _Structure, arrays: list[Array], x: Hidden) -> Float[Array, "m width"]:
    return structure.unflatten(arrays).logits(x)
