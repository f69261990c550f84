"""The arrays that the GPU kernels take, and the code with which a thread loads its row's settings."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, Int32, Integer, UInt16

from jax_sampling.ops.backends.pallas.gpu.simt import instructions as simt
from jax_sampling.ops.backends.pallas.kernel.task import (
    KERNEL_TRUNCATIONS,
    Ref,
    Settings,
    compute_sharpness,
    convert_to_kernel_dtype,
)
from jax_sampling.ops.draw.batch import Batch, RowState
from jax_sampling.ops.draw.counts import has_overflowed
from jax_sampling.ops.draw.noise import compute_threefry
from jax_sampling.ops.draw.rules import resolve_parameters
from jax_sampling.params.truncations import PARAMETERS


class CountArguments(NamedTuple):
    strengths: Float[Array, "slots n"]
    tables: UInt16[Array, "slots width"]
    slots: Int[Array, " rows"] | None
    """Out of range for a row without count penalties. None if each row is its own slot."""

    drafts: Int[Array, "rows k"] | None


class Arguments(NamedTuple):
    """Inside a kernel, each array is a `Ref`."""

    logits: Float[Array, "rows width"]
    bitmask: Integer[Array, "rows words"] | None
    bias: Float[Array, "rows width"] | None
    state: RowState
    counts: CountArguments | None
    model_temperature: Float[Array, " rows"] | None
    """The temperature for the logprobs of the model's own logits, if those are requested."""


def build_arguments(batch: Batch, model_temperature: Float[Array, " rows"] | None) -> Arguments:
    """If the batch has a `RowState`, the result is arrays that already exist, so XLA launches nothing."""
    source, counts, state = batch.source, None, batch.state
    if state is None:
        names = ("temperature", *batch.rules.truncations)
        state = RowState(batch.rules.table, names, batch.live, batch.keys)
    if source.counts is not None:
        slots = source.slots.indices
        if state.count_flags is None:
            rows = jnp.arange(len(source.logits), dtype=jnp.int32)
            slots = jnp.where(source.counts.wanted, rows if slots is None else slots, -1)
        drafts = source.drafts if source.drafts is not None and source.drafts.size else None
        counts = CountArguments(source.counts.strengths, source.counts.tables, slots, drafts)
    bias = None if source.bias is None else convert_to_kernel_dtype(source.bias)
    bitmask = source.bitmask
    if bitmask is not None and not bitmask.size:
        bitmask = jnp.zeros((len(bitmask), 1), jnp.int32)
    return Arguments(convert_to_kernel_dtype(source.logits), bitmask, bias, state, counts, model_temperature)


def load_settings(
    arguments: Arguments, row: Int32[Array, ""], vocab_size: int
) -> tuple[Settings, Bool[Array, ""]]:
    """Returns the settings of one row, and whether its counts have overflowed."""
    state = arguments.state
    slot, has_slot = _load_slot(state.slots, row, state.live.shape[0])
    parameters = {
        name: simt.load(state.table, (slot, state.names.index(name)))
        if name in state.names
        else jnp.float32(PARAMETERS[name].default)
        for name in ("temperature", *KERNEL_TRUNCATIONS)
    }
    key = simt.load(state.seeds, (slot, 0)), simt.load(state.seeds, (slot, 1))
    if state.counters is not None:
        key = compute_threefry(key, [simt.load(each, slot).astype(jnp.uint32) for each in state.counters])
    temperature, truncations = resolve_parameters(parameters, vocab_size, None)
    model_temperature = jnp.float32(1)
    if arguments.model_temperature is not None:
        model_temperature = simt.load(arguments.model_temperature, row)
    (repetition, frequency, presence), count_slot, drafts, overflowed = _load_penalties(arguments, row)
    settings = Settings(
        sharpness=compute_sharpness(jnp.where(temperature == 0, 1.0, temperature)),
        model_sharpness=compute_sharpness(model_temperature),
        top_k=truncations["top_k"],
        top_p=truncations["top_p"],
        log_min_p=jnp.log(truncations["min_p"]),
        repetition=repetition,
        frequency=frequency,
        presence=presence,
        live=has_slot & simt.load(state.live, slot),
        slot=count_slot,
        first_key=key[0],
        second_key=key[1],
        drafts=drafts,
    )
    return settings, overflowed


def _load_slot(slots: Ref | None, row: Array, slot_count: int) -> tuple[Int32[Array, ""], Bool[Array, ""]]:
    """Returns an index that is safe to load from, and whether it is the row's slot."""
    if slots is None:
        return row, simt.make_boolean(True)
    slot = simt.load(slots, row)
    has_slot = (slot >= 0) & (slot < slot_count)
    return jnp.where(has_slot, slot, 0), has_slot


def _load_penalties(arguments: Arguments, row: Array) -> tuple[list[Array], Array, tuple[Array, ...], Array]:
    """Returns the three strengths, the slot or -1, the drafts, and whether the counts have overflowed."""
    counts, flags = arguments.counts, arguments.state.count_flags
    if counts is None:
        return [jnp.float32(0)] * 3, jnp.int32(-1), (), simt.make_boolean(False)
    slot, is_penalized = _load_slot(counts.slots, row, counts.tables.shape[0])
    strengths, overflowed = (
        [simt.load(counts.strengths, (slot, column)) for column in range(3)],
        simt.make_boolean(False),
    )
    if flags is not None:
        is_penalized &= simt.load(flags.active, (slot, 0))
        overflowed = has_overflowed(strengths, simt.load(flags.saturated, slot))
    draft_count = 0 if counts.drafts is None else counts.drafts.shape[1]
    drafts = tuple(simt.load(counts.drafts, (row, column)) for column in range(draft_count))
    return strengths, jnp.where(is_penalized, slot, -1), drafts, overflowed
