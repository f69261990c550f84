"""What each device does in a step: joins its part of the state, the penalizers and the ops."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Int32

from jax_sampling._util.checks import FLOAT32_MAX
from jax_sampling.ops.arrays.masks import as_given
from jax_sampling.ops.arrays.slots import Slots
from jax_sampling.ops.backends.interface import Backend
from jax_sampling.ops.draw.batch import Batch, RowState, Source
from jax_sampling.ops.draw.noise import position_keys
from jax_sampling.ops.draw.rejection import Proposals, Rejection
from jax_sampling.ops.draw.rules import Rules
from jax_sampling.penalizers.chain import Chain
from jax_sampling.sampler.blocks import VERIFYING, block_seeds, draw_blocks
from jax_sampling.sampler.drafts import DraftChain, DraftTree
from jax_sampling.sampler.reporting import Drawing, Reporting
from jax_sampling.sampler.settings import Settings
from jax_sampling.sampler.state import SamplerOutput, SamplerState


class Inputs(NamedTuple):
    """A call's arrays. With drafts, logits, bitmask and bias have an axis of positions after the rows."""

    logits: Float[Array, "*rows width"]
    bitmask: Int32[Array, "*rows words"] | None = None
    bias: Float[Array, "*rows width"] | None = None
    temperature: Float[Array, " rows"] | None = None
    rows: Int[Array, " rows"] | None = None
    draft_ids: Int[Array, "rows k"] | None = None
    draft_logprobs: Float[Array, "rows k width"] | None = None
    parents: Int[Array, "rows k"] | None = None
    named_ids: Int[Array, "*rows m"] | None = None


