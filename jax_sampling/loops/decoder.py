"""One step of a loop: each running row draws a token or is fed one, and the model runs on them."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jaxtyping import Bool, Float, Int, Int32, PyTree

from jax_sampling.loops import caches
from jax_sampling.loops.records import Recorder
from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.masks import num_words
from jax_sampling.ops.arrays.modes import callers_promotion
from jax_sampling.ops.arrays.rows import where_rows
from jax_sampling.ops.arrays.sharding import Layout, Split
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.draw.status import Status
from jax_sampling.sampler.sampler import Sampler, reporting
from jax_sampling.sampler.state import SamplerState

type ModelStep = Callable[[PyTree, Int[Array, " rows"]], tuple[Float[Array, "rows width"], PyTree]]


@runtime_checkable
class Constraint(Protocol):
    """What a loop needs of an `Automaton`."""

    def bitmask(self, nodes: Int[Array, " rows"]) -> Int32[Array, "rows words"]: ...

    def advance(self, nodes: Int[Array, " rows"], token_ids: Int[Array, " rows"]) -> Int[Array, " rows"]: ...

    def is_finished(self, nodes: Int[Array, " rows"]) -> Bool[Array, " rows"]: ...


class Record(NamedTuple):
    token_ids: Int[Array, "rows *steps"]
    sampled: Bool[Array, "rows *steps"]
    details: PyTree


class Loop(NamedTuple):
    """What one step hands to the next. All but the cache is split by row, like the state."""

    state: SamplerState
    """A row that has ended is `finished` here, whatever the reason."""

    logits: Float[Array, "rows width"]
    cache: PyTree
    nodes: Int[Array, " rows"] | None
    feed: Int[Array, "rows columns"] | None
    """Column i is what step i is fed, or -1. There is at least one column after the last step's."""

    status: Int[Array, " rows"]
    record: Record

    @property
    def running(self) -> Bool[Array, " rows"]:
        return self.state.live & ~self.state.finished

    def fed_at(self, index: Int[Array, ""] | int) -> Int[Array, " rows"]:
        if self.feed is None:
            return jnp.full_like(self.status, -1)
        return lax.dynamic_index_in_dim(self.feed, index, 1, keepdims=False)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The parts of a loop that stay the same. It lives for one trace."""

    sampler: Sampler
    step: ModelStep
    recorder: Recorder
    automaton: Constraint | None = None
    held_axes: PyTree = None
    """The row axes of the cache's arrays that must not move on in a row that has ended."""

    def __post_init__(self) -> None:
        if not callable(self.step):
            raise TypeError(f"step must be a function of a cache and token ids, got {self.step!r:.100}")
        if not isinstance(self.automaton, Constraint | None):
            raise TypeError(f"automaton must be a compiled Automaton, got {type(self.automaton).__name__}")

    @cached_property
    def split(self) -> Split:
        return Layout.of(self.sampler.logits_sharding).here()

    def by_row(self, tree: PyTree) -> PyTree:
        return self.split.place(tree, self.split.rows)

    def for_caller(self, tree: PyTree) -> PyTree:
        return self.split.place(tree, PartitionSpec()) if self.sampler.replicate_outputs else tree

    def read_logits(self, name: str, logits: Any, num_rows: int) -> Float[Array, "rows width"]:
        width = Layout.of(self.sampler.logits_sharding).caller_width(self.sampler.logits_width)
        return arguments.floats(name, logits, (num_rows, width))

    def read_nodes(self, nodes: Any, num_rows: int) -> Int[Array, " rows"] | None:
        if (nodes is None) != (self.automaton is None):
            raise TypeError("automaton and nodes go together: automaton.start gives each row's first node")
        return None if nodes is None else jnp.asarray(arguments.indices("nodes", nodes, 2**31, (num_rows,)))

    def read_feed(self, name: str, token_ids: Any, num_rows: int) -> Int[Array, "rows length"]:
        """With each row's ids first, and then its padding."""
        vocab_size, rows = self.sampler.vocab_size, self.split.rows

        def ids_first(ids: Array) -> Array:
            absent = (ids < 0) | (ids >= vocab_size)
            return lax.sort_key_val(absent, jnp.where(absent, -1, ids), is_stable=True)[1]

        token_ids = arguments.indices(name, token_ids, vocab_size, (num_rows, "length"))
        return self.split.run(ids_first, (rows,), rows, jnp.asarray(token_ids))

    def start(
        self,
        state: SamplerState,
        logits: Float[Array, "rows width"],
        cache: PyTree,
        nodes: Int[Array, " rows"] | None,
        feed: Int[Array, "rows columns"] | None,
        num_steps: int,
    ) -> Loop:
        nothing = jnp.full((state.num_rows, num_steps), -1, jnp.int32)
        record = Record(nothing, nothing >= 0, self.recorder.undrawn(nothing))
        status = jnp.where(state.live, Status.OK.value, Status.EMPTY.value).astype(jnp.int32)
        logits = self.split.like_logits(self._in_loops_dtype(jnp.asarray(logits), cache, status))
        loop = Loop(state, logits, None, *self.by_row((nodes, feed, status, record)))
        # In a caller's `shard_map`, once one input differs between devices, so does all that a step changes.
        loop = vary_like(loop, loop, but=Layout.of(self.sampler.logits_sharding).column_axes)
        cache = caches.map_rows(lambda _, held: vary_like(held, loop.status), self.held_axes, cache)
        return self.settle(0, loop._replace(cache=cache))

    def advance(self, index: Int[Array, ""], loop: Loop) -> Loop:
        fed_ids = jnp.where(loop.running, loop.fed_at(index), -1)
        drawing = loop.running & (fed_ids < 0)
        bitmask = mask_of(self.automaton, loop.nodes, self.sampler.vocab_size)
        out, details = self.recorder.draw(
            self._sampler_by_row, dataclasses.replace(loop.state, live=drawing), loop.logits, bitmask
        )
        sampled, token_ids = out.token_ids >= 0, jnp.maximum(out.token_ids, fed_ids)
        details = where_rows(sampled, details, self.by_row(self.recorder.undrawn(token_ids)))

        state = self.sampler.update(loop.state, token_ids)
        # A failure stops a row. A fed stop id does not: chat formats put them in a tool's result.
        stopped = (state.stopped & (fed_ids < 0)) | (drawing & ~sampled)
        logits, cache = self.run_model(loop.cache, token_ids)
        nodes = loop.nodes
        if self.automaton is not None and nodes is not None:
            nodes = self.by_row(self.automaton.advance(nodes, out.token_ids))
        advanced = Loop(
            state=dataclasses.replace(state, stopped=stopped),
            logits=self.split.like_logits(logits.astype(loop.logits.dtype)),
            cache=cache,
            nodes=nodes,
            feed=loop.feed,
            status=jnp.where(drawing, out.status, loop.status),
            record=jax.tree.map(
                lambda table, new: lax.dynamic_update_index_in_dim(table, new, index, 1),
                loop.record,
                Record(token_ids, sampled, details),
            ),
        )
        return self.settle(index + 1, advanced)

    def settle(self, index: Int[Array, ""] | int, loop: Loop) -> Loop:
        """Before step `index`: stops the rows whose automaton is finished, and wakes those that are fed."""
        stopped = loop.state.stopped
        if self.automaton is not None and loop.nodes is not None:
            stopped |= loop.state.live & self.by_row(self.automaton.is_finished(loop.nodes))
        stopped &= loop.fed_at(index) < 0
        return loop._replace(state=dataclasses.replace(loop.state, stopped=stopped))

    @cached_property
    def _sampler_by_row(self) -> Sampler:
        return self.sampler if self.split.mesh is None else reporting(self.sampler, replicate_outputs=False)

    def run_model(self, cache: PyTree, token_ids: Int[Array, " rows"]) -> tuple[Array, PyTree]:
        token_ids = self.for_caller(token_ids)
        with callers_promotion():
            result = self.step(cache, jnp.maximum(token_ids, 0))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"step must return (logits, cache), got {type(result).__name__}")
        logits = self.read_logits("the logits from step", result[0], len(token_ids))
        caches.check_unchanged(result[1], cache)
        return jnp.asarray(logits), caches.hold_rows(token_ids >= 0, result[1], cache, self.held_axes)

    def _in_loops_dtype(self, logits: Array, cache: PyTree, token_ids: Int[Array, " rows"]) -> Array:
        """16-bit logits stay so, which halves what a draw reads, unless that would round those of `step`."""
        if logits.dtype.itemsize >= 4:
            return logits
        from_step = jax.eval_shape(lambda: self.run_model(cache, token_ids)[0])
        return logits if from_step.dtype == logits.dtype else logits.astype(jnp.float32)


def mask_of(
    automaton: Constraint | None, nodes: Int[Array, " rows"] | None, vocab_size: int
) -> Int32[Array, "rows words"] | None:
    if automaton is None or nodes is None:
        return None
    bitmask = automaton.bitmask(nodes)
    if bitmask.shape[-1] < num_words(vocab_size):
        raise ValueError(
            f"the automaton's masks cover {32 * bitmask.shape[-1]} token ids, but the sampler has "
            f"{vocab_size}; give the automaton that vocab_size"
        )
    return bitmask


def check_sampler(sampler: Sampler, state: SamplerState) -> None:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be a Sampler, got {type(sampler).__name__}")
    if not isinstance(state, SamplerState):
        raise TypeError(f"state must be a SamplerState, got {type(state).__name__}")
