"""`bad_token_sequences`, which is also what `bad_words` become."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jax_sampling._util import checks
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.params import SamplingParams
from jax_sampling.penalizers.stages import BuiltIn

type Sequences = Int[Array, "sequences longest"]
"""Aligned at their ends, with -1 before their starts."""

type Recent = Int[Array, " longest-1"]
"""The last tokens of the output."""


class BannedSequences(BuiltIn):
    """Applies `bad_token_sequences`: bans a sequence's last token when the output ends with the rest."""

    name = "bad_token_sequences"
    switches = ("bad_token_sequences",)

    def read(self, params: SamplingParams, prompt_length: int) -> Int[np.ndarray, "sequences longest"]:
        limits, sequences = self.setup.limits, params.bad_token_sequences
        count, length = limits.max_bad_token_sequences, limits.max_bad_token_sequence_length
        checks.at_most(
            "the number of bad_token_sequences and bad_words' spellings",
            len(sequences),
            "max_bad_token_sequences",
            count,
        )
        table = np.full((count, max(length, 2)), -1, np.int32)  # So that `Recent` is never empty.
        for row, ids in zip(table, sequences, strict=False):
            checks.at_most(
                "the length of one of bad_token_sequences or bad_words",
                len(ids),
                "max_bad_token_sequence_length",
                length,
            )
            row[-len(ids) :] = checks.token_ids(self.name, ids, self.setup.vocab_size)
        return table

    def init(self, value: Sequences, prompt_ids: Int[Array, " length"], vocab: Vocab) -> Recent:
        return jnp.full(value.shape[-1] - 1, -1, jnp.int32)

    def apply(
        self, value: Sequences, state: Recent, logits: Float[Array, " width"], vocab: Vocab
    ) -> Float[Array, " width"]:
        starts, lasts = value[:, :-1], value[:, -1]
        begun = ((starts == state) | (starts < 0)).all(-1)
        return logits.at[vocab.columns(jnp.where(begun, lasts, -1))].set(-jnp.inf, mode="drop")

    def update(self, value: Sequences, state: Recent, token_id: Int[Array, ""], vocab: Vocab) -> Recent:
        return jnp.where(token_id >= 0, jnp.append(state, token_id)[1:], state)