@dataclasses.dataclass(frozen=True)
class DeviceStep:
    chain: Chain
    backend: Backend
    state: SamplerState
    slots: Slots
    inputs: Inputs

    def sample(self, reporting: Reporting) -> SamplerOutput:
        batch = self._batch()
        return self._output(reporting, batch, partial(self.backend.sample, batch))

    def log_distribution(self) -> Float[Array, "rows width"]:
        return self.backend.log_distribution(self._batch())

    def penalized_logits(self) -> Float[Array, "*rows width"]:
        drafts = None if self.inputs.draft_ids is None else DraftChain(self.inputs.draft_ids)
        logits, overflowed = self.backend.edited_logits(self._batch(drafts))
        return jnp.where(overflowed[:, None], jnp.nan, logits).reshape(self.inputs.logits.shape)

    def verify(self, reporting: Reporting, rejection: Rejection, max_depth: int) -> SamplerOutput:
        """Samples every position at once, each as if the drafts before it had been appended."""
        draft_ids, parents, proposals = self.inputs.draft_ids, self.inputs.parents, self._proposals()
        assert draft_ids is not None
        drafts = DraftChain(draft_ids) if parents is None else DraftTree.of(draft_ids, parents, max_depth)
        shape = self.inputs.logits.shape[:2]
        drawing: Drawing
        if rejection == "block" and proposals is not None:
            # A row with no draft keeps its usual noise, so that its token is the one that `sample` gives.
            batch = self._batch(drafts, in_block=draft_ids[:, 0] >= 0)
            drawing = partial(draw_blocks, self.backend, batch, proposals, shape[1])
        else:
            batch = self._batch(drafts)
            drawing = partial(self.backend.sample, batch, proposals=proposals)
        flat = self._output(reporting, batch, drawing)
        output = jax.tree.map(lambda values: values.reshape(*shape, *values.shape[1:]), flat)
        return drafts.follow(output, self._may_go_on)

    def _may_go_on(
        self, token_ids: Int[Array, "rows k"], depths: Int[Array, "#rows k"]
    ) -> Bool[Array, "rows k"]:
        stops, lengths = self.slots.load((self.state.stops, self.state.output_lengths))
        return (depths < (stops.max_tokens - lengths)[:, None]) & ~stops.stop_at(token_ids)

    def _proposals(self) -> Proposals | None:
        draft_ids, draft_logprobs = self.inputs.draft_ids, self.inputs.draft_logprobs
        if draft_ids is None or draft_logprobs is None or not draft_ids.shape[1]:
            return None
        num_rows, count = draft_ids.shape
        # The last position has no draft, so any row can stand in for its distribution.
        nearest = jnp.arange(num_rows)[:, None] * count + jnp.minimum(jnp.arange(count + 1), count - 1)
        draft_ids = jnp.pad(draft_ids, ((0, 0), (0, 1)), constant_values=-1)
        return Proposals(draft_ids.reshape(-1), nearest.reshape(-1), _flat(draft_logprobs))

    def _output(self, reporting: Reporting, batch: Batch, drawing: Drawing) -> SamplerOutput:
        named_ids = self.inputs.named_ids
        if named_ids is not None:
            if named_ids.ndim < self.inputs.logits.ndim:
                named_ids = jnp.repeat(named_ids[:, None], self.inputs.logits.shape[1], 1)
            named_ids = _flat(named_ids)
        return reporting.output(
            self.backend,
            batch,
            drawing,
            named_ids,
            lambda: batch.source.slots.load(self.state.settings).logprobs,
        )

    def _batch(
        self, drafts: DraftChain | DraftTree | None = None, in_block: Bool[Array, " rows"] | None = None
    ) -> Batch:
        """One batch row for each row of logits, or for each of its positions."""
        state, inputs, slots, vocab = self.state, self.inputs, self.slots, self.backend.vocab
        logits, bitmask, bias, temperature = inputs.logits, inputs.bitmask, inputs.bias, inputs.temperature
        before, ahead, reachable = None, jnp.int32(0), jnp.bool_(True)
        if drafts is not None:
            num_rows, positions = logits.shape[:2]
            slots = slots.repeated(num_rows, positions)
            logits, bitmask, bias = jax.tree.map(_flat, (logits, bitmask, bias))
            # Flattening can be a copy on a TPU, which XLA would otherwise make again for each use.
            logits = lax.optimization_barrier(logits)
            temperature, in_block = jax.tree.map(
                lambda row: jnp.repeat(row, positions), (temperature, in_block)
            )
            before, ahead, reachable = drafts.pasts(positions, vocab.size)

        seeds, lengths, attempts = slots.load((state.seeds, state.output_lengths, state.attempts))
        live, settings = slots.load((state.live, state.settings))
        if in_block is not None:
            seeds = jnp.where(in_block[:, None], block_seeds(VERIFYING, seeds, lengths, attempts), seeds)
        keys = position_keys(seeds, lengths + ahead, attempts)
        rules = Rules.of(_with_temperature(settings, temperature), vocab.size, keys)
        penalties = self.chain.for_step(state.chain, slots, lengths + ahead, vocab, before is not None)
        source = Source(as_given(logits), bitmask, bias, penalties.counts, slots, before)
        batch = Batch(source, live & reachable, rules, keys, penalties.edits, penalties.overflowed)
        if drafts is not None or temperature is not None or slots.split is not None:
            return batch
        counters = state.output_lengths, state.attempts
        stored = state.settings.table, tuple(settings.parameters), state.live, state.seeds, counters
        return batch._replace(state=RowState(*stored, slots.indices, penalties.count_flags))


def _with_temperature(
    settings: Settings, temperature: Float[Array, " rows"] | None
) -> dict[str, Float[Array, " rows"]]:
    """The rows' parameters, with a call's own temperature wherever that is not NaN."""
    parameters = settings.parameters
    if temperature is not None:
        given = jnp.minimum(temperature.astype(jnp.float32), FLOAT32_MAX)
        parameters["temperature"] = jnp.where(jnp.isnan(given), parameters["temperature"], given)
    return parameters


def _flat(values: Array) -> Array:
    return lax.collapse(values, 0, -1)
