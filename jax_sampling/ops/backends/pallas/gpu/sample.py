"""The second kernel, in which one CTA truncates one row and samples its token."""

import dataclasses
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int32

from jax_sampling._util.checks import FLOAT32_MAX
from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.order import comes_up_to
from jax_sampling.ops.arrays.vocab import BLOCK
from jax_sampling.ops.backends.pallas.gpu.arguments import Arguments, load_settings
from jax_sampling.ops.backends.pallas.gpu.candidates import CandidateBuffers, Candidates
from jax_sampling.ops.backends.pallas.gpu.cutoff import Cutoff, CutoffSearch
from jax_sampling.ops.backends.pallas.gpu.histogram import Histogram
from jax_sampling.ops.backends.pallas.gpu.logits import LogitsReader
from jax_sampling.ops.backends.pallas.gpu.simt import collectives
from jax_sampling.ops.backends.pallas.gpu.simt import instructions as simt
from jax_sampling.ops.backends.pallas.gpu.simt.collectives import INT32_MAX, Cta
from jax_sampling.ops.backends.pallas.gpu.threshold import find_threshold
from jax_sampling.ops.backends.pallas.gpu.weights import (
    FRACTION_BITS,
    Distribution,
    from_fixed_point,
    to_fixed_point,
)
from jax_sampling.ops.backends.pallas.kernel.noise import exponential
from jax_sampling.ops.backends.pallas.kernel.task import Drawn, Ref, Summary, Task
from jax_sampling.ops.draw.batch import Draw
from jax_sampling.ops.draw.noise import Stream
from jax_sampling.ops.draw.rules import relative_to_top
from jax_sampling.ops.draw.status import status_of

_TOKENS_PER_LANE = BLOCK // simt.WARP_SIZE

_TIE_SHIFT = FRACTION_BITS + 7
"""A block's 128 fractional masses add up to less than 2^18, so its ties are counted in the bits above."""


class SharedBuffers(NamedTuple):
    scratch: Ref
    histogram: Ref
    candidates: CandidateBuffers
    block_masses: Ref
    """For each block, the integer and fractional mass above the cutoff."""

    last_tie: Ref
    """If only some ties are kept: the block of the last one, and how many are kept in that block."""


def sample_row(
    row: Int32[Array, ""],
    inputs: tuple[Arguments, Summary],
    outputs: tuple[Draw, Drawn | None],
    shared: SharedBuffers,
    *,
    task: Task,
) -> None:
    """Samples a block in proportion to its kept mass, and then one of that block's kept tokens."""
    (arguments, summary), cta = inputs, Cta(shared.scratch)
    settings, overflowed = load_settings(arguments, row, task.vocab.size)
    sampler = _RowSampler(cta, LogitsReader(arguments, row, settings, task.vocab.size), shared, task)
    sampler.clear_buffers()
    block_ids = sampler.block_ids
    noise = [exponential(settings, Stream.DRAW, each) for each in block_ids]

    simt.wait_for_previous_kernel()
    distribution, blocks = sampler.load_summary(summary)
    max_logit, is_greedy = distribution.max_logit, settings.top_k == 1
    has_token = settings.live & ~overflowed & (jnp.abs(max_logit) < jnp.inf)
    truncates = (settings.top_k > 1) | (settings.top_p < 1) | (settings.log_min_p > -jnp.inf)
    masses, cutoff = lax.cond(
        has_token & truncates & ~is_greedy,
        lambda: sampler.truncate(distribution, blocks),
        lambda: ([each.masses for each in blocks], jnp.float32(-FLOAT32_MAX)),
    )
    scores = [
        jnp.where(is_greedy, block.maxima, mass / each)
        for block, mass, each in zip(blocks, masses, noise, strict=True)
    ]
    block_id = jnp.minimum(cta.argmax(scores, block_ids), sampler.reader.block_count - 1)
    draw_refs, support_refs = outputs
    kept_mass = None if support_refs is None else cta.reduce_sum(reduce(jnp.add, masses)) / distribution.scale

    def sample_token() -> None:
        last_id = sampler.find_last_tie(cutoff, block_id)
        token_id = sampler.sample_in_block(distribution, block_id, cutoff, last_id)
        draw = Draw(token_id, status_of(max_logit, overflowed)).of_live_rows(settings.live)
        stores = [(draw_refs.token_ids, draw.token_ids), (draw_refs.status, draw.status)]
        if support_refs is not None and kept_mass is not None:
            support = Drawn(
                token_id,
                max_logit,
                jnp.where(is_greedy, 1.0, kept_mass),
                jnp.where(is_greedy, max_logit, cutoff),
                jnp.where(is_greedy, token_id, last_id),
            )
            stores += zip(support_refs, support, strict=True)
        simt.store_if(cta.thread == 0, [(ref, row, value) for ref, value in stores])

    simt.run_if(cta.warp == 0, sample_token)


