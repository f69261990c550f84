"""A batch as the TPU's kernel takes it."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_sampling.ops.arrays.masks import fit_words, num_words
from jax_sampling.ops.arrays.rows import take_rows
from jax_sampling.ops.backends.pallas.kernel.task import (
    Settings,
    Wide,
    compute_sharpness,
    convert_to_kernel_dtype,
)
from jax_sampling.ops.draw.batch import Batch, Source


def wide_arrays(source: Source) -> Wide:
    bitmask, width = source.bitmask, source.logits.shape[-1]
    if bitmask is not None and bitmask.shape[-1] != num_words(width):
        bitmask = fit_words(bitmask, width)
    logits, bias = jax.tree.map(convert_to_kernel_dtype, (source.logits, source.bias))
    return Wide(logits, bitmask, bias, None if source.counts is None else source.counts.tables)


def settings_of(batch: Batch, model_temperature: Float[Array, " rows"]) -> Settings:
    rules, (strengths, slot) = batch.rules, _penalties(batch.source)
    # Beside rows that have counts, a TPU applies some to those that have none.
    repetition, frequency, presence = (
        jnp.where(slot >= 0, strengths[:, at], off) for at, off in enumerate((1, 0, 0))
    )
    first_key, second_key = lax.bitcast_convert_type(batch.keys, jnp.int32).T
    drafts = None if batch.source.counts is None else batch.source.drafts
    return Settings(
        sharpness=compute_sharpness(rules.temperature),
        model_sharpness=compute_sharpness(model_temperature),
        top_k=rules.top_k.astype(jnp.float32),
        top_p=rules.top_p,
        log_min_p=jnp.log(rules.min_p),
        repetition=repetition,
        frequency=frequency,
        presence=presence,
        live=batch.live.astype(jnp.int32),
        slot=slot,
        first_key=first_key,
        second_key=second_key,
        drafts=() if drafts is None else tuple(drafts.astype(jnp.int32).T),
    )


def _penalties(source: Source) -> tuple[Float[Array, "rows n"], Int[Array, " rows"]]:
    """Each row's strengths, and its slot if it wants the counts and they are on this device."""
    counts, slots, num_rows = source.counts, source.slots.indices, len(source.logits)
    if counts is None:
        return jnp.zeros((num_rows, 3), jnp.float32), jnp.full(num_rows, -1, jnp.int32)
    if slots is None:
        return counts.strengths, jnp.where(counts.wanted, jnp.arange(num_rows, dtype=jnp.int32), -1)
    is_here = (slots >= 0) & (slots < len(counts.tables))
    return take_rows(counts.strengths, slots), jnp.where(counts.wanted & is_here, slots, -1)
