"""What each device does to make or advance its part of a state."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, UInt32

from jax_sampling.ops.arrays.rows import where_rows, zero_rows
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.penalizers.chain import Chain
from jax_sampling.sampler.packing import PackedParams
from jax_sampling.sampler.state import SamplerState


@dataclasses.dataclass(frozen=True)
class Transitions:
    chain: Chain
    vocab: Vocab

    def start(
        self,
        packed: PackedParams,
        seeds: UInt32[Array, "rows 2"],
        attempts: UInt32[Array, " rows"],
        prompt_ids: Int[Array, "rows length"],
    ) -> SamplerState:
        return SamplerState(
            live=packed.live,
            seeds=zero_rows(packed.live, seeds.astype(jnp.uint32)),
            output_lengths=jnp.zeros_like(attempts, jnp.int32),
            attempts=attempts,
            stopped=jnp.zeros_like(packed.live),
            stops=packed.stops,
            settings=packed.settings,
            chain=self.chain.init(packed.active, packed.values, self._valid(prompt_ids), self.vocab),
        )

    def restart(
        self,
        state: SamplerState,
        prompt_ids: Int[Array, "rows length"],
        seeds: UInt32[Array, "rows 2"],
        where: Bool[Array, " rows"] | None,
    ) -> SamplerState:
        packed = PackedParams(state.live, state.stops, state.settings, state.chain.active, state.chain.values)
        if self.chain.has_users_code:
            prompt_ids = _padded_on_right(self._valid(prompt_ids))
        started = self.start(packed, seeds, jnp.zeros_like(state.attempts), prompt_ids)
        return started if where is None else where_rows(where, started, state)

    def resume(self, state: SamplerState, output_ids: Int[Array, "rows length"]) -> SamplerState:
        """Like `update`, but stops at the longest output, however long the padding."""
        longest = (output_ids >= 0).sum(-1).max(initial=0)
        return lax.fori_loop(
            0, longest, lambda place, state: self._append(state, output_ids[:, place]), state
        )

    def update(self, state: SamplerState, token_ids: Int[Array, "rows n"]) -> SamplerState:
        if token_ids.shape[1] == 1:
            return self._append(state, token_ids[:, 0])
        return lax.scan(
            lambda state, column: (self._append(state, column), None),
            vary_like(state, token_ids),
            token_ids.T,
        )[0]

    def _append(self, state: SamplerState, token_ids: Int[Array, " rows"]) -> SamplerState:
        token_ids = jnp.where(state.live, self._valid(token_ids), -1)
        return dataclasses.replace(
            state,
            output_lengths=state.output_lengths + (token_ids >= 0),
            stopped=state.stopped | state.stops.stop_at(token_ids[:, None])[:, 0],
            chain=self.chain.update(state.chain, token_ids, self.vocab),
        )

    def _valid(self, token_ids: Int[Array, "..."]) -> Int[Array, "..."]:
        return jnp.where((token_ids >= 0) & (token_ids < self.vocab.size), token_ids, -1)


def _padded_on_right(prompt_ids: Int[Array, "rows length"]) -> Int[Array, "rows length+1"]:
    """As `init` has them: the ids first, and then some -1."""
    num_rows, length = prompt_ids.shape
    present = prompt_ids >= 0
    places = jnp.where(present, jnp.cumsum(present, -1) - 1, length)
    padding = jnp.full((num_rows, length + 1), -1, jnp.int32)
    return jax.vmap(lambda row, places, ids: row.at[places].set(ids))(padding, places, prompt_ids)
