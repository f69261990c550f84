"""Masks and biases on plain arrays.

The kernels run the formulas too. So floats never meet `!=` or `isnan` here, which a TPU kernel on JAX 0.11.0
takes for false at a NaN, nor `isfinite`, which a GPU kernel lacks.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Int32, Integer, UInt32

from jax_sampling._util.checks import FLOAT32_MAX
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab, blocks


def num_words(num_ids: int) -> int:
    return -(-num_ids // 32)


def pack_bitmask(token_ids: Sequence[int], vocab_size: int) -> Int32[np.ndarray, " words"]:
    """The bitmask that allows just these ids, on the host."""
    bits = np.zeros(num_words(vocab_size) * 32, bool)
    bits[np.asarray(token_ids, np.int64)] = True
    return np.packbits(bits, bitorder="little").view("<i4")


def fit_words(bitmask: Integer[Array, "... any"], num_ids: int) -> UInt32[Array, "... words"]:
    """The words for so many ids. Ids beyond the last word are forbidden."""
    missing = num_words(num_ids) - bitmask.shape[-1]
    padding = [(0, 0, 0)] * (bitmask.ndim - 1) + [(0, missing, 0)]
    return lax.pad(bitmask.astype(jnp.uint32), jnp.uint32(0), padding)


def unpack_words(words: UInt32[Array, "... words"]) -> Bool[Array, "... words*32"]:
    bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return bits.reshape(*words.shape[:-1], words.shape[-1] * 32) == 1


def own_words(bitmask: Integer[Array, "... any"], vocab: Vocab) -> UInt32[Array, "... words"]:
    """The bitmask of this device's columns."""
    if not vocab.axes:
        return fit_words(bitmask, vocab.width)
    # A shard can start inside a word, so each of its words is made from two neighbours.
    first, shift = jnp.divmod(vocab.first_id, 32)
    count, shift = num_words(vocab.width), shift.astype(jnp.uint32)
    words = fit_words(bitmask, vocab.width * lax.axis_size(vocab.axes) + 64)
    pair = lax.dynamic_slice_in_dim(words, first, count + 1, -1, allow_negative_indices=False)
    return (pair[..., :-1] >> shift) | (pair[..., 1:] << (31 - shift) << 1)


def unpack_bitmask(bitmask: Integer[Array, "... words"], vocab: Vocab) -> Bool[Array, "... width"]:
    return unpack_words(own_words(bitmask, vocab))[..., : vocab.width]


def pack_columns(allowed: Bool[Array, "rows width"], vocab: Vocab) -> Int32[Array, "rows words"]:
    """The bitmask of the whole vocabulary, from each device's columns. The padding must not be allowed."""

    def pack(bits: Array) -> Array:
        return (
            blocks(bits, False, 32).astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)[None, None]
        ).sum(-1, dtype=jnp.uint32)

    words = pack(allowed)
    if vocab.axes:
        # A shard can start inside a word. No two shards set the same bit, so a sum joins them.
        first, shift = jnp.divmod(vocab.first_id, 32)
        shift, words = shift.astype(jnp.uint32), jnp.pad(words, ((0, 0), (1, 1)))
        words = (words[:, 1:] << shift) | (words[:, :-1] >> (31 - shift) >> 1)
        whole = jnp.zeros((len(words), num_words(vocab.width * lax.axis_size(vocab.axes)) + 2), jnp.uint32)
        words = vocab.sum_shards(lax.dynamic_update_slice_in_dim(vary_like(whole, words), words, first, 1))
    return lax.bitcast_convert_type(words[:, : num_words(vocab.size)], jnp.int32)


def as_given(logits: Float[Array, "..."]) -> Float[Array, "..."]:
    """Inside a caller's `jit`, XLA may skip the rounding of 16-bit logits, and sample from other values."""
    return logits if logits.dtype.itemsize > 2 else lax.optimization_barrier(logits)


def keep(logits: Float[Array, "..."], kept: Bool[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(kept, logits, -jnp.inf)


def stay_finite(changed: Float[Array, "..."], logits: Float[Array, "..."]) -> Float[Array, "..."]:
    """Keeps float32 overflow from banning a token or spoiling its row, and leaves infinities as they were."""
    changed = jnp.where(changed < FLOAT32_MAX, changed, FLOAT32_MAX)  # `clip` is slower, since it keeps NaN.
    changed = jnp.where(changed > -FLOAT32_MAX, changed, -FLOAT32_MAX)
    return jnp.where(jnp.abs(logits) < jnp.inf, changed, logits)


def add_bias(logits: Float[Array, "..."], bias: Float[Array, "..."]) -> Float[Array, "..."]:
    """A bias of -inf bans a token whatever its logit, and one of NaN or +inf spoils an allowed token."""
    biased = jnp.where(jnp.abs(bias) < jnp.inf, stay_finite(logits + bias, logits), jnp.inf)
    return jnp.where((bias == -jnp.inf) | (logits == -jnp.inf), -jnp.inf, biased)


def nan_to_inf(logits: Float[Array, "..."]) -> Float[Array, "..."]:
    """After this a row's maximum tells its status. XLA's CPU `max` would lose a NaN in a large array."""
    return jnp.where(logits < jnp.inf, logits, jnp.inf)


def under_masks(
    logits: Float[Array, "..."],
    ids: Int[Array, "..."],
    vocab: Vocab,
    allowed: Bool[Array, "..."] | None,
    bias: Float[Array, "..."] | None,
) -> Float[Array, "..."]:
    """The float32 logits of some `ids` under a call's own masks, with -inf in the padding."""
    logits = logits.astype(jnp.float32)
    if vocab.axes or vocab.size < vocab.width:
        logits = keep(logits, ids < vocab.size)
    if allowed is not None:
        logits = keep(logits, allowed)
    if bias is not None:
        logits = add_bias(logits, bias.astype(jnp.float32))
    return logits


def allowed_logits(
    logits: Float[Array, "rows width"],
    vocab: Vocab,
    allowed: Bool[Array, "rows width"] | None = None,
    bias: Float[Array, "rows width"] | None = None,
) -> Float[Array, "rows width"]:
    """Whole rows `under_masks`, with +inf in place of NaN."""
    return nan_to_inf(under_masks(logits, vocab.ids, vocab, allowed, bias))
