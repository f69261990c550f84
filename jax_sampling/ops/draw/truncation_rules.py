"""The rule of each entry in `params/truncations.py`: which of the survivors it keeps.

A rule's result counts only in the rows that have it on and whose top is finite.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.vocab import LAST_ID, Vocab
from jax_sampling.ops.draw.cutoff import SMALLEST_TARGET
from jax_sampling.ops.draw.rules import Rules, log_weights, reaches_min_p, weights
from jax_sampling.ops.draw.survivors import Survivors
from jax_sampling.ops.draw.worker import RowWorker

Kept = Bool[Array, "rows width"]


def top_n_sigma(worker: RowWorker, row: Survivors, rules: Rules) -> Kept:
    """Within n standard deviations of the top. The temperature scales both sides, so it drops out."""
    vocab, finite = worker.vocab, row.logits > -jnp.inf
    # In units of the widest gap, so that squares stay in range beside logits such as -1e38.
    gaps = jnp.where(finite, row.top[:, None] / 2 - row.logits / 2, 0)
    gaps *= jnp.exp2(-jnp.ceil(jnp.log2(jnp.clip(vocab.max(gaps), 1e-30, 1e37))))[:, None]
    count = vocab.sum(finite.astype(jnp.float32))
    mean = vocab.sum(gaps) / count
    variance = vocab.sum(jnp.where(finite, (gaps - mean[:, None]) ** 2, 0)) / count
    return gaps <= (rules.value("top_n_sigma") * jnp.sqrt(variance))[:, None]


def min_p(worker: RowWorker, row: Survivors, rules: Rules) -> Kept:
    return reaches_min_p(log_weights(row.logits, row.top, rules.temperature), rules.min_p)


def top_k_top_p(worker: RowWorker, row: Survivors, rules: Rules) -> Kept:
    """Each keeps a prefix of the tokens' order, so together they have one cut-off."""
    vocab = worker.vocab
    if rules.compiles_cutoff:
        return worker.cutoff(row.logits, row.top, rules).keeps(row.logits, vocab)
    first_id = vocab.min_shards(jnp.where(row.logits == row.top[:, None], vocab.ids, LAST_ID).min(-1))
    return vocab.ids == first_id[:, None]


def typical_p(worker: RowWorker, row: Survivors, rules: Rules) -> Kept:
    """Top-p in the order of closeness to the entropy. As in transformers, ties are all kept."""
    relative = log_weights(row.logits, row.top, rules.temperature)
    total, mean = _total_and_mean(relative, worker.vocab)
    closeness = -jnp.abs(relative - mean[:, None])
    target = jnp.maximum(rules.value("typical_p") * total, SMALLEST_TARGET)
    return closeness >= worker.threshold(closeness, jnp.exp(relative), target)[:, None]


def epsilon_cutoff(worker: RowWorker, row: Survivors, rules: Rules) -> Kept:
    """A probability of at least epsilon. As in transformers, the top logit and its equals always stay."""
    relative = log_weights(row.logits, row.top, rules.temperature)
    lowest = jnp.log(rules.value("epsilon_cutoff") * worker.vocab.sum(jnp.exp(relative)))
    return (relative >= lowest[:, None]) | (row.logits == row.top[:, None])


def eta_cutoff(worker: RowWorker, row: Survivors, rules: Rules) -> Kept:
    """`epsilon_cutoff` at the lower of eta and sqrt(eta) * exp(-entropy)."""
    relative = log_weights(row.logits, row.top, rules.temperature)
    (total, mean), eta = _total_and_mean(relative, worker.vocab), rules.value("eta_cutoff")
    lowest = jnp.minimum(jnp.log(eta * total), jnp.log(eta) / 2 + mean)
    return (relative >= lowest[:, None]) | (row.logits == row.top[:, None])


def xtc(worker: RowWorker, row: Survivors, rules: Rules) -> Kept:
    """Of the tokens at or above the threshold, only the last stays."""
    vocab = worker.vocab
    masses = weights(row.logits, row.top, rules.temperature)
    likely = (masses >= (rules.value("xtc") * vocab.sum(masses))[:, None]) & (row.logits > -jnp.inf)
    lowest = -vocab.max(keep(-row.logits, likely))
    last_id = vocab.max_shards(jnp.where(likely & (row.logits == lowest[:, None]), vocab.ids, -1).max(-1))
    return ~likely | (vocab.ids == last_id[:, None])


def _total_and_mean(
    relative: Float[Array, "rows width"], vocab: Vocab
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """The sum of the weights, and the expected log weight. The entropy is log(total) - mean."""
    masses = jnp.exp(relative)
    total = vocab.sum(masses)
    return total, vocab.sum(jnp.where(masses > 0, masses * relative, 0)) / total
