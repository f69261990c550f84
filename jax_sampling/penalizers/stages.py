"""Stage: a penalizer as the chain runs it. The built-in ones are stages, and a user's is wrapped in one."""

import abc
import copy
import dataclasses
import enum
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PyTree

from jax_sampling.ops.arrays.masks import keep, nan_to_inf
from jax_sampling.ops.arrays.modes import callers_promotion
from jax_sampling.ops.arrays.rows import where_rows, zero_rows
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.params import SamplingParams
from jax_sampling.params.limits import Limits
from jax_sampling.penalizers.base import Penalizer
from jax_sampling.penalizers.snapshot import Snapshot
from jax_sampling.penalizers.values import conform


class PromptUse(enum.IntEnum):
    """How much of a prompt a stage's state depends on."""

    NOTHING = 0
    WHICH_IDS = 1
    ALL = 2


class Stage(Penalizer):
    """Its `update` does nothing for -1, and its `apply` makes no NaN and brings back no banned token."""

    @property
    def class_name(self) -> str:
        """What profiles call it."""
        return type(self).__name__

    @abc.abstractmethod
    def is_asked_for(self, params: SamplingParams) -> bool: ...

    @abc.abstractmethod
    def read(self, params: SamplingParams, prompt_length: int) -> PyTree:
        """The request's value, checked, as NumPy arrays of fixed shapes. Any request gives those shapes."""

    def prompt_use(self, params: SamplingParams) -> PromptUse:
        """In a row that asks for it."""
        return PromptUse.NOTHING

    def init_rows(
        self,
        values: PyTree,
        prompt_ids: Int[Array, "rows length"],
        wanted: Bool[Array, " rows"],
        vocab: Vocab,
    ) -> PyTree:
        """`init` of each wanted row, with zeros in the others."""
        return zero_rows(wanted, jax.vmap(partial(self.init, vocab=vocab))(values, prompt_ids))

    def update_rows(
        self, values: PyTree, states: PyTree, token_ids: Int[Array, " rows"], vocab: Vocab
    ) -> PyTree:
        return jax.vmap(lambda *row: self.update(*row, vocab))(values, states, token_ids)  # type: ignore[call-arg]


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the built-in penalizers know of their sampler."""

    vocab_size: int = 1
    eos_token_ids: tuple[int, ...] = ()
    limits: Limits = dataclasses.field(default_factory=Limits)


@dataclasses.dataclass(frozen=True)
class BuiltIn(Stage):
    """A stage whose value comes from fields of `SamplingParams`."""

    setup: Setup = dataclasses.field(default_factory=Setup, repr=False)
    """Filled in by the sampler."""

    switches: ClassVar[tuple[str, ...]]
    """The fields that turn it on."""

    def switched_on(self, params: SamplingParams) -> list[str]:
        return [
            name for name in self.switches if getattr(params, name) not in (getattr(SamplingParams, name), {})
        ]

    def is_asked_for(self, params: SamplingParams) -> bool:
        return bool(self.switched_on(params))


class PromptReader(BuiltIn):
    """A built-in stage whose `init` goes over the whole padded prompt."""

    def init_rows(
        self,
        values: PyTree,
        prompt_ids: Int[Array, "rows length"],
        wanted: Bool[Array, " rows"],
        vocab: Vocab,
    ) -> PyTree:
        """Reads no prompt unless some row is wanted."""
        init = partial(
            jax.jit(partial(super().init_rows, vocab=vocab), inline=jax.Inline.JAX_EARLY),
            values,
            prompt_ids,
            wanted,
        )
        # The second branch takes only the types of the results, so their work is dropped.
        return lax.cond(wanted.any(), init, lambda: jax.tree.map(jnp.zeros_like, init()))


@dataclasses.dataclass(frozen=True)
class Guarded(Stage):
    """A user's penalizer, with its value from `extra_args`. The guards cost it a pass over the row."""

    snapshot: Snapshot[Penalizer]

    def __post_init__(self) -> None:
        given = self.snapshot.original
        vars(self).update(name=given.name, default=copy.deepcopy(given.default))

    def _trace(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        with callers_promotion():
            return getattr(self.snapshot.as_it_was(), method)(*arguments, **keywords)

    @property
    def class_name(self) -> str:
        return type(self.snapshot.original).__name__

    def is_asked_for(self, params: SamplingParams) -> bool:
        return self.name in (params.extra_args or {})

    def read(self, params: SamplingParams, prompt_length: int) -> PyTree:
        given, default = params.extra_args or {}, self.default
        if self.name not in given:
            return conform(self.name, default, default)
        return conform(f"extra_args[{self.name!r}]", self.snapshot.original.parse(given[self.name]), default)

    def prompt_use(self, params: SamplingParams) -> PromptUse:
        has_init = getattr(self.snapshot.original.init, "__func__", None) is not Penalizer.init
        return PromptUse.ALL if has_init else PromptUse.NOTHING

    def init(self, value: PyTree, prompt_ids: Int[Array, " length"], vocab: Vocab) -> PyTree:
        return self._trace("init", value, prompt_ids, vocab=vocab)

    def apply(
        self, value: PyTree, state: PyTree, logits: Float[Array, " width"], vocab: Vocab
    ) -> Float[Array, " width"]:
        changed = self._trace("apply", value, state, logits, vocab)
        if jnp.shape(changed) != logits.shape:
            raise ValueError(f"{self.name}: apply must return shape {logits.shape}, got {jnp.shape(changed)}")
        return keep(nan_to_inf(changed.astype(jnp.float32)), logits > -jnp.inf)

    def update(self, value: PyTree, state: PyTree, token_id: Int[Array, ""], vocab: Vocab) -> PyTree:
        new = self._trace("update", value, state, jnp.maximum(token_id, 0), vocab)
        before, after = (
            jax.tree.map(lambda leaf: (jnp.shape(leaf), jnp.result_type(leaf).name), tree)
            for tree in (state, new)
        )
        if before != after:
            raise TypeError(f"{self.name}: update must return a state like {before}, got {after}")
        return where_rows(token_id >= 0, new, state)

    def update_rows(
        self, values: PyTree, states: PyTree, token_ids: Int[Array, " rows"], vocab: Vocab
    ) -> PyTree:
        """Its cost is not known, so it does not run unless a row has a token for it."""
        update = partial(super().update_rows, values, states, token_ids, vocab)
        return lax.cond((token_ids >= 0).any(), update, lambda: states)

    def overflowed(self, value: PyTree, state: PyTree) -> Bool[Array, ""] | bool:
        return self._trace("overflowed", value, state)
