"""The CPU's draw of one row that no shortcut settles."""

import enum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.one_pass import in_one_pass
from jax_sampling.ops.arrays.order import comes_before, comes_up_to
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import BLOCK, ids_by_block
from jax_sampling.ops.backends.cpu.bracket_search import Claim, Goal, Measured, Place, Row, bracket_search
from jax_sampling.ops.draw.cutoff import SMALLEST_TARGET
from jax_sampling.ops.draw.noise import Keys
from jax_sampling.ops.draw.race import block_speeds, race, token_speeds
from jax_sampling.ops.draw.rules import Rules, weights
from jax_sampling.ops.draw.shortlist import fastest, first_k
from jax_sampling.ops.draw.survivors import Survivors
from jax_sampling.ops.draw.truncations import AFTER_CUTOFF, BEFORE_CUTOFF, apply_rules
from jax_sampling.ops.draw.worker import RowWorker


class Progress(NamedTuple):
    row: Survivors
    token_ids: Int[Array, " 1"]
    """-1 until the draw is known."""


class Stage(enum.IntEnum):
    """The turns of one loop, so that the search is compiled once."""

    ROUGH_K = 0
    ROUGH_P = 1
    """Top-p of a little more than the first k. Its winner stands if it would with a little less, too."""

    K = 2
    P = 3
    DONE = 4


class Cut(NamedTuple):
    stage: Int[Array, ""]
    kept: Measured
    least_mass: Float[Array, ""]
    """No more than that of the first k tokens."""

    token_id: Int[Array, ""]


def draw_whole_row(worker: RowWorker, progress: Progress, rules: Rules, keys: Keys) -> Progress:
    """Follows `truncate` and then races, but stops as soon as the winner is sure."""
    survivors = apply_rules(BEFORE_CUTOFF, worker, progress.row, rules)

    def finish(logits: Float[Array, "1 width"]) -> Int[Array, " 1"]:
        rest = apply_rules(AFTER_CUTOFF, worker, Survivors(logits, survivors.top), rules)
        return race(weights(rest.logits, rest.top, rules.temperature), keys, worker.vocab)

    if not rules.compiles_cutoff:  # A greedy row never gets here.
        return Progress(survivors, finish(survivors.logits))
    cut = _cut(survivors, rules, keys)
    if not any(each.name in rules.truncations for each in AFTER_CUTOFF):
        return Progress(survivors, cut.token_id[None])

    def finish_cut() -> Int[Array, " 1"]:
        return finish(keep(survivors.logits, cut.kept.prefix.cutoff.keeps(survivors.logits, worker.vocab)))

    return Progress(survivors, lax.cond(rules.uses(AFTER_CUTOFF)[0], finish_cut, lambda: cut.token_id[None]))


def _cut(survivors: Survivors, rules: Rules, keys: Keys) -> Cut:
    """The winner, if no step follows top-k and top-p, and otherwise what those keep."""
    row = Row.of(survivors.logits, weights(survivors.logits, survivors.top, rules.temperature))
    whole = row.whole()
    paces = block_speeds(jnp.ones((1, 1), jnp.float32), jnp.arange(len(row.scores))[None], keys)[0]
    has_k, has_p, wants_winner = rules.top_k[0] > 0, rules.top_p[0] < 1, ~rules.uses(AFTER_CUTOFF)[0]
    top_k, top_p = jnp.where(has_k, rules.top_k[0], whole.prefix.length), rules.top_p[0]

    def search(cut: Cut) -> Cut:
        by_count = (cut.stage == Stage.ROUGH_K) | (cut.stage == Stage.K)
        start = jax.tree.map(partial(jnp.where, by_count), whole, cut.kept)
        target = jnp.where(by_count, top_k, jnp.maximum(top_p * start.prefix.mass, SMALLEST_TARGET))
        goal, is_last = Goal(by_count, target, cut.stage == Stage.ROUGH_K), ~(by_count & has_p)
        leader = partial(_leader, row, paces, keys)
        bracket = bracket_search(row, start, survivors.top[0], goal, leader, is_last & wants_winner)
        short, long = bracket.short, bracket.long.prefix
        stands = (cut.stage != Stage.ROUGH_P) | (
            (short.mass < top_p * cut.least_mass) & (short.length < top_k)
        )
        stage = jnp.where(is_last & stands, Stage.DONE.value, cut.stage + 1)
        return Cut(stage, bracket.long, goal.least_mass(short, long), bracket.answer)

    first = jnp.where(has_p & wants_winner, Stage.ROUGH_K.value, Stage.K.value)
    first = jnp.where(has_p & ~has_k, Stage.P.value, first)
    start = vary_like(Cut(first.astype(jnp.int32), whole, jnp.float32(0), jnp.int32(-1)), row)
    return lax.while_loop(lambda cut: cut.stage < Stage.DONE, search, start)


def _leader(row: Row, paces: Float[Array, " blocks"], keys: Keys, running: Measured) -> Claim:
    """The winner if all of `running` is kept, and the first token of its block that is enough for it to win:
    once that one is kept, so is the winner, and its block has the mass to beat any other."""
    speeds, block_ids = (each[0] for each in fastest((running.block_masses * paces)[None], 2))
    block_id, rival = block_ids[0], speeds[1:].sum()
    scores, masses, pace = (
        lax.dynamic_index_in_dim(each, block_id, keepdims=False, allow_negative_indices=False)
        for each in (*row, paces)
    )
    lanes, token_ids = jnp.arange(BLOCK), ids_by_block(block_id)
    masses = jnp.where(comes_before(scores, token_ids, *running.prefix.place), masses, 0)
    lane = fastest(token_speeds(masses[None], token_ids[None], keys), 1)[1][0, 0]

    up_to = comes_up_to(scores, lanes, scores[:, None], lanes[:, None])
    mass, has_winner = in_one_pass(sums=[jnp.where(up_to, masses, 0), up_to & (lanes == lane)])
    enough = (mass * pace > rival) & (has_winner > 0) & (masses > 0)
    value, needed = (each[0, 0] for each in first_k(keep(scores, enough)[None], 1))
    place = Place(
        jnp.where(value > -jnp.inf, value, jnp.nan), (block_id * BLOCK + needed).astype(jnp.float32)
    )
    return Claim(place, block_id * BLOCK + lane)
