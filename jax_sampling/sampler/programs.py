"""A sampler's jitted programs. Each splits its arguments over the mesh, if any, and runs per-device code."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P
from jaxtyping import Float, UInt32

from jax_sampling.ops.arrays.modes import standard_promotion
from jax_sampling.ops.arrays.rows import concatenate_rows, put_rows, take_rows, zero_rows
from jax_sampling.ops.arrays.sharding import Layout, Split
from jax_sampling.ops.arrays.slots import Slots
from jax_sampling.ops.arrays.varying import vary_at_most_like, vary_like
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.registry import on_backend, passes_check_vma
from jax_sampling.ops.draw.logprobs import LogprobsMode
from jax_sampling.ops.draw.rejection import Rejection
from jax_sampling.sampler.blocks import DRAFTING, block_seeds
from jax_sampling.sampler.packing import PackedParams, Packer
from jax_sampling.sampler.per_device import DeviceStep, Inputs
from jax_sampling.sampler.reporting import Reporting
from jax_sampling.sampler.state import SamplerOutput, SamplerState
from jax_sampling.sampler.transitions import Transitions


def _jit(method: Callable[..., Any], static_argnums: Any = 0, **options: Any) -> Any:
    return jax.jit(standard_promotion(method), static_argnums=static_argnums, **options)


@dataclasses.dataclass(frozen=True)
class Programs:
    packer: Packer
    logits_width: int
    layout: Layout
    backend: str
    logprobs_mode: LogprobsMode
    replicate_outputs: bool

    def __hash__(self) -> int:
        return self._hash  # Every call of a jitted method asks for it.

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in dataclasses.fields(self)))

    @property
    def vocab(self) -> Vocab:
        return self.layout.vocab(self.packer.setup.vocab_size, self.logits_width)

    @property
    def _transitions(self) -> Transitions:
        return Transitions(self.packer.chain, self.vocab)

    @_jit
    def init(
        self, packed: PackedParams, seeds: Array, attempts: Array, prompt_ids: Array, output_ids: Array
    ) -> SamplerState:
        def on_device(
            packed: PackedParams, seeds: Array, attempts: Array, prompt_ids: Array, output_ids: Array
        ) -> SamplerState:
            state = self._transitions.start(packed, seeds, attempts, prompt_ids)
            return self._transitions.resume(vary_like(state, output_ids), output_ids)

        split = self.layout.here()
        return split.run(
            on_device,
            (split.rows,) * 5,
            self.state_specs(split),
            packed,
            seeds,
            attempts,
            prompt_ids,
            output_ids,
        )

    @_jit
    def restart(
        self, state: SamplerState, prompt_ids: Array, seeds: Array, where: Array | None
    ) -> SamplerState:
        split, specs = self._split(state)
        prompt_ids, seeds, where = vary_at_most_like((prompt_ids, seeds, where), state.live)
        return split.run(
            self._transitions.restart, (specs, *[split.rows] * 3), specs, state, prompt_ids, seeds, where
        )

    def _update(self, state: SamplerState, token_ids: Array, rows: Array | None) -> SamplerState:
        split, specs = self._split(state)
        self._refuse_sharded(token_ids=token_ids, rows=rows)
        token_ids, rows = vary_at_most_like((token_ids, rows), state.live)

        def on_device(state: SamplerState, token_ids: Array, rows: Array | None) -> SamplerState:
            token_ids = token_ids[:, None] if token_ids.ndim == 1 else token_ids
            if rows is not None:
                # The tokens move to their slots, so that the state stays where it is.
                none = jnp.full((state.num_rows, token_ids.shape[1]), -1, jnp.int32)
                token_ids = put_rows(none, rows - split.first_row(state.num_rows), token_ids)
            return self._transitions.update(vary_like(state, token_ids), token_ids)

        return split.run(
            on_device, (specs, split.rows if rows is None else P(), P()), specs, state, token_ids, rows
        )

    def _write(self, state: SamplerState, row_indices: Array, other: SamplerState) -> SamplerState:
        split, specs = self._split(state, other)

        def on_device(state: SamplerState, row_indices: Array, other: SamplerState) -> SamplerState:
            return put_rows(state, row_indices - split.first_row(state.num_rows), other)

        return split.run(on_device, (specs, P(), _rows_unsplit(specs)), specs, state, row_indices, other)

    update, update_in_place = _jit(_update), _jit(_update, donate_argnums=1)
    write, write_in_place = _jit(_write), _jit(_write, donate_argnums=1)

    @_jit
    def filter(self, state: SamplerState, keep_indices: Array) -> SamplerState:
        split, specs = self._split(state)
        split.check_rows("the number of keep_indices", len(keep_indices))
        return split.run(take_rows, (_rows_unsplit(specs), split.rows), specs, state, keep_indices)

    @_jit
    def merge(self, state: SamplerState, other: SamplerState) -> SamplerState:
        split, specs = self._split(state, other)
        whole = _rows_unsplit(specs)
        return split.place(split.run(concatenate_rows, (whole, whole), whole, state, other), specs)

    @partial(_jit, static_argnums=(0, 3))
    def sample(self, state: SamplerState, inputs: Inputs, reporting: Reporting) -> SamplerOutput:
        return self._draw(lambda step: step.sample(reporting), state, inputs)

    @partial(_jit, static_argnums=(0, 3, 4, 5))
    def verify(
        self, state: SamplerState, inputs: Inputs, reporting: Reporting, rejection: Rejection, max_depth: int
    ) -> SamplerOutput:
        return self._draw(lambda step: step.verify(reporting, rejection, max_depth), state, inputs)

    @_jit
    def drafting_seeds(self, state: SamplerState) -> UInt32[Array, "rows 2"]:
        split, specs = self._split(state)

        def on_device(state: SamplerState) -> Array:
            return zero_rows(
                state.live, block_seeds(DRAFTING, state.seeds, state.output_lengths, state.attempts)
            )

        return split.run(on_device, (specs,), split.rows, state)

    def _draw(
        self, run: Callable[[DeviceStep], SamplerOutput], state: SamplerState, inputs: Inputs
    ) -> SamplerOutput:
        split = self.layout.here()
        output = self.layout.agreed(self._step(run, state, inputs, split.rows))
        return split.place(output, P()) if self.replicate_outputs else output

    @_jit
    def log_distribution(self, state: SamplerState, inputs: Inputs) -> Float[Array, "rows width"]:
        split = self.layout.here()
        return split.like_logits(self._step(DeviceStep.log_distribution, state, inputs, split.wide()))

    @_jit
    def apply_penalties(self, state: SamplerState, inputs: Inputs) -> Float[Array, "rows width"]:
        split = self.layout.here()
        if inputs.draft_ids is None:
            return split.like_logits(self._step(DeviceStep.penalized_logits, state, inputs, split.wide()))
        num_rows = len(inputs.draft_ids)
        flat = inputs.logits, inputs.bitmask, inputs.bias
        positions = len(inputs.logits) // num_rows if num_rows else inputs.draft_ids.shape[1] + 1
        logits, bitmask, bias = jax.tree.map(
            lambda values: values.reshape(num_rows, positions, values.shape[-1]), flat
        )
        inputs = inputs._replace(logits=logits, bitmask=bitmask, bias=bias)
        penalized = self._step(DeviceStep.penalized_logits, state, inputs, split.wide(3))
        return split.like_logits(penalized.reshape(flat[0].shape))

    def _step(
        self, run: Callable[[DeviceStep], Any], state: SamplerState, inputs: Inputs, out_specs: P
    ) -> Any:
        split, specs = self._split(state)
        split.check_rows("the number of rows of logits", len(inputs.logits))
        self._refuse_sharded(**inputs._asdict())
        if not (len(inputs.logits) and state.num_rows):
            return self._step_of_nothing(run, state, inputs, out_specs)
        if inputs.bias is not None and inputs.bias.shape != inputs.logits.shape:
            bias = _fit_width(split.place(inputs.bias, split.rows), inputs.logits.shape[-1])
            inputs = inputs._replace(bias=bias)

        def on_device(state: SamplerState, inputs: Inputs) -> Any:
            # Whatever differs between devices in one argument does so in every loop that it enters.
            state, inputs = vary_like((state, inputs), state, inputs, but=self.vocab.axes)
            slots = Slots.of(inputs.rows, state.num_rows, split)
            return on_backend(
                self.backend,
                self.vocab,
                split.row_axes,
                lambda backend, *arrays: run(DeviceStep(self.packer.chain, backend, *arrays)),
                state,
                slots,
                inputs,
                in_step=slots.split is not None,
                has_users_code=self.packer.chain.has_users_code,
            )

        rows, wide = split.rows, split.wide(inputs.logits.ndim)
        input_specs = Inputs(wide, rows, wide, rows, rows, rows, wide, rows, rows)  # type: ignore[arg-type]
        return split.run(
            on_device,
            (specs, input_specs),
            out_specs,
            state,
            inputs,
            check_vma=passes_check_vma(self.backend),
        )

    def _step_of_nothing(
        self, run: Callable[[DeviceStep], Any], state: SamplerState, inputs: Inputs, out_specs: P
    ) -> Any:
        """No row can be taken from an array of none, so empty ones stand in."""

        def padded(rows: Array) -> Array:
            return (
                rows if len(rows) else jnp.zeros((self.layout.here().row_shards, *rows.shape[1:]), rows.dtype)
            )

        result = self._step(run, jax.tree.map(padded, state), jax.tree.map(padded, inputs), out_specs)
        return jax.tree.map(lambda rows: rows[: len(inputs.logits)], result)

    def _refuse_sharded(self, **arrays: Array | None) -> None:
        for name, array in arrays.items():
            if (
                self.layout.mesh is None
                and array is not None
                and any(spec := jax.typeof(array).sharding.spec)
            ):
                raise ValueError(f"{name} is sharded as {spec}, so the Sampler needs logits_sharding")

    def _split(self, *states: SamplerState) -> tuple[Split, Any]:
        """Also refuses a state that another sampler made."""
        expected = _row_shapes(self._empty_row(self.layout.caller_width(self.logits_width)))
        for state in states:
            if (
                isinstance(state, SamplerState)
                and (given := state.settings.truncations) != self.packer.truncations
            ):
                raise ValueError(
                    f"the state is not from this Sampler: its truncations must be {self.packer.truncations}, "
                    f"got {given}"
                )
            if (shapes := _row_shapes(state)) != expected:
                raise ValueError(
                    f"the state is not from this Sampler: its rows must hold {expected}, got {shapes}"
                )
        split = self.layout.here()
        return split, self.state_specs(split)

    def state_specs(self, split: Split) -> Any:
        """An axis of a state is split like the vocabulary if it grows with it."""
        if split.mesh is None:
            return P()

        def spec(narrow: Array, wide: Array) -> P:
            grows = (a != b for a, b in zip(narrow.shape[1:], wide.shape[1:], strict=True))
            return P(*split.rows, *((split.vocab_axes or None) if grown else None for grown in grows))

        return jax.tree.map(spec, self._empty_row(self.vocab.width), self._empty_row(2 * self.vocab.width))

    def _empty_row(self, width: int) -> SamplerState:
        """Shapes and dtypes only."""
        return _start_shapes(self.packer, width)


@lru_cache(maxsize=64)
def _start_shapes(packer: Packer, width: int) -> SamplerState:
    start = Transitions(packer.chain, Vocab(packer.setup.vocab_size, width)).start
    seeds, attempts, prompt_ids = (
        jax.ShapeDtypeStruct(*form) for form in (((1, 2), "uint32"), ((1,), "uint32"), ((1, 1), "int32"))
    )
    return jax.eval_shape(standard_promotion(start), packer.stack([], 1), seeds, attempts, prompt_ids)


def _row_shapes(state: Any) -> list[str]:
    return [f"{leaf.dtype}{list(leaf.shape[1:])}" for leaf in jax.tree.leaves(state)]


def _rows_unsplit(specs: Any) -> Any:
    return jax.tree.map(lambda spec: P(None, *spec[1:]), specs)


def _fit_width(bias: Float[Array, "... any"], width: int) -> Float[Array, "... width"]:
    """Columns are only ever cut or added in the padding."""
    return jnp.pad(bias[..., :width], [(0, 0)] * (bias.ndim - 1) + [(0, max(width - bias.shape[-1], 0))])