@dataclasses.dataclass(frozen=True)
class _RowSampler:
    cta: Cta
    reader: LogitsReader
    shared: SharedBuffers
    task: Task

    @property
    def block_ids(self) -> list[Int32[Array, ""]]:
        """Each thread has consecutive blocks, so that a scan over threads is in the order of token ids."""
        count = self.shared.block_masses.shape[1] // self.cta.thread_count
        return [self.cta.thread * count + offset for offset in range(count)]

    def clear_buffers(self) -> None:
        shared, thread = self.shared, self.cta.thread
        Histogram(self.cta, shared.histogram).clear()
        for block_id in self.block_ids:
            simt.store(shared.block_masses, (0, block_id), 0)
            simt.store(shared.block_masses, (1, block_id), 0)
        scalars = [
            (shared.candidates.counters, thread, 0),
            (shared.last_tie, thread, self.reader.block_count),
        ]
        simt.store_if(thread < 2, scalars)

    def load_summary(self, summary: Summary) -> tuple[Distribution, list[Summary]]:
        """Returns the row's distribution, and this thread's blocks with their masses on its scale."""
        cta, reader, block_count = self.cta, self.reader, self.reader.block_count
        loaded = [
            Summary(*(simt.load(ref, (reader.row, jnp.minimum(each, block_count - 1))) for ref in summary))
            for each in self.block_ids
        ]
        blocks = [
            each._replace(maxima=keep(each.maxima, block_id < block_count))
            for each, block_id in zip(loaded, self.block_ids, strict=True)
        ]

        def merge_lanes(parts: list[Summary], lane_count: int) -> Summary:
            maximum = collectives.reduce_warp_max(reduce(jnp.maximum, [each.maxima for each in parts]))
            reference, sharpness = jnp.maximum(maximum, -FLOAT32_MAX), reader.settings.sharpness
            masses = [
                each.masses * jnp.exp(relative_to_top(each.maxima, reference, sharpness)) for each in parts
            ]
            return Summary(maximum, collectives.reduce_lanes(jnp.add, reduce(jnp.add, masses), lane_count))

        warp_summary = Summary(*cta.gather_warps(merge_lanes(blocks, simt.WARP_SIZE)))
        distribution = Distribution.build(reader.settings, *merge_lanes([warp_summary], cta.warp_count))
        return distribution, [
            each._replace(masses=each.masses * distribution.compute_weight(each.maxima)) for each in blocks
        ]

    def truncate(
        self, distribution: Distribution, blocks: list[Summary]
    ) -> tuple[list[Array], Float[Array, ""]]:
        """Returns the kept mass of each of this thread's blocks, and the lowest logit that may be kept."""
        cta, shared, settings = self.cta, self.shared, distribution.settings
        histogram = Histogram(cta, shared.histogram)
        threshold = find_threshold(histogram, distribution, blocks, self.task)
        candidates = Candidates(cta, self.reader, distribution, shared.candidates, threshold)
        candidates.collect(self.block_ids, [each.maxima for each in blocks])
        has_cutoff = (settings.top_k > 0) | (settings.top_p < 1)
        (cutoff, kept_tie_count), tie_count = lax.cond(
            has_cutoff, CutoffSearch(histogram, candidates).find_cutoff, Cutoff.build_unbounded
        )

        def add_to_block(logits: list[Array], block_id: Array) -> None:
            weights = (jnp.where(each > cutoff, distribution.compute_weight(each), 0.0) for each in logits)
            integer, fraction = to_fixed_point(reduce(jnp.add, weights))
            ties = reduce(jnp.add, [jnp.where(each == cutoff, 1 << _TIE_SHIFT, 0) for each in logits])
            simt.update_atomically("add", shared.block_masses, (0, block_id), integer)
            simt.update_atomically("add", shared.block_masses, (1, block_id), fraction + ties)

        candidates.visit(add_to_block)
        simt.synchronize_threads()
        sums = [
            [simt.load(shared.block_masses, (part, each)) for part in range(2)] for each in self.block_ids
        ]
        ties = [packed >> _TIE_SHIFT for _, packed in sums]
        ties = lax.cond(
            kept_tie_count < tie_count, lambda: self._drop_ties(ties, kept_tie_count), lambda: ties
        )
        tie_weight = distribution.compute_weight(cutoff)
        return [
            from_fixed_point(integer, packed & (2**_TIE_SHIFT - 1)) + count.astype(jnp.float32) * tie_weight
            for (integer, packed), count in zip(sums, ties, strict=True)
        ], cutoff

    def _drop_ties(self, tie_counts: list[Array], kept_count: Float[Array, ""]) -> list[Int32[Array, ""]]:
        """Returns how many ties each block keeps, if the first `kept_count` of the row are kept."""
        own_count = reduce(jnp.add, tie_counts)
        (prefix_sum,), _ = self.cta.scan([own_count])
        remaining, kept_counts = kept_count.astype(jnp.int32) - (prefix_sum - own_count), []
        for block_id, count in zip(self.block_ids, tie_counts, strict=True):
            stores = [(self.shared.last_tie, 0, block_id), (self.shared.last_tie, 1, remaining)]
            simt.store_if((remaining > 0) & (remaining <= count), stores)
            kept_counts.append(jnp.clip(remaining, 0, count))
            remaining -= count
        return kept_counts

    def find_last_tie(self, cutoff: Float[Array, ""], sampled_block: Array) -> Int32[Array, ""]:
        """Returns the id of the last kept tie. Without logprobs, it is only exact in `sampled_block`."""
        block_id, kept_count = (simt.load(self.shared.last_tie, index) for index in range(2))

        def search_block() -> Array:
            token_ids, logits = self._read_block(block_id)
            is_tie = [jnp.where(each == cutoff, 1, 0) for each in logits]
            own_count = reduce(jnp.add, is_tie)
            count, last_id = collectives.scan_warp(own_count) - own_count, jnp.int32(INT32_MAX)
            for token_id, increment in zip(token_ids, is_tie, strict=True):
                count += increment
                last_id = jnp.minimum(last_id, jnp.where(count >= kept_count, token_id, INT32_MAX))
            return simt.reduce_warp("min", last_id)

        is_output = self.task.summarizes == "edited"
        is_needed = block_id < self.reader.block_count if is_output else block_id == sampled_block
        return lax.cond(is_needed, search_block, lambda: block_id * BLOCK + (BLOCK - 1))

    def sample_in_block(
        self, distribution: Distribution, block_id: Array, cutoff: Float[Array, ""], last_id: Array
    ) -> Int32[Array, ""]:
        settings = distribution.settings
        token_ids, logits = self._read_block(block_id)

        def compute_score(token_id: Array, logit: Array) -> Array:
            is_kept = comes_up_to(logit, token_id, cutoff, last_id) & distribution.reaches_min_p(logit)
            score = distribution.compute_weight(logit) / exponential(settings, Stream.DRAW + 1, token_id)
            return jnp.where(settings.top_k == 1, logit, jnp.where(is_kept, score, 0.0))

        return collectives.argmax_warp(list(map(compute_score, token_ids, logits)), token_ids)[1]

    def _read_block(self, block_id: Array) -> tuple[list[Int32[Array, ""]], list[Float[Array, ""]]]:
        """Returns this lane's ids and logits, when one warp reads the whole block."""
        chunk = self.reader.load_chunk(block_id * BLOCK + self.cta.lane * _TOKENS_PER_LANE, _TOKENS_PER_LANE)
        return chunk.token_ids, self.reader.process_chunk(chunk)
