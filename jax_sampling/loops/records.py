"""What a loop records beside each token."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, Int32, PyTree

from jax_sampling.sampler.sampler import Sampler
from jax_sampling.sampler.state import SamplerOutput, SamplerState


class Recorder(Protocol):
    """Draws a step's tokens, with details about each: a pytree of arrays that start with the rows."""

    def draw(
        self,
        sampler: Sampler,
        state: SamplerState,
        logits: Float[Array, "rows width"],
        bitmask: Int32[Array, "rows words"] | None,
    ) -> tuple[SamplerOutput, PyTree]: ...

    def undrawn(self, token_ids: Int[Array, "*positions"]) -> PyTree:
        """The details of tokens that were fed in, and of -1."""


class Scores(NamedTuple):
    logprobs: Any = None
    ranks: Any = None
    top_token_ids: Any = None
    top_logprobs: Any = None


@dataclasses.dataclass(frozen=True)
class ScoreRecorder:
    """Records what `Sampler.sample` reports."""

    max_logprobs: int | None

    def draw(
        self,
        sampler: Sampler,
        state: SamplerState,
        logits: Float[Array, "rows width"],
        bitmask: Int32[Array, "rows words"] | None,
    ) -> tuple[SamplerOutput, Scores]:
        out = sampler.sample(state, logits, bitmask, max_logprobs=self.max_logprobs)
        return out, Scores(out.logprobs, out.ranks, out.top_token_ids, out.top_logprobs)

    def undrawn(self, token_ids: Int[Array, "*positions"]) -> Scores:
        if self.max_logprobs is None:
            return Scores()
        shape, top_shape = token_ids.shape, (*token_ids.shape, self.max_logprobs)
        return Scores(
            logprobs=jnp.zeros(shape, jnp.float32),
            ranks=jnp.zeros(shape, jnp.int32),
            top_token_ids=jnp.full(top_shape, -1, jnp.int32),
            top_logprobs=jnp.full(top_shape, -jnp.inf, jnp.float32),
        )
