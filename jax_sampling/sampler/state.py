"""SamplerState and SamplerOutput: pytrees of arrays with a leading row axis."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, UInt32

from jax_sampling._util import reprs
from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.modes import sending, standard_promotion
from jax_sampling.ops.arrays.summaries import summary
from jax_sampling.ops.draw.kept_sets import KeptSets
from jax_sampling.penalizers.chain import ChainState
from jax_sampling.sampler.settings import Settings


@exportable
class Stops(NamedTuple):
    max_tokens: Any
    token_ids: Any
    """The stop ids and, unless it is ignored, EOS. Padded with -1."""

    def stop_at(self, token_ids: Int[Array, "rows n"]) -> Bool[Array, "rows n"]:
        return (token_ids[:, :, None] == self.token_ids[:, None, :]).any(-1) & (token_ids >= 0)


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplerState:
    """All that a `Sampler` knows of its rows, as a pytree of arrays. `Sampler.init` makes one.

    `live`, `seeds`, `output_lengths`, `finished` and `num_rows` are public; its other members are not.
    """

    live: Bool[Array, " rows"]
    """False in an empty row."""

    seeds: UInt32[Array, "rows 2"]
    """High and low words. `seeds_to_ints` gives the numbers that `SamplingParams.seed` takes."""

    output_lengths: Int[Array, " rows"]
    """How many tokens each row's output has."""
    attempts: UInt32[Array, " rows"]
    stopped: Bool[Array, " rows"]
    stops: Stops
    settings: Settings
    chain: ChainState

    def __repr__(self) -> str:
        return summary(self, ("live", "seeds", "output_lengths"))

    @property
    def progress(self) -> tuple[Any, ...]:
        """The arrays that `update` changes."""
        return self.output_lengths, self.stopped, self.chain.states

    def with_progress(self, progress: tuple[Any, ...]) -> "SamplerState":
        output_lengths, stopped, states = progress
        chain = ChainState(self.chain.active, self.chain.values, states)
        return SamplerState(
            self.live, self.seeds, output_lengths, self.attempts, stopped, self.stops, self.settings, chain
        )

    @property
    def num_rows(self) -> int:
        """The number of rows, empty ones included."""
        return self.live.shape[0]

    @property
    def finished(self) -> Bool[Array, " rows"]:
        """Whether the output holds EOS or a stop id, or has reached `max_tokens`. False in an empty row."""
        return self.live & (self.stopped | (self.output_lengths >= self.stops.max_tokens))


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplerOutput:
    """One step's tokens. From `verify`, every field has an axis of positions after the rows.

    A field that the call did not ask for is None. `max_logprobs` asks for the four after `status`. Where
    there is no token, logprobs are -inf, and the rank and entropy 0. Top entries with no mass have id -1.
    """

    token_ids: Int[Array, "*rows"]
    """-1 where there is no token."""
    status: Int[Array, "*rows"]
    """A `Status`, which says why there is no token."""
    logprobs: Float[Array, "*rows"] | None = None
    ranks: Int[Array, "*rows"] | None = None
    """1 for the token with the highest logit."""
    top_token_ids: Int[Array, "*rows max_logprobs"] | None = None
    top_logprobs: Float[Array, "*rows max_logprobs"] | None = None
    named_logprobs: Float[Array, "*rows m"] | None = None
    """Those of `logprob_token_ids`."""

    entropy: Float[Array, "*rows"] | None = None
    """In nats."""

    kept: KeptSets | None = None
    """With `max_kept`, the set that each token was drawn from."""
    accepted_nodes: Int[Array, "*rows"] | None = None
    """With `parents`, the index of the draft that each token is. It is -1 from the row's last token on."""

    def __repr__(self) -> str:
        return reprs.changed_fields(self)

    def token_ids_or(self, pad_id: ArrayLike) -> Int[Array, "*rows"]:
        """The tokens with `pad_id` in place of -1, to feed straight back to a model."""
        with sending(pad_id):
            return _padded(self.token_ids, pad_id)


@partial(jax.jit, inline=jax.Inline.JAX_EARLY)
@standard_promotion
def _padded(token_ids: Int[Array, "*rows"], pad_id: ArrayLike) -> Int[Array, "*rows"]:
    return jnp.where(token_ids < 0, pad_id, token_ids)
