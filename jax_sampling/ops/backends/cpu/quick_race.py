"""The draw from block maxima and a few blocks alone, for the rows in which bounds prove it.

A model's distribution is usually peaked. Then only a few blocks can win at all. The token that wins with
nothing dropped is usually one that top-k and top-p plainly keep, and neither their cut-off nor the row's
total mass is needed.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, Shaped

from jax_sampling.ops.arrays.one_pass import in_one_pass, sum_and_count
from jax_sampling.ops.arrays.order import comes_before, comes_up_to
from jax_sampling.ops.arrays.vocab import BLOCK, ids_in_blocks
from jax_sampling.ops.draw.noise import Keys, Stream, most_pace
from jax_sampling.ops.draw.race import block_speeds, token_speeds
from jax_sampling.ops.draw.rules import Rules, log_weights, reaches_min_p, weights
from jax_sampling.ops.draw.shortlist import TakeBlocks, fastest

WATCHED = 32
"""The blocks of each row that get a look. It only affects speed."""

PEAKED_BELOW = 16
"""A guess at where proofs get rare, in the summed weights of the block maxima. It only affects speed."""


class Leader(NamedTuple):
    """In each row, the token that wins if no watched token is dropped."""

    token_id: Int[Array, "rows 1"]
    logit: Float[Array, "rows 1"]
    weight: Float[Array, " rows"]
    is_ahead: Bool[Array, " rows"]
    """Whether it is sure to win, provided that it is kept."""


def is_promising(
    maxima: Float[Array, "rows blocks"], top: Float[Array, " rows"], rules: Rules
) -> Bool[Array, " rows"]:
    total, _ = sum_and_count(weights(maxima, top, rules.temperature), maxima > 0)
    return _can_prove(rules) & ((total < PEAKED_BELOW) | ~rules.has_cutoff | (rules.top_k == 1))


def _can_prove(rules: Rules) -> Bool[Array, " rows"]:
    return rules.uses_only(("min_p", "top_k", "top_p"))


def quick_race(
    take: TakeBlocks,
    maxima: Float[Array, "rows blocks"],
    top: Float[Array, " rows"],
    rules: Rules,
    keys: Keys,
    parts: int,
) -> Int[Array, " rows"]:
    """Each row's token, or -1 where it is not proven."""
    # `top_k` 1 drops no less than a `min_p` of 1.
    min_p = jnp.where(rules.top_k == 1, 1, rules.min_p)

    def running(logits: Float[Array, "rows n"]) -> Float[Array, "rows n"]:
        relative = log_weights(logits, top, rules.temperature)
        return jnp.where(reaches_min_p(relative, min_p), jnp.exp(relative), 0)

    # No block is faster than it would be if all its tokens were like its top one.
    num_rows, num_blocks = maxima.shape
    tops = running(maxima)
    bounds = BLOCK * tops * most_pace(keys, Stream.DRAW, jnp.arange(num_blocks)[None])
    watched_bounds, block_ids = fastest(bounds, WATCHED, parts)
    unwatched_bound = watched_bounds[:, -1] if num_blocks > WATCHED else jnp.full_like(top, -1)

    logits = take(block_ids).reshape(num_rows, -1)
    masses = running(logits)
    leader = _leader(logits, masses, block_ids, unwatched_bound, rules, keys)

    # If every block that reaches the leader's value is watched, so is every token that comes before it.
    is_watched = bounds > unwatched_bound[:, None]
    num_unseen, of_some_tops = in_one_pass(
        sums=[
            (maxima >= leader.logit) & ~is_watched,
            jnp.where(is_watched | (rules.top_k == 0)[:, None], tops, 0),
        ]
    )
    before = comes_before(logits, ids_in_blocks(block_ids), leader.logit, leader.token_id)
    num_before, mass_before = in_one_pass(sums=[before, jnp.where(before, masses, 0)])

    # Any k tokens weigh no more than the first k do. So neither of these is over the total that top-p sees.
    are_few_enough = (rules.top_k == 0) | (rules.top_k >= WATCHED)
    least_total = jnp.maximum(mass_before + leader.weight, jnp.where(are_few_enough, of_some_tops, 0))
    within_k = (rules.top_k == 0) | (num_before < rules.top_k)
    within_p = (rules.top_p >= 1) | (mass_before < rules.top_p * least_total)
    is_kept = ~rules.has_cutoff | ((num_unseen == 0) & within_k & within_p)
    return jnp.where(_can_prove(rules) & is_kept & leader.is_ahead, leader.token_id[:, 0], -1)


def _leader(
    logits: Float[Array, "rows tokens"],
    masses: Float[Array, "rows tokens"],
    block_ids: Int[Array, "rows watched"],
    unwatched_bound: Float[Array, " rows"],
    rules: Rules,
    keys: Keys,
) -> Leader:
    logits, masses = (values.reshape(*block_ids.shape, BLOCK) for values in (logits, masses))
    speeds, places = fastest(block_speeds(sum_and_count(masses, masses > 0)[0], block_ids, keys), 2)
    block_id, own_logits, own_masses = (_at(values, places[:, 0]) for values in (block_ids, logits, masses))
    own_ids = ids_in_blocks(block_id[:, None])
    lane = fastest(token_speeds(own_masses, own_ids, keys), 1)[1][:, 0]
    token_id, logit = (block_id * BLOCK + lane)[:, None], _at(own_logits, lane)[:, None]

    # Its block must win on the tokens that are kept whenever the leader is.
    with_leader = ~rules.has_cutoff[:, None] | comes_up_to(own_logits, own_ids, logit, token_id)
    least_mass, weight = in_one_pass(
        sums=[jnp.where(with_leader, own_masses, 0), jnp.where(own_ids == token_id, own_masses, 0)]
    )
    rival = jnp.maximum(speeds[:, 1:].sum(-1), unwatched_bound)
    return Leader(
        token_id, logit, weight, block_speeds(least_mass[:, None], block_id[:, None], keys)[:, 0] > rival
    )


def _at(values: Shaped[Array, "rows n *rest"], places: Int[Array, " rows"]) -> Shaped[Array, "rows *rest"]:
    """One index for both axes saves the kernel that would pair them."""
    num_rows, count, *rest = values.shape
    return (
        values.reshape(-1, *rest)
        .at[jnp.arange(num_rows) * count + places]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
