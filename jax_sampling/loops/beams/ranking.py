"""How beams are ranked, and when a prompt's search is over."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jax_sampling._util import checks
from jax_sampling.loops.beams.candidates import pick
from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.masks import stay_finite
from jax_sampling.ops.draw.shortlist import first_k

type EarlyStopping = bool | Literal["never"]

MAX_LENGTH_PENALTY = 8
"""Up to here, the power of a length of 65,000 fits in float32."""


class Finished(NamedTuple):
    """Each prompt's best finished beams, best first. An absent one has a logprob and a score of -inf."""

    token_ids: Int[Array, "prompts beams max_tokens"]
    logprobs: Float[Array, "prompts beams"]
    scores: Float[Array, "prompts beams"]
    stopped: Bool[Array, "prompts beams"]

    def joined(self, *newer: "Finished") -> "Finished":
        """The best of all. Among equal scores, the earlier one stays ahead."""
        everything = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), self, *newer)
        _, places = first_k(everything.scores, self.scores.shape[1])
        return jax.tree.map(lambda values: pick(values, places), everything)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ranking:
    length_penalty: Any
    early_stopping: EarlyStopping = dataclasses.field(metadata={"static": True})
    renormalize_logits: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(cls, length_penalty: Any, early_stopping: Any, renormalize_logits: Any) -> Self:
        renormalize_logits = checks.boolean("renormalize_logits", renormalize_logits)
        if isinstance(length_penalty, jax.Array):
            length_penalty = arguments.numbers("length_penalty", length_penalty, ()).astype(jnp.float32)
        else:
            bounds = -MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY
            length_penalty = np.float32(checks.real("length_penalty", length_penalty, *bounds))
        if isinstance(early_stopping, bool | np.bool_):
            return cls(length_penalty, bool(early_stopping), renormalize_logits)
        if isinstance(early_stopping, str) and early_stopping == "never":
            return cls(length_penalty, "never", renormalize_logits)
        error = ValueError if isinstance(early_stopping, str) else TypeError
        raise error(f"early_stopping must be True, False or 'never', got {early_stopping!r:.100}")

    def scores(self, logprobs: Float[Array, "..."], lengths: Int[Array, "..."]) -> Float[Array, "..."]:
        return stay_finite(logprobs / lengths.astype(jnp.float32) ** self.length_penalty, logprobs)

    def is_over(
        self,
        finished: Finished,
        best_running: Float[Array, " prompts"],
        length: Int[Array, ""],
        max_tokens: Int[Array, " prompts"],
    ) -> Bool[Array, " prompts"]:
        """Whether the finished beams are to be the result, given the logprob of the best that is not."""
        worst = finished.scores[:, -1]
        if self.early_stopping is True:
            return worst > -jnp.inf
        if self.early_stopping == "never":
            length = jnp.where(self.length_penalty > 0, max_tokens, length)
        return self.scores(best_running, length) <= worst
