"""The cut-off of top-k followed by top-p, for any k and p."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jax_sampling.ops.arrays.order import comes_before
from jax_sampling.ops.arrays.vocab import block_maxima
from jax_sampling.ops.draw.cutoff import SMALLEST_TARGET, Cutoff
from jax_sampling.ops.draw.rules import Rules, log_weights, reaches_min_p, weights
from jax_sampling.ops.draw.shortlist import SHORT, in_nucleus, in_top_k, shortlist
from jax_sampling.ops.draw.survivors import Survivors
from jax_sampling.ops.draw.worker import RowWorker


def searched_cutoff(
    worker: RowWorker,
    logits: Float[Array, "rows width"],
    top: Float[Array, " rows"],
    rules: Rules,
    wanted: Bool[Array, " rows"],
) -> Cutoff:
    """By searching whole rows, once for k and once for p. The logits may still hold what `min_p` drops."""
    vocab, has_k, has_p = worker.vocab, wanted & (rules.top_k > 0), wanted & (rules.top_p < 1)

    def top_k(cutoff: Cutoff) -> Cutoff:
        count = jnp.maximum(rules.top_k, 1).astype(jnp.float32)
        return worker.search(Survivors(logits, top), None, count, has_k).where(has_k, cutoff)

    def top_p(cutoff: Cutoff) -> Cutoff:
        relative = log_weights(logits, top, rules.temperature)
        survives = cutoff.keeps(logits, vocab) & reaches_min_p(relative, rules.min_p)
        target = jnp.maximum(
            rules.top_p * vocab.sum(jnp.where(survives, jnp.exp(relative), 0)), SMALLEST_TARGET
        )
        nucleus = worker.search(Survivors(logits, top), rules.temperature, target, has_p)
        # Rounding may carry the nucleus past the last survivor, but never brings a token back.
        tighter = comes_before(*nucleus, *cutoff)
        return nucleus.where(has_p & tighter, cutoff)

    cutoff = Cutoff.none(top)
    if "top_k" in rules.truncations:
        cutoff = worker.when(has_k, top_k, cutoff)
    return worker.when(has_p, top_p, cutoff) if "top_p" in rules.truncations else cutoff


def top_k_top_p_cutoff(
    worker: RowWorker, logits: Float[Array, "rows width"], top: Float[Array, " rows"], rules: Rules
) -> Cutoff:
    """From the shortlist wherever the cut-off falls inside it, and by search in the other rows."""
    listed = shortlist(logits, block_maxima(logits), SHORT, worker.vocab)
    count = listed.logits.shape[-1]
    within_k = in_top_k(rules, count)
    listed_weights = jnp.where(within_k, weights(listed.logits, top, rules.temperature), 0)

    whole_row = (rules.top_k == 0) & (rules.top_p < 1)
    total = worker.when(
        whole_row,
        lambda total: jnp.where(whole_row, worker.vocab.sum(weights(logits, top, rules.temperature)), total),
        listed_weights.sum(-1),
    )
    kept = within_k & in_nucleus(listed_weights, total, rules.top_p)
    last = kept.sum(-1, keepdims=True) - 1
    cutoff = Cutoff(*(jnp.take_along_axis(values, last, -1)[:, 0] for values in listed))

    inside = jnp.where(rules.top_k > 0, rules.top_k <= count, ~kept[:, -1])
    outside = rules.has_cutoff & ~inside & jnp.isfinite(top)
    return cutoff.where(inside, searched_cutoff(worker, logits, top, rules, outside))
