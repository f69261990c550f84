"""The candidates of one row: the tokens that reach its threshold and its min-p."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int32

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.vocab import BLOCK
from jax_sampling.ops.backends.pallas.gpu.logits import CHUNK_SIZE, CHUNKS_PER_BLOCK, Chunk, LogitsReader
from jax_sampling.ops.backends.pallas.gpu.simt import instructions as simt
from jax_sampling.ops.backends.pallas.gpu.simt.collectives import Cta
from jax_sampling.ops.backends.pallas.gpu.weights import Distribution
from jax_sampling.ops.backends.pallas.kernel.task import Ref

type Visitor[Result] = Callable[[list[Float[Array, ""]], Int32[Array, ""]], Result]
"""Takes some logits, with -inf for those that are not candidates, and the id of the block that has them."""

_BLOCK_COUNTER, _CANDIDATE_COUNTER = 0, 1

CHUNKS_IN_FLIGHT = 4


class CandidateBuffers(NamedTuple):
    """Arrays in shared memory. The lists are in an arbitrary order."""

    counters: Ref
    """The lengths of the two lists. One that exceeds its capacity marks a list that overflowed."""

    selected_blocks: Ref
    """The ids of the blocks whose maximum reaches the threshold."""

    logits: Ref
    block_ids: Ref
    """With `logits`, the list of candidates."""


@dataclasses.dataclass(frozen=True)
class Candidates:
    """If they do not fit in shared memory, each pass over them reads their blocks from global memory."""

    cta: Cta
    reader: LogitsReader
    distribution: Distribution
    buffers: CandidateBuffers
    threshold: Float[Array, ""]

    def collect(self, block_ids: Sequence[Int32[Array, ""]], maxima: Sequence[Float[Array, ""]]) -> None:
        """Fills both lists, from this thread's blocks. The counters must be 0."""
        buffers = self.buffers
        is_selected = [each >= self.threshold for each in maxima]
        self._append(_BLOCK_COUNTER, is_selected, [(buffers.selected_blocks, block_ids)])
        simt.synchronize_threads()

        def append_candidates(logits: list[Array], block_id: Array) -> Array:
            columns = [(buffers.logits, logits), (buffers.block_ids, [block_id] * len(logits))]
            return self._append(_CANDIDATE_COUNTER, [each > -jnp.inf for each in logits], columns)

        self._visit_blocks(append_candidates, CHUNKS_IN_FLIGHT)
        simt.synchronize_threads()

    def visit(self, visitor: Visitor[None]) -> None:
        """Passes each candidate to `visitor` once, in some thread."""
        buffers = self.buffers
        count = simt.load(buffers.counters, _CANDIDATE_COUNTER)

        def visit_and_continue(logits: list[Array], block_id: Array) -> Array:
            visitor(logits, block_id)
            return simt.make_boolean(False)

        def visit_entry(index: Array) -> Array:
            block_id = simt.load(buffers.block_ids, index).astype(jnp.int32)
            return visit_and_continue([simt.load(buffers.logits, index)], block_id)

        lax.cond(
            count > buffers.logits.shape[0],
            lambda: self._visit_blocks(visit_and_continue, 1),
            lambda: _run_strided_loop(self.cta.thread, count, self.cta.thread_count, visit_entry),
        )

    def _visit_blocks(self, visitor: Visitor[Bool[Array, ""]], chunks_in_flight: int) -> None:
        """Reads the selected blocks from global memory. A thread stops early if `visitor` returns true."""
        cta, block_count = self.cta, simt.load(self.buffers.counters, _BLOCK_COUNTER)
        stride = cta.thread_count // CHUNKS_PER_BLOCK
        offset_in_block = (cta.thread & (CHUNKS_PER_BLOCK - 1)) * CHUNK_SIZE

        def visit_chunk(chunk: Chunk, block_id: Array) -> Array:
            logits = self.reader.process_chunk(chunk)
            return _evaluate_and(
                reduce(jnp.maximum, logits) >= self.threshold,
                lambda: visitor([keep(each, self._is_candidate(each)) for each in logits], block_id),
            )

        def visit_chunks(first_index: Array) -> Array:
            indices = [first_index + each * stride for each in range(chunks_in_flight)]
            last_index, selected_blocks = block_count - 1, self.buffers.selected_blocks
            block_ids = [
                simt.load(selected_blocks, jnp.minimum(each, last_index)).astype(jnp.int32)
                for each in indices
            ]
            # Threads beyond the list's end all load one cached address, which takes no branch.
            chunks = [
                self.reader.load_chunk(jnp.where(index < block_count, block_id * BLOCK + offset_in_block, 0))
                for index, block_id in zip(indices, block_ids, strict=True)
            ]
            stop_flags = [
                _evaluate_and(index < block_count, partial(visit_chunk, chunk, block_id))
                for index, chunk, block_id in zip(indices, chunks, block_ids, strict=True)
            ]
            return reduce(jnp.bitwise_or, stop_flags)

        first_index = lax.div(cta.thread, CHUNKS_PER_BLOCK)
        _run_strided_loop(first_index, block_count, stride * chunks_in_flight, visit_chunks)

    def _is_candidate(self, logit: Float[Array, ""]) -> Bool[Array, ""]:
        return (logit >= self.threshold) & self.distribution.reaches_min_p(logit)

    def _append(
        self,
        counter: int,
        is_appended: Sequence[Bool[Array, ""]],
        columns: Sequence[tuple[Ref, Sequence[Array]]],
    ) -> Bool[Array, ""]:
        """Appends some of this thread's entries to a list, and returns whether they overflowed it."""
        increments = [jnp.where(each, 1, 0) for each in is_appended]
        count = reduce(jnp.add, increments)

        def store_entries(index: Array) -> None:
            for entry, increment in enumerate(increments):
                simt.store_if(is_appended[entry], [(ref, index, values[entry]) for ref, values in columns])
                index += increment

        def reserve_entries() -> Array:
            start = simt.update_atomically("add", self.buffers.counters, counter, count)
            overflows = start + count > columns[0][0].shape[0]
            simt.run_if(~overflows, partial(store_entries, start))
            return overflows

        return _evaluate_and(count > 0, reserve_entries)


def _evaluate_and(condition: Bool[Array, ""], evaluate: Callable[[], Array]) -> Bool[Array, ""]:
    """Returns `condition and evaluate()`, with short-circuit evaluation."""
    return lax.cond(condition, evaluate, lambda: simt.make_boolean(False))


def _run_strided_loop(
    start: Array, stop: Array, stride: int, body: Callable[[Array], Bool[Array, ""]]
) -> None:
    """Calls `body` for each index in `range(start, stop, stride)`, until it returns true."""
    lax.while_loop(
        lambda index: index < stop, lambda index: jnp.where(body(index), stop, index + stride), start
    )
