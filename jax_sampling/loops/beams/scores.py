"""What each token adds to its beam: the model's logprob, under the row's masks, penalties and truncations."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int32

from jax_sampling.loops.repetition import any_row
from jax_sampling.ops.arrays.masks import as_given, keep
from jax_sampling.ops.arrays.sharding import Layout
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.draw.rules import GREEDY_BELOW, log_weights
from jax_sampling.params.truncations import TRUNCATIONS
from jax_sampling.sampler.sampler import Sampler
from jax_sampling.sampler.settings import Settings
from jax_sampling.sampler.state import SamplerState

type Wide = Float[Array, "rows width"]


def token_scores(
    sampler: Sampler,
    state: SamplerState,
    logits: Wide,
    bitmask: Int32[Array, "rows words"] | None,
    renormalize: bool,
) -> Wide:
    """As from `apply_penalties`: +inf at an allowed token of NaN, and NaN in a row that has overflowed.

    As in transformers, the penalties work on logprobs, and only `renormalize` normalises after them.
    """
    layout = Layout.of(sampler.logits_sharding)
    split, vocab = layout.here(), layout.vocab(sampler.vocab_size, sampler.logits_width)

    def log_softmax(logits: Wide, temperature: Float[Array, " rows"]) -> Wide:
        specs = split.wide(), split.rows
        return split.run(partial(_log_softmax, vocab=vocab), specs, split.wide(), logits, temperature)

    temperature, truncates = split.run(_shaping, (split.rows,), split.rows, state.settings)
    logprobs, unscaled = log_softmax(as_given(logits), temperature), jnp.ones_like(temperature)

    def truncated(scores: Wide) -> Wide:
        dropped = sampler.log_distribution(state, logprobs, bitmask, temperature=unscaled) == -jnp.inf
        return keep(scores, ~(dropped & truncates[:, None] & (scores < jnp.inf)))

    scores = sampler.apply_penalties(state, logprobs, bitmask=bitmask)
    if sampler.truncations:
        scores = lax.cond(any_row(truncates), truncated, lambda scores: scores, vary_like(scores, logprobs))
    return log_softmax(scores, unscaled) if renormalize else scores


def _log_softmax(logits: Wide, temperature: Float[Array, " rows"], vocab: Vocab) -> Wide:
    """NaN and +inf stay where they are, and out of the sum, since a mask may yet remove them."""
    logits = logits.astype(jnp.float32)
    counted = (logits < jnp.inf) & (vocab.ids < vocab.size)
    top = vocab.max(keep(logits, counted))
    relative = log_weights(logits, jnp.where(top > -jnp.inf, top, 0), temperature)
    total = vocab.sum(jnp.exp(keep(relative, counted)))
    return relative - jnp.log(jnp.maximum(total, 1))[:, None]


def _shaping(settings: Settings) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
    """Each row's temperature, and whether it truncates. A row that does not sample takes neither."""
    parameters = settings.parameters
    flags = jnp.zeros_like(parameters["temperature"], bool)
    for each in TRUNCATIONS:
        if each.name in settings.truncations:
            switch = parameters[each.parameters[0].name]
            flags |= each.is_on(switch) if each.chance is None else switch > 0
    samples = parameters["temperature"] >= GREEDY_BELOW
    return jnp.where(samples, parameters["temperature"], 1), flags & samples
