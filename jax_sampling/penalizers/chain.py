"""Runs a sampler's penalizers in order, over the rows that ask for them."""

import copy
import dataclasses
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int, PyTree

from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.slots import Slots
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.draw.batch import Edited, Edits, RowEdit
from jax_sampling.ops.draw.counts import CountFlags, Counts
from jax_sampling.params import SamplingParams
from jax_sampling.penalizers.allowed_tokens import AllowedTokens
from jax_sampling.penalizers.banned_sequences import BannedSequences
from jax_sampling.penalizers.base import Penalizer
from jax_sampling.penalizers.counts import FULL, CountPenalties
from jax_sampling.penalizers.logit_bias import LogitBias
from jax_sampling.penalizers.min_tokens import MinTokens
from jax_sampling.penalizers.repeats import RepeatPenalties
from jax_sampling.penalizers.snapshot import Snapshot
from jax_sampling.penalizers.stages import BuiltIn, Guarded, PromptUse, Setup, Stage

# No penalty bans a token, so bans can come at any point. `MinTokens` must see them all.
_BUILT_IN = (
    LogitBias(),
    CountPenalties(),
    RepeatPenalties(),
    AllowedTokens(),
    BannedSequences(),
    MinTokens(),
)

DEFAULT_PENALIZERS: tuple[Penalizer, ...] = _BUILT_IN
"""Every built-in penalizer, in the order that they run."""


@exportable
class ChainState(NamedTuple):
    active: Bool[Array, "rows penalizers"] | None
    """None without penalizers, since JAX 0.11.2 cannot take an array of no elements into a `shard_map`."""

    values: tuple[PyTree, ...]
    states: tuple[PyTree, ...]


class Penalties(NamedTuple):
    counts: Counts | None
    edits: Edits | None
    overflowed: Bool[Array, " rows"] | None = None
    """Rows that are known to give no token. Any others are found by their edits."""

    count_flags: CountFlags | None = None


