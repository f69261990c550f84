"""The CPU's search: one row, in as few passes as its values allow.

Top-k and top-p each keep a prefix of the tokens' order. The search holds one prefix that is too short and
one that is long enough. Guesses only choose where to look: each is judged by a pass over the whole row.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.one_pass import in_one_pass
from jax_sampling.ops.arrays.order import comes_before, from_ordinal, to_ordinal
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import LAST_ID, blocks, ids_by_block
from jax_sampling.ops.draw.cutoff import Cutoff

PATIENCE = 12
"""After this many guesses every other one halves the range, which bounds the worst case."""

ROUGH = 0.05
"""About the share of rough searches that must be done again. It only affects speed."""

type Scalar = Float[Array, ""]


class Place(NamedTuple):
    """A point in the order: after all higher values, and after equal ones with lower ids."""

    value: Scalar
    token_id: Scalar


class Prefix(NamedTuple):
    """The tokens before a place. Loops carry it as one array, since each array compiles to a kernel."""

    value: Scalar
    token_id: Scalar
    length: Scalar
    mass: Scalar
    next: Scalar
    """The value of the first token outside."""

    last: Scalar
    """The value of the last token inside."""

    @property
    def place(self) -> Place:
        return Place(self.value, self.token_id)

    @property
    def cutoff(self) -> Cutoff:
        last_id = jnp.where(self.value == self.last, self.token_id.astype(jnp.int32) - 1, LAST_ID)
        return Cutoff(self.last[None], last_id[None])


class Measured(NamedTuple):
    packed: Float[Array, " 6"]
    block_masses: Float[Array, " blocks"]

    @property
    def prefix(self) -> Prefix:
        return Prefix(*jnp.unstack(self.packed))


class Row(NamedTuple):
    scores: Float[Array, "blocks 128"]
    masses: Float[Array, "blocks 128"]

    @classmethod
    def of(cls, scores: Float[Array, "1 width"], masses: Float[Array, "1 #width"]) -> "Row":
        return cls(blocks(scores[0], -jnp.inf), blocks(jnp.broadcast_to(masses, scores.shape)[0], 0))

    def before(self, place: Place) -> Measured:
        """The order of the sums is fixed, so even rounded they never shrink as the prefix grows."""
        token_ids = ids_by_block(jnp.arange(len(self.scores)))
        inside = comes_before(self.scores, token_ids, place.value, place.token_id.astype(jnp.int32))
        counts, masses, nexts, lasts = in_one_pass(
            sums=[inside, jnp.where(inside, self.masses, 0)],
            maxima=[keep(self.scores, ~inside)],
            minima=[jnp.where(inside, self.scores, jnp.inf)],
        )
        totals = in_one_pass(sums=[counts, masses], maxima=[nexts], minima=[lasts])
        return Measured(jnp.stack([*place, *totals]), masses)

    def whole(self) -> Measured:
        """Every token that is not banned."""
        inside, lowest = self.scores > -jnp.inf, jnp.float32(-jnp.inf)
        counts, masses, lasts = in_one_pass(
            sums=[inside, self.masses], minima=[jnp.where(inside, self.scores, jnp.inf)]
        )
        count, mass, last = in_one_pass(sums=[counts, masses], minima=[lasts])
        return Measured(jnp.stack(Prefix(lowest, jnp.float32(0), count, mass, lowest, last)), masses)


class Claim(NamedTuple):
    """An answer that holds if the token at `place` is kept. That is NaN if the search must end first."""

    place: Place
    answer: Int[Array, ""]


class Goal(NamedTuple):
    """A count or a mass that a prefix is to reach."""

    by_count: Bool[Array, ""] | bool
    target: Scalar
    roughly: Bool[Array, ""] | bool = False
    """Whether it is enough to know the mass of that prefix within `ROUGH`."""

    def measure(self, prefix: Prefix) -> Scalar:
        return jnp.where(self.by_count, prefix.length, prefix.mass)

    def is_passed_by(self, prefix: Prefix) -> Bool[Array, ""]:
        """Whether a shorter prefix might do. Tokens can have no mass, but they all count."""
        return jnp.where(self.by_count, prefix.length > self.target, prefix.mass >= self.target)

    def share(self, short: Prefix, long: Prefix) -> Scalar:
        """How much of the measure between two prefixes is still missing."""
        return jnp.minimum(
            (self.target - self.measure(short)) / (self.measure(long) - self.measure(short)), 1
        )

    def least_mass(self, short: Prefix, long: Prefix) -> Scalar:
        """Of the prefix that is sought: the first tokens in between weigh at least their share."""
        return short.mass + self.share(short, long) * (long.mass - short.mass)


class Bracket(NamedTuple):
    packed_short: Float[Array, " 6"]
    long: Measured
    """A prefix that holds all that is kept."""

    errors: Float[Array, " 2"]
    """How far each end is from the target, in log odds, which are close to linear in the logit."""

    guesses: Int[Array, ""]
    done: Bool[Array, ""]
    answer: Int[Array, ""]

    @property
    def short(self) -> Prefix:
        """A prefix that measures less than the target. So it is kept, and so is the next token."""
        return Prefix(*jnp.unstack(self.packed_short))


def bracket_search(
    row: Row,
    start: Measured,
    top: Scalar,
    goal: Goal,
    claim: Callable[[Measured], Claim] | None = None,
    may_claim: Bool[Array, ""] | bool = False,
) -> Bracket:
    """Narrows `long` to the shortest prefix of `start` that reaches the goal. `top` is the highest score.

    If it `may_claim`, it stops as soon as a `claim` holds, and gives that claim's answer.
    """
    total = goal.measure(start.prefix)

    def log_odds(measure: Array) -> Array:
        return jnp.log(jnp.maximum(measure, 0.5) / jnp.maximum(total - measure, total * 1e-6))

    def error(measure: Array) -> Array:
        return jnp.maximum(jnp.abs(log_odds(measure) - log_odds(goal.target)), 1e-9)

    def probe(bracket: Bracket, place: Place, claimed: Bool[Array, ""]) -> Bracket:
        new = row.before(place)
        is_long, own_error = goal.measure(new.prefix) >= goal.target, error(goal.measure(new.prefix))
        # Anderson and Björck's step: without it, one end would never move.
        shrink = 1 - own_error / bracket.errors[::-1]
        stayed = bracket.errors * jnp.where(shrink > 0, jnp.maximum(shrink, 0.2), 0.5)
        return bracket._replace(
            packed_short=jnp.where(is_long, bracket.packed_short, new.packed),
            long=jax.tree.map(partial(jnp.where, is_long), new, bracket.long),
            errors=jnp.where(jnp.stack([~is_long, is_long]), own_error, stayed),
            guesses=bracket.guesses + 1,
            done=claimed & ~is_long,
        )

    def step(bracket: Bracket) -> Bracket:
        short, long = bracket.short, bracket.long.prefix
        found = (long.length - short.length <= 1) | ~goal.is_passed_by(long)
        # Under `vmap` spoiled rows are searched too, and no place lies beside a NaN.
        found |= jnp.isnan(short.next)
        found |= goal.roughly & (goal.least_mass(short, long) > (1 - ROUGH) * long.mass)
        halve = (bracket.guesses >= PATIENCE) & (bracket.guesses % 2 == 0)
        # Over a few tokens, or equal ones, the measure itself is linear.
        is_linear = (long.length - short.length < 16) | (long.last == short.next)
        share = jnp.where(is_linear, goal.share(short, long), bracket.errors[0] / sum(bracket.errors))
        place, claimed = _between(short, long, share, halve, row.scores.size), jnp.bool_(False)
        if claim is not None:
            # A claim fails about as often as a token drawn from the longer prefix is dropped.
            kept_share = jnp.maximum(goal.target / goal.measure(long), jnp.maximum(short.mass, 1) / long.mass)
            none = vary_like(Claim(Place(jnp.float32(jnp.nan), jnp.float32(0)), jnp.int32(-1)), row)
            wanted = may_claim & (found | ((kept_share > 0.4) & ~halve))
            own = lax.cond(wanted, lambda: claim(bracket.long), lambda: none)
            claimed, bracket = ~jnp.isnan(own.place.value), bracket._replace(answer=own.answer)
            found |= own.place.value > short.next
            place = jax.tree.map(partial(jnp.where, claimed), own.place, place)
        return lax.cond(found, lambda: bracket._replace(done=found), lambda: probe(bracket, place, claimed))

    empty = jnp.stack([top, *jnp.zeros(3, jnp.float32), top, top])
    errors = error(jnp.stack([jnp.float32(0), total]))
    first = Bracket(empty, start, errors, jnp.int32(0), jnp.bool_(False), jnp.int32(-1))
    return lax.while_loop(lambda bracket: ~bracket.done, step, vary_like(first, row, goal.target))


def _between(short: Prefix, long: Prefix, share: Scalar, halve: Bool[Array, ""], width: int) -> Place:
    """A place that parts the values between the prefixes, or their ids if those values are all equal."""
    floor, ceiling, share = long.last, short.next, jnp.where(halve | jnp.isnan(share), 0.5, share)
    middle = from_ordinal(to_ordinal(floor) // 2 + to_ordinal(ceiling) // 2)
    value = jnp.minimum(jnp.where(halve, middle, ceiling - (ceiling - floor) * share), ceiling)

    first = jnp.where(short.value == floor, short.token_id, 0)
    end = jnp.where(long.value == floor, long.token_id, width)
    token_id = jnp.clip(jnp.round(first + (end - first) * share), first + 1, end - 1)
    return Place(
        jnp.where(value > floor, value, floor),
        jnp.where(floor >= ceiling, token_id, jnp.where(value > floor, width, 0)),
    )
