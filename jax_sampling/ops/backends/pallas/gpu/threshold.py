"""Finds a threshold, a logit that every kept token reaches, from the block summaries alone."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jax_sampling._util.checks import FLOAT32_MAX
from jax_sampling.ops.arrays.vocab import BLOCK
from jax_sampling.ops.backends.pallas.gpu.histogram import Histogram
from jax_sampling.ops.backends.pallas.gpu.simt import instructions as simt
from jax_sampling.ops.backends.pallas.gpu.weights import Distribution
from jax_sampling.ops.backends.pallas.kernel.task import Summary, Task

_ONE_BITS = 0x3F800000
_DISTANCE_BITS = 26
"""Bins divide the 2^26 floats from 1 to 256 evenly, so they are narrowest near the top logit."""

_MASS_MARGIN = 1e-5
"""The share of the total mass that covers the rounding of the summaries."""

_ZERO_LOG_WEIGHT = -40.0
"""A lower weight is 0 in fixed point. Such tokens, as those masked with -1e9 are, need not be candidates."""


def find_threshold(
    histogram: Histogram, distribution: Distribution, blocks: list[Summary], task: Task
) -> Float[Array, ""]:
    """`blocks` are this thread's, with masses on the scale of `distribution`.

    The top k tokens reach the k-th highest block maximum. For top-p, a block whose maximum reaches a value
    has all of its mass there, but for at most 127 tokens that weigh less than that value does.
    """
    cta, settings, max_logit = histogram.cta, distribution.settings, distribution.max_logit
    by_count = settings.top_k > 0
    # With min-p, top-p is a share of what min-p keeps, so all of that is needed.
    by_mass = ~by_count & (settings.log_min_p == -jnp.inf)
    # However many tokens weigh less than this, together they weigh less than top-p drops.
    dropped_mass = (1 - settings.top_p) * distribution.total_mass / distribution.scale
    top_p_log_weight = jnp.log(dropped_mass * (0.5 / task.vocab.size))
    min_log_weight = jnp.where(by_mass, top_p_log_weight, settings.log_min_p * 1.0001 - 1e-6)
    if task.summarizes != "edited":  # Processed logprobs list the tokens of weight 0 that top-k keeps.
        min_log_weight = jnp.maximum(min_log_weight, _ZERO_LOG_WEIGHT)
    lower_bound = jnp.maximum(distribution.compute_logit(min_log_weight), -FLOAT32_MAX)
    shift = _DISTANCE_BITS - (cta.thread_count.bit_length() - 1)

    def add_block(block: Summary, bin_index: Array) -> None:
        histogram.add(bin_index, [1])
        masses = distribution.compute_weight(block.maxima), block.masses
        simt.run_if(by_mass, lambda: histogram.add(bin_index, [each.astype(jnp.int32) for each in masses], 1))

    for block in blocks:
        distance = max_logit - block.maxima + 1
        bin_index = (lax.bitcast_convert_type(distance, jnp.int32) - _ONE_BITS) >> shift
        is_counted = (block.maxima >= lower_bound) & (bin_index < cta.thread_count)
        simt.run_if(is_counted, partial(add_block, block, bin_index))
    sums, _ = cta.scan(histogram.wait_and_pop_bin(3))
    block_count, maxima_mass, block_mass = (each.astype(jnp.float32) for each in sums)

    edge = max_logit - (lax.bitcast_convert_type(((cta.thread + 1) << shift) + _ONE_BITS, jnp.float32) - 1)
    tail_mass = (BLOCK - 1) * block_count * distribution.compute_weight(edge)
    mass_above = jnp.maximum(maxima_mass, block_mass - tail_mass)
    reaches_top_p = by_mass & (mass_above >= (settings.top_p + _MASS_MARGIN) * distribution.total_mass)
    is_valid_threshold = (by_count & (block_count >= settings.top_k)) | reaches_top_p
    return jnp.maximum(cta.reduce_max(jnp.where(is_valid_threshold, edge, lower_bound)), lower_bound)
