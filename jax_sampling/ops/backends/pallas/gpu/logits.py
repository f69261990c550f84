"""Reads chunks of one row's logits from global memory, and applies its masks, bias and count penalties."""

import dataclasses
import math
from functools import reduce
from itertools import zip_longest
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int32

from jax_sampling.ops.arrays.masks import num_words
from jax_sampling.ops.arrays.vocab import BLOCK, Vocab, num_blocks
from jax_sampling.ops.backends.pallas.gpu.arguments import Arguments
from jax_sampling.ops.backends.pallas.gpu.simt import instructions as simt
from jax_sampling.ops.backends.pallas.kernel.masks import edited
from jax_sampling.ops.backends.pallas.kernel.task import Ref, Settings, Wide
from jax_sampling.ops.draw.counts import penalize, with_drafts

CHUNK_SIZE = 8
"""A thread reads this many consecutive tokens at a time, which in bfloat16 is one load."""

CHUNKS_PER_BLOCK = BLOCK // CHUNK_SIZE


class Chunk(NamedTuple):
    """What was loaded for some consecutive tokens."""

    token_ids: list[Int32[Array, ""]]
    logits: list[Float[Array, ""]]
    mask_word: Int32[Array, ""] | None
    bias: list[Float[Array, ""]] | None
    counts: list[Array] | None


@dataclasses.dataclass(frozen=True)
class LogitsReader:
    """Loading is separate from processing, so that a thread can have several chunks in flight."""

    arguments: Arguments
    row: Int32[Array, ""]
    settings: Settings
    vocab_size: int

    @property
    def block_count(self) -> int:
        return num_blocks(self.arguments.logits.shape[1])

    @property
    def vocab(self) -> Vocab:
        """Its width is whole blocks, so ids beyond the last column are masked as padding."""
        return Vocab(self.vocab_size, self.block_count * BLOCK)

    def load_chunk(self, first_id: Int32[Array, ""], length: int = CHUNK_SIZE) -> Chunk:
        """`first_id` is a multiple of `length`, in one of the row's blocks."""
        arguments, slot = self.arguments, self.settings.slot
        logits = _load_columns(arguments.logits, self.row, first_id, length)
        mask_word = None if arguments.bitmask is None else self._load_mask_word(arguments.bitmask, first_id)
        bias = None if arguments.bias is None else _load_columns(arguments.bias, self.row, first_id, length)
        counts = None
        if arguments.counts is not None:
            # A branch would delay this load, so rows without penalties all load one cached address.
            column = jnp.where(slot >= 0, first_id, 0)
            counts = _load_columns(arguments.counts.tables, jnp.maximum(slot, 0), column, length)
        return Chunk([first_id + offset for offset in range(length)], logits, mask_word, bias, counts)

    def process_chunk(self, chunk: Chunk) -> list[Float[Array, ""]]:
        """Returns the float32 logits that are sampled from."""
        logits = [
            edited(Wide(logit, chunk.mask_word, bias, None), token_id, self.settings, self.vocab)
            for token_id, logit, bias in zip_longest(chunk.token_ids, chunk.logits, chunk.bias or ())
        ]
        return logits if chunk.counts is None else self._apply_penalties(chunk, logits)

    def _apply_penalties(self, chunk: Chunk, logits: list[Array]) -> list[Array]:
        assert chunk.counts is not None
        settings = self.settings
        strengths = settings.repetition, settings.frequency, settings.presence
        counts = [
            with_drafts(count.astype(jnp.int32), token_id, settings.drafts)
            for count, token_id in zip(chunk.counts, chunk.token_ids, strict=True)
        ]
        # The mask is 0 for a slot of -1. If it were a branch, LLVM would sink the load of the counts.
        slot_mask = ~(settings.slot >> 31)
        return lax.cond(
            reduce(jnp.bitwise_or, counts) & slot_mask != 0,
            lambda: [penalize(strengths, *each) for each in zip(counts, logits, strict=True)],
            lambda: logits,
        )

    def _load_mask_word(self, bitmask: Ref, first_id: Array) -> Int32[Array, ""]:
        """Ids beyond the last word are forbidden."""
        index, word_count = first_id >> 5, bitmask.shape[1]
        if word_count >= num_words(self.vocab.width):
            return simt.load(bitmask, (self.row, index))
        word = simt.load(bitmask, (self.row, jnp.minimum(index, word_count - 1)))
        return jnp.where(index < word_count, word, 0)


def _load_columns(ref: Ref, row: Array, first_column: Array, length: int) -> list[Array]:
    """Uses the widest loads that are aligned in every row. Columns beyond the last repeat earlier values."""
    width = ref.shape[1]
    vector_length = math.gcd(width, length, simt.MAX_VECTOR_BYTES // ref.dtype.itemsize)
    columns = [first_column + offset for offset in range(0, length, vector_length)]
    if width % BLOCK:
        columns = [jnp.minimum(column, width - vector_length) for column in columns]
    return [value for column in columns for value in simt.load_vector(ref, (row, column), vector_length)]
