"""Applies a row's masks, bias and count penalties to logits that a kernel has loaded."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jax_sampling.ops.arrays.masks import under_masks
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.pallas.kernel.task import Settings, Wide
from jax_sampling.ops.draw.counts import penalize, with_drafts


def edited(tile: Wide, ids: Int[Array, "..."], settings: Settings, vocab: Vocab) -> Float[Array, "..."]:
    """The tile's arrays have an entry for each token. That of the bitmask is the word that holds its bit."""
    allowed = None if tile.bitmask is None else (tile.bitmask.astype(jnp.int32) >> (ids & 31)) & 1 == 1
    logits = under_masks(tile.logits, ids, vocab, allowed, tile.bias)
    if tile.tables is not None:
        tables = with_drafts(tile.tables.astype(jnp.int32), ids, settings.drafts)
        logits = penalize((settings.repetition, settings.frequency, settings.presence), tables, logits)
    return logits
