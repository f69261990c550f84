"""The first few tokens of each row, found exactly from block maxima, and the draws that need no more."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.vocab import BLOCK, Vocab, sums_before, take_blocks
from jax_sampling.ops.draw.noise import Keys
from jax_sampling.ops.draw.race import race_listed
from jax_sampling.ops.draw.rules import Rules, log_weights, reaches_min_p

SHORT = 64
"""Long enough for the usual `top_k` and for most real nuclei."""

TakeBlocks = Callable[[Int[Array, "rows n"]], Float[Array, "rows n 128"]]
"""From block ids to their float32 logits, with -inf in the padding."""


class Shortlist(NamedTuple):
    """Tokens in order: by value, and among equals by lowest id. Entries of -inf have no meaningful id."""

    logits: Float[Array, "rows n"]
    token_ids: Int[Array, "rows n"]


def first_k(
    values: Float[Array, "rows n"], count: int, parts: int = 1
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """The highest values, and among equals the lowest indices.

    A CPU runs each `top_k` on one thread, so it gains from having the rows in several `parts`.
    """
    return fastest(jnp.where(values == 0, 0, values), count, parts)  # `lax.top_k` puts +0 above -0.


def fastest(
    speeds: Float[Array, "rows n"], count: int, parts: int = 1
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """`first_k` of values that are never -0, which takes one kernel less."""
    if min(parts, len(speeds)) > 1:
        best, indices = zip(*(fastest(part, count) for part in jnp.array_split(speeds, parts)), strict=True)
        return jnp.concatenate(best), jnp.concatenate(indices)
    # Without the barrier, XLA can fold a later slice into the `top_k`, which turns it into a full sort.
    # One barrier around both would abort XLA's partitioner.
    top, places = lax.top_k(speeds, min(count, speeds.shape[-1]))
    return lax.optimization_barrier(top), lax.optimization_barrier(places)


class BestBlocks(NamedTuple):
    """The first `count` tokens lie in the first `count` blocks by maximum, since a token of any other block
    comes after one token in each of those."""

    logits: Float[Array, "rows count*128"]
    """With -inf at tokens that cannot be among the first."""

    block_ids: Int[Array, "rows count"]
    """In order, so that equal tokens are in the order of their ids."""

    @classmethod
    def of(
        cls, take: TakeBlocks, maxima: Float[Array, "rows blocks"], count: int, parts: int = 1
    ) -> "BestBlocks":
        block_ids = _ascending(first_k(maxima, count, parts)[1])
        logits = take(block_ids)
        if count <= maxima.shape[-1]:  # `top_k` is quicker without the tokens that cannot be among the first.
            least = lax.optimization_barrier(logits.max(-1).min(-1))
            logits = keep(logits, logits >= least[:, None, None])
        return cls(logits.reshape(len(logits), -1), block_ids)

    def shortlist(self, count: int, vocab: Vocab, parts: int = 1) -> Shortlist:
        best, places = first_k(self.logits, count, parts)
        token_ids = vocab.first_id + _take(self.block_ids, places // BLOCK) * BLOCK + places % BLOCK
        if vocab.axes:
            best, places = first_k(vocab.join_shards(best), count)
            token_ids = _take(vocab.join_shards(token_ids), places)
        return Shortlist(best, token_ids)


def shortlist(
    logits: Float[Array, "rows width"], maxima: Float[Array, "rows blocks"], count: int, vocab: Vocab
) -> Shortlist:
    """The first `count` tokens, or all if there are fewer."""
    return BestBlocks.of(partial(take_blocks, logits), maxima, count).shortlist(count, vocab)


def _take(values: Int[Array, "rows n"], places: Int[Array, "rows k"]) -> Int[Array, "rows k"]:
    return jnp.take_along_axis(values, places, -1, mode="promise_in_bounds")


def _ascending(ids: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
    # `top_k` is quicker than a sort, but only while it has something to leave out.
    scores = jnp.pad(-ids.astype(jnp.float32), ((0, 0), (0, 1)), constant_values=-jnp.inf)
    return ids if ids.shape[-1] == 1 else _take(ids, fastest(scores, ids.shape[-1])[1])


def decided_by_top(rules: Rules, count: int) -> Bool[Array, " rows"]:
    """Whether the draw depends on nothing but the first `count` tokens, so that a list of them will do."""
    return (rules.top_k > 0) & (rules.top_k <= count) & rules.uses_only(("min_p", "top_k", "top_p"))


def in_top_k(rules: Rules, count: int) -> Bool[Array, "rows n"]:
    return (jnp.arange(count) < rules.top_k[:, None]) | (rules.top_k[:, None] == 0)


def in_nucleus(
    weights: Float[Array, "rows n"], total: Float[Array, " rows"], top_p: Float[Array, " rows"]
) -> Bool[Array, "rows n"]:
    """A token is kept while the mass before it is under `top_p` of the total. The first always is."""
    before = sums_before(weights)
    return (before < (top_p * total)[:, None]) | (before == 0) | (top_p[:, None] >= 1)


def truncate_listed(
    listed: Shortlist, rules: Rules, total: Float[Array, " rows"] | None = None
) -> tuple[Shortlist, Float[Array, "rows n"]]:
    """What is kept, and its weights, in rows that are `decided_by_top` of the list's length.

    Given the `total` weight above `min_p`, it also holds where there is no top-k and the nucleus is listed.
    """
    relative = log_weights(listed.logits, listed.logits[:, 0], rules.temperature)
    kept = reaches_min_p(relative, rules.min_p) & in_top_k(rules, relative.shape[-1])
    weights = jnp.where(kept, jnp.exp(relative), 0)
    if "top_p" in rules.truncations:
        total = weights.sum(-1) if total is None else jnp.where(rules.top_k > 0, weights.sum(-1), total)
        kept &= in_nucleus(weights, total, rules.top_p)
    return listed._replace(logits=keep(listed.logits, kept)), jnp.where(kept, weights, 0)


def draw_listed(listed: Shortlist, rules: Rules, keys: Keys) -> Int[Array, " rows"]:
    return race_listed(truncate_listed(listed, rules)[1], listed.token_ids, keys)
