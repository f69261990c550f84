"""`repetition_penalty`, `frequency_penalty` and `presence_penalty`, which share one table of counts."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt16

from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.draw.counts import has_overflowed, penalize
from jax_sampling.params import SamplingParams
from jax_sampling.penalizers.stages import PromptReader, PromptUse
from jax_sampling.penalizers.values import float32

FULL = 2**15 - 1
"""A count that gets here stays here, and is no longer exact."""

Value = Float[Array, " 4"]
"""The repetition, frequency and presence penalties, and `penalize_prompt`."""


@exportable
class Seen(NamedTuple):
    table: UInt16[Array, " width"]
    """A row of `Counts.tables`."""

    saturated: Bool[Array, ""]


class CountPenalties(PromptReader):
    """Applies `repetition_penalty` (r), `frequency_penalty` and `presence_penalty`.

    For a token seen before, the logit x becomes `x / r` if x > 0 and `x * r` if not. Then it loses
    `frequency_penalty` times its count in the output, and `presence_penalty` if that count is not 0.
    """

    name = "counts"
    switches = ("repetition_penalty", "frequency_penalty", "presence_penalty")

    def read(self, params: SamplingParams, prompt_length: int) -> Float[np.ndarray, " 4"]:
        return np.array([float32(getattr(params, name)) for name in (*self.switches, "penalize_prompt")])

    def prompt_use(self, params: SamplingParams) -> PromptUse:
        is_read = params.penalize_prompt and params.repetition_penalty != 1
        return PromptUse.WHICH_IDS if is_read else PromptUse.NOTHING

    def init(self, value: Value, prompt_ids: Int[Array, " length"], vocab: Vocab) -> Seen:
        columns = vocab.columns(jnp.where(value[3] != 0, prompt_ids, -1))
        return Seen(jnp.zeros(vocab.width, jnp.uint16).at[columns].set(1, mode="drop"), jnp.bool_(False))

    def apply(
        self, value: Value, state: Seen, logits: Float[Array, " width"], vocab: Vocab
    ) -> Float[Array, " width"]:
        return penalize(list(value), state.table, logits)

    def update(self, value: Value, state: Seen, token_id: Int[Array, ""], vocab: Vocab) -> Seen:
        column = vocab.columns(token_id)

        def is_full(table: Array) -> Array:
            return table.at[column].get(mode="fill", fill_value=0) >> 1 == FULL

        table = state.table.at[column].add(
            jnp.where(is_full(state.table), 0, 2).astype(jnp.uint16), mode="drop"
        )
        return Seen(table, state.saturated | (vocab.sum_shards(is_full(table).astype(jnp.int32)) > 0))

    def overflowed(self, value: Value, state: Seen) -> Bool[Array, ""]:
        return has_overflowed(list(value), state.saturated)
