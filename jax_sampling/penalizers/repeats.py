"""`no_repeat_ngram_size` and DRY ("don't repeat yourself"), which share one history."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jax_sampling._util import checks
from jax_sampling._util.checks import FLOAT32_MAX
from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.masks import keep, pack_bitmask, stay_finite
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.params import SamplingParams
from jax_sampling.penalizers.history import History
from jax_sampling.penalizers.stages import PromptReader, PromptUse
from jax_sampling.penalizers.values import float32, int32


@exportable
class Value(NamedTuple):
    rates: Any
    """DRY's multiplier and base."""

    lengths: Any
    """The n-gram size, DRY's allowed length, and the length beyond which no run costs more."""

    breakers: Any
    """A bitmask."""

    def breaks(self, token_ids: Int[Array, "..."]) -> Bool[Array, "..."]:
        return (self.breakers.at[token_ids // 32].get(mode="clip") >> (token_ids % 32)) & 1 == 1


class RepeatPenalties(PromptReader):
    """Against tokens that would extend a run which is already in the prompt or the output.

    `no_repeat_ngram_size` bans one that would complete an n-gram. DRY takes
    `multiplier * base ** (length - allowed_length)` from one that follows a run of at least `allowed_length`.
    Its runs hold no sequence breaker, and a breaker loses nothing.
    """

    name = "repeats"
    switches = ("no_repeat_ngram_size", "dry_multiplier")

    def read(self, params: SamplingParams, prompt_length: int) -> Value:
        what = "with dry_multiplier or no_repeat_ngram_size, the prompt's length"
        checks.at_most(what, prompt_length, "max_history", self.setup.limits.max_history)
        multiplier, base = float32(params.dry_multiplier), float32(params.dry_base)
        # The penalty stops growing when it leaves float32.
        growth = math.ceil(math.log(FLOAT32_MAX, base)) + 1 if multiplier and base > 1 else 0
        size, allowed = params.no_repeat_ngram_size, params.dry_allowed_length
        return Value(
            rates=np.array([multiplier, base]),
            lengths=np.array([int32(size), int32(allowed), int32(max(size - 1, allowed + growth))]),
            breakers=pack_bitmask(params.dry_sequence_breaker_ids, self.setup.vocab_size),
        )

    def prompt_use(self, params: SamplingParams) -> PromptUse:
        return PromptUse.ALL

    def init(self, value: Value, prompt_ids: Int[Array, " length"], vocab: Vocab) -> History:
        return History.of(prompt_ids, self.setup.limits.max_history)

    def apply(
        self, value: Value, state: History, logits: Float[Array, " width"], vocab: Vocab
    ) -> Float[Array, " width"]:
        (multiplier, base), (size, allowed, longest) = value.rates, value.lengths
        # Every run ends with the history's last tokens, so one breaker among them cuts all runs short.
        unbroken = state.length_since(value.breaks)

        def cost(token_ids: Array, lengths: Array) -> Array:
            excess = (jnp.minimum(lengths, unbroken) - allowed).astype(jnp.float32)
            penalized = (multiplier > 0) & (excess >= 0) & ~value.breaks(token_ids)
            penalty = jnp.where(penalized, jnp.minimum(multiplier * base**excess, FLOAT32_MAX), 0)
            return jnp.where((size > 0) & (lengths >= size - 1), jnp.inf, penalty)

        costs = state.worst_repeats(cost, longest, vocab)
        return keep(stay_finite(logits - costs, logits), costs < jnp.inf)

    def update(self, value: Value, state: History, token_id: Int[Array, ""], vocab: Vocab) -> History:
        return state.append(token_id)

    def overflowed(self, value: Value, state: History) -> Bool[Array, ""]:
        return state.overflowed
