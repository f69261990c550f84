"""The first kernel, which reads the logits once and stores each block's maximum and mass."""

from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int32

from jax_sampling._util.checks import FLOAT32_MAX
from jax_sampling.ops.arrays.masks import nan_to_inf
from jax_sampling.ops.arrays.vocab import BLOCK
from jax_sampling.ops.backends.pallas.gpu.arguments import Arguments, load_settings
from jax_sampling.ops.backends.pallas.gpu.logits import CHUNK_SIZE, LogitsReader
from jax_sampling.ops.backends.pallas.gpu.simt import instructions as simt
from jax_sampling.ops.backends.pallas.gpu.simt.collectives import reduce_lanes
from jax_sampling.ops.backends.pallas.kernel.task import Summary, Task
from jax_sampling.ops.draw.logprobs import model_logits
from jax_sampling.ops.draw.rules import relative_to_top

THREAD_COUNT = 128

MAX_TOP_K_WITHOUT_MASSES = 8192
"""With top-k, block masses only set the scale of the fixed-point sums. Up to this k, a bound is as good."""


def count_ctas_per_row(block_count: int, lanes_per_block: int) -> int:
    return -(-block_count * lanes_per_block // THREAD_COUNT)


def summarize_blocks(
    cta_index: Int32[Array, ""],
    arguments: Arguments,
    summaries: tuple[Summary, Summary | None],
    shared: tuple[()],
    *,
    task: Task,
    lanes_per_block: int,
) -> None:
    """Stores the summary of the processed logits, and that of the model's own logits if it is requested."""
    simt.launch_next_kernel()
    summary, model_summary = summaries
    block_count, thread = summary.maxima.shape[1], simt.get_thread_index()
    ctas_per_row = count_ctas_per_row(block_count, lanes_per_block)
    row = lax.div(cta_index, ctas_per_row)
    index_in_row = (cta_index - row * ctas_per_row) * THREAD_COUNT + thread
    block, lane = index_in_row >> (lanes_per_block.bit_length() - 1), thread & (lanes_per_block - 1)

    settings, _ = load_settings(arguments, row, task.vocab.size)
    reader = LogitsReader(arguments, row, settings, task.vocab.size)
    first_id = jnp.where(block < block_count, block * BLOCK + lane * CHUNK_SIZE, 0)
    chunks = [reader.load_chunk(first_id + each) for each in range(0, BLOCK, lanes_per_block * CHUNK_SIZE)]

    def store_summary(
        refs: Summary, logits: list[Array], sharpness: Array, needs_mass: Bool[Array, ""]
    ) -> None:
        maximum = nan_to_inf(reduce_lanes(jnp.maximum, reduce(jnp.maximum, logits), lanes_per_block))
        compute_mass = partial(_compute_mass, logits, maximum, sharpness, lanes_per_block)
        mass = lax.cond(needs_mass, compute_mass, lambda: jnp.float32(BLOCK))
        is_writer = (lane == 0) & (block < block_count)
        simt.store_if(is_writer, [(refs.maxima, (row, block), maximum), (refs.masses, (row, block), mass)])

    needs_mass = (settings.top_k == 0) | (settings.top_k > MAX_TOP_K_WITHOUT_MASSES)
    logits = [logit for chunk in chunks for logit in reader.process_chunk(chunk)]
    store_summary(
        summary, logits, settings.sharpness, needs_mass | simt.make_boolean(task.summarizes == "edited")
    )
    if model_summary is not None:
        logits = [
            model_logits(logit, token_id, reader.vocab)
            for chunk in chunks
            for logit, token_id in zip(chunk.logits, chunk.token_ids, strict=True)
        ]
        store_summary(model_summary, logits, settings.model_sharpness, simt.make_boolean(True))


def _compute_mass(logits: list[Array], maximum: Array, sharpness: Array, lane_count: int) -> Float[Array, ""]:
    reference = jnp.maximum(maximum, -FLOAT32_MAX)
    weights = (jnp.exp(relative_to_top(each, reference, sharpness)) for each in logits)
    return reduce_lanes(jnp.add, reduce(jnp.add, weights), lane_count)