@dataclasses.dataclass(frozen=True)
class Chain:
    stages: tuple[Stage, ...]
    subclassed: tuple[Snapshot[BuiltIn], ...] = ()
    """Of a user's subclasses of the built-in ones, whose own `==` knows nothing of what they add."""

    def __hash__(self) -> int:
        return hash(tuple(each.name for each in self.stages))  # A user's penalizer need not be hashable.

    @classmethod
    def of(cls, penalizers: Sequence[Penalizer], setup: Setup) -> "Chain":
        """The built-in ones come first, in their own order."""
        for penalizer in penalizers:
            if not isinstance(penalizer, Penalizer) or not isinstance(getattr(penalizer, "name", None), str):
                raise TypeError(
                    f"each of penalizers must be a Penalizer instance with a name, got {penalizer!r}"
                )
        by_name = {penalizer.name: penalizer for penalizer in penalizers}
        if len(by_name) < len(penalizers):
            raise ValueError(
                f"penalizers must have different names, got {[each.name for each in penalizers]}"
            )
        built_in: list[BuiltIn] = [
            each
            for standard in _BUILT_IN
            for each in penalizers
            if isinstance(each, BuiltIn) and isinstance(each, type(standard))
        ]
        own = [Guarded(Snapshot(each)) for each in penalizers if not isinstance(each, BuiltIn)]
        subclassed = tuple(Snapshot(each) for each in built_in if not _is_standard(each))
        return cls((*(_set_up(each, setup) for each in built_in), *own), subclassed)

    @property
    def has_users_code(self) -> bool:
        return not all(map(_is_standard, self.stages))

    @cached_property
    def blank_values(self) -> tuple[PyTree, ...]:
        """The values of a row that asks for nothing."""
        return jax.tree.map(np.zeros_like, tuple(stage.read(SamplingParams(), 0) for stage in self.stages))

    def read(
        self, params: SamplingParams, prompt_length: int
    ) -> tuple[Bool[np.ndarray, " penalizers"] | None, tuple[PyTree, ...]]:
        """On the host: which penalizers a request asks for, and its checked value for each."""
        self._refuse_missing(params)
        active = [stage.is_asked_for(params) for stage in self.stages]
        values = (
            stage.read(params, prompt_length) if is_active else blank
            for stage, is_active, blank in zip(self.stages, active, self.blank_values, strict=True)
        )
        return np.array(active, bool) if active else None, tuple(values)

    def needed_of_prompt(self, params: SamplingParams, prompt_ids: Sequence[int]) -> Sequence[int]:
        """On the host: ids from which this request's row gets the same penalties as from its prompt."""
        uses = (
            PromptUse.ALL if isinstance(each, BuiltIn) and not _is_standard(each) else each.prompt_use(params)
            for each in self.stages
            if each.is_asked_for(params)
        )
        use = max(uses, default=PromptUse.NOTHING)
        return prompt_ids if use == PromptUse.ALL else list(set(prompt_ids)) if use else ()

    def _refuse_missing(self, params: SamplingParams) -> None:
        for each in _BUILT_IN:
            fields = each.switched_on(params)
            if fields and not any(isinstance(present, type(each)) for present in self.stages):
                raise ValueError(
                    f"{min(fields)} needs {type(each).__name__}() among the sampler's penalizers"
                )
        own = [stage.name for stage in self.stages if isinstance(stage, Guarded)]
        if unknown := set(params.extra_args or ()).difference(own):
            raise ValueError(f"extra_args has {min(unknown)!r}, but the sampler's added penalizers are {own}")

    def init(
        self,
        active: Bool[Array, "rows penalizers"] | None,
        values: tuple[PyTree, ...],
        prompt_ids: Int[Array, "rows length"],
        vocab: Vocab,
    ) -> ChainState:
        if active is None:
            return ChainState(None, (), ())
        states = (
            stage.init_rows(own, prompt_ids, wanted, vocab)
            for stage, own, wanted in zip(self.stages, values, active.T, strict=True)
        )
        return ChainState(active, values, tuple(states))

    def update(self, chain: ChainState, token_ids: Int[Array, " rows"], vocab: Vocab) -> ChainState:
        if chain.active is None:
            return chain
        states = (
            stage.update_rows(values, states, jnp.where(active, token_ids, -1), vocab)
            for stage, active, values, states in zip(self.stages, chain.active.T, *chain[1:], strict=True)
        )
        return chain._replace(states=tuple(states))

    def for_step(
        self,
        chain: ChainState,
        slots: Slots,
        output_lengths: Int[Array, " rows"],
        vocab: Vocab,
        has_drafts: bool,
    ) -> Penalties:
        """The penalties as a back end takes them."""
        if chain.active is None:
            return Penalties(None, None)
        active, counts = slots.load(chain.active), None
        # The usual penalties go as arrays, unless a subclass has changed them.
        if CountPenalties in (kinds := [type(stage) for stage in self.stages]):
            at = kinds.index(CountPenalties)
            counts = Counts(chain.values[at], chain.states[at].table, active[:, at])
            if (
                len(kinds) == 1 and not has_drafts
            ):  # No row needs an edit, so the step needs no branch for one.
                overflowed = jax.vmap(self.stages[at].overflowed)(chain.values[at], chain.states[at])
                flags = CountFlags(chain.active, chain.states[at].saturated)
                return Penalties(counts, None, slots.load(overflowed), flags)
            # Arrays apply first, and cannot tell of an overflow.
            as_arrays = counts.wanted & ~active[:, :at].any(-1) & (output_lengths < FULL)
            counts = counts._replace(wanted=as_arrays)
            active &= ~(as_arrays[:, None] & (jnp.arange(len(kinds)) == at))
        edits = (
            RowEdit(stage.class_name, (values, states), partial(_apply_row, stage, vocab))
            for stage, values, states in zip(self.stages, *chain[1:], strict=True)
        )
        return Penalties(counts, Edits(tuple(edits), active))


def _is_standard(stage: Stage) -> bool:
    return type(stage) in map(type, _BUILT_IN)


def _set_up(stage: BuiltIn, setup: Setup) -> BuiltIn:
    own = copy.copy(stage)  # `replace` would lose a subclass's attributes.
    object.__setattr__(own, "setup", setup)
    return own


def _apply_row(
    stage: Stage, vocab: Vocab, row: Edited, loaded: tuple[PyTree, Int[Array, " k"] | None]
) -> Edited:
    """As if the row's drafts had been appended."""
    (value, state), drafts = loaded
    if drafts is not None:
        state, _ = lax.scan(
            lambda state, token_id: (stage.update(value, state, token_id, vocab), None),
            vary_like(state, drafts),
            drafts,
        )
    return Edited(
        stage.apply(value, state, row.logits, vocab), row.overflowed | stage.overflowed(value, state)
    )
