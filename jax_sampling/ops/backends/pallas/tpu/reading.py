"""Reads a chunk of eight rows: edits it, keeps it on the chip, and summarizes its blocks."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int, Shaped

from jax_sampling._util.checks import FLOAT32_MAX
from jax_sampling.ops.arrays.masks import num_words
from jax_sampling.ops.arrays.vocab import BLOCK, Vocab
from jax_sampling.ops.backends.pallas.kernel.masks import edited
from jax_sampling.ops.backends.pallas.kernel.task import Ref, Settings, Summary, Wide
from jax_sampling.ops.backends.pallas.tpu.dtypes import widened
from jax_sampling.ops.backends.pallas.tpu.layout import LANES, ROWS, TILE, Register, at_lanes, iota
from jax_sampling.ops.backends.pallas.tpu.rows import Memory
from jax_sampling.ops.draw.logprobs import model_logits
from jax_sampling.ops.draw.rules import relative_to_top

PAIR = 2 * TILE * BLOCK
"""The columns of two tiles, whose bitmask fills a register."""


@dataclasses.dataclass(frozen=True)
class Reading:
    settings: Settings
    vocab: Vocab
    memory: Memory
    summary: Summary
    """References to `[tiles, 128]`, where a lane is a block of the tile and a row."""

    model_summary: Summary | None

    def read(self, chunk: Wide, index: Int[Array, ""], unroll: bool) -> None:
        pairs = chunk.logits.shape[1] // PAIR
        sharpness, model_sharpness = (
            _stacked(each).T[:1] for each in (self.settings.sharpness, self.settings.model_sharpness)
        )

        def read_pair(pair: Array, _: None) -> None:
            for half in range(2):
                tile = (index * pairs + pair) * 2 + half
                shape = TILE, ROWS, LANES
                ids = (tile * TILE + iota(shape, 0)) * BLOCK + iota(shape, 2)
                loaded = _load(chunk, pair, half)
                logits = edited(loaded, ids, self.settings, self.vocab)
                self.memory.run(tile * TILE, TILE)[...] = logits.reshape(-1, LANES)
                _summarize(logits, sharpness, self.summary, tile)
                if self.model_summary is not None:
                    own = model_logits(loaded.logits, ids, self.vocab)
                    _summarize(own, model_sharpness, self.model_summary, tile)

        with jax.named_scope("read"):
            lax.fori_loop(0, pairs, read_pair, None, unroll=unroll)


def _load(chunk: Wide, pair: Int[Array, ""], half: int) -> Wide:
    def tile_of(ref: Ref) -> Shaped[Array, "16 8 128"]:
        values = ref[:, pl.ds(pl.multiple_of(pair * PAIR + half * TILE * BLOCK, TILE * BLOCK), TILE * BLOCK)]
        return jnp.stack(jnp.split(widened(values), TILE, 1))

    loaded = jax.tree.map(tile_of, chunk._replace(bitmask=None))
    if chunk.bitmask is None:
        return loaded
    words, shape = chunk.bitmask[:, pl.ds(pl.multiple_of(pair * LANES, LANES), LANES)], (TILE, ROWS, LANES)
    lanes = (half * TILE + iota(shape, 0)) * num_words(BLOCK) + (iota(shape, 2) >> 5)
    return loaded._replace(bitmask=at_lanes(_stacked(words), lanes.reshape(-1, LANES)).reshape(shape))


def _summarize(
    logits: Float[Array, "16 8 128"], sharpness: Float[Array, "1 128"], into: Summary, tile: Int[Array, ""]
) -> None:
    """Transposed, a block is reduced across registers, which takes far fewer bundles than across lanes."""
    summary = _summarize_columns(logits.reshape(-1, LANES).T, sharpness)
    for ref, values in zip(into, summary, strict=True):
        ref[pl.ds(tile, 1), :] = values[None]


def _stacked(register: Register) -> Shaped[Array, "128 128"]:
    return jnp.broadcast_to(register, (TILE, ROWS, LANES)).reshape(-1, LANES)


def _summarize_columns(logits: Float[Array, "128 n"], sharpness: Float[Array, "..."]) -> Summary:
    """Each column of `logits` is one block."""
    maxima = logits.max(0)
    masses = jnp.exp(relative_to_top(logits, jnp.maximum(maxima, -FLOAT32_MAX)[None], sharpness)).sum(0)
    # A maximum may lose a NaN, but a sum does not. So no token need be tested for one.
    return Summary(jnp.where(masses < jnp.inf, maxima, jnp.inf), masses)
