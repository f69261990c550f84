"""One step of a beam search: from each beam's logits to the next beams. It knows nothing of the model."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jaxtyping import Float, Int

from jax_sampling._util import checks
from jax_sampling.loops import caches
from jax_sampling.loops.beams import candidates, rows
from jax_sampling.loops.beams.candidates import Candidates, Choice, pick
from jax_sampling.loops.beams.ranking import Finished, Ranking
from jax_sampling.loops.beams.scores import token_scores
from jax_sampling.loops.decoder import Constraint, mask_of
from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.modes import standard_promotion
from jax_sampling.ops.arrays.sharding import Layout, Split
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import BLOCK, LAST_ID, num_blocks
from jax_sampling.ops.draw.status import Status
from jax_sampling.sampler.sampler import Sampler
from jax_sampling.sampler.state import SamplerState


class Beams(NamedTuple):
    """Each prompt's beams, best first, and its search so far."""

    token_ids: Int[Array, "prompts beams max_tokens"]
    logprobs: Float[Array, "prompts beams"]
    """-inf where a beam is absent, as all are once the prompt's search is over."""

    rows: Int[Array, "prompts beams"]
    """Which of its prompt's rows each lives in."""

    finished: Finished
    max_tokens: Int[Array, " prompts"]
    status: Int[Array, " prompts"]


class Moves(NamedTuple):
    """What the model must do before the next step: copy rows, and then take a token in each."""

    sources: Int[Array, "prompts beams"]
    """The row of the same prompt that each row becomes."""

    token_ids: Int[Array, " rows"]
    """-1 in a row with no beam."""


class Search(NamedTuple):
    """What one step hands to the next. Prompt p has the `beam_width` rows from `p * beam_width`."""

    state: SamplerState
    nodes: Int[Array, " rows"] | None
    beams: Beams
    moves: Moves


@dataclasses.dataclass(frozen=True)
class Searcher:
    sampler: Sampler
    beam_width: int

    def __post_init__(self) -> None:
        # A prompt's candidates are numbered in int32.
        widest = LAST_ID // (BLOCK * num_blocks(self.sampler.logits_width))
        object.__setattr__(self, "beam_width", checks.integer("beam_width", self.beam_width, 1, widest))

    @partial(jax.jit, static_argnums=(0, 4))
    @standard_promotion
    def start(
        self,
        state: SamplerState,
        automaton: Constraint | None,
        nodes: Int[Array, " prompts"] | None,
        max_tokens: int,
    ) -> Search:
        """One beam with no tokens for each row of `state`, in the first of that prompt's rows."""
        split, width = self._split, self.beam_width
        at_end = None if automaton is None or nodes is None else automaton.is_finished(nodes)

        def on_device(state: SamplerState, nodes: Array | None, at_end: Array | None) -> tuple[Any, ...]:
            runs = state.live & ~state.finished
            runs = runs if at_end is None else runs & ~at_end
            places = jnp.broadcast_to(jnp.arange(width, dtype=jnp.int32), (len(runs), width))
            token_ids = jnp.full((*places.shape, max_tokens), -1, jnp.int32)
            absent = jnp.full(places.shape, -jnp.inf, jnp.float32)
            beams = Beams(
                token_ids=token_ids,
                logprobs=jnp.where(runs[:, None] & (places == 0), 0, absent),
                rows=places,
                finished=Finished(token_ids, absent, absent, places < 0),
                max_tokens=jnp.minimum(state.stops.max_tokens - state.output_lengths, max_tokens),
                status=jnp.where(runs, Status.OK.value, Status.EMPTY.value).astype(jnp.int32),
            )
            moves = Moves(places, jnp.full(places.size, -1, jnp.int32))
            state, nodes = jax.tree.map(lambda values: caches.repeat_rows(values, width), (state, nodes))
            return state, nodes, *vary_like((beams, moves), runs)

        specs = self._state_specs
        out_specs = (specs, *[split.rows] * 3)
        return Search(*split.run(on_device, (specs, split.rows, split.rows), out_specs, state, nodes, at_end))

    @partial(jax.jit, static_argnums=0)
    @standard_promotion
    def advance(
        self,
        search: Search,
        logits: Float[Array, "rows width"],
        index: Int[Array, ""],
        automaton: Constraint | None,
        ranking: Ranking,
    ) -> Search:
        """Gives each beam its token number `index`. The logits of a row with no beam may be anything."""
        state, nodes, beams, _ = search
        split, by_row = self._split, self._split.rows
        bitmask = mask_of(automaton, nodes, self.sampler.vocab_size)
        scores = token_scores(self.sampler, state, logits, bitmask, ranking.renormalize_logits)
        choice, *steps = split.run(
            self._choose, (*[by_row] * 3, split.wide()), by_row, state.stops.token_ids, nodes, beams, scores
        )
        completes = None if automaton is None else automaton.is_finished(automaton.advance(*steps))
        specs = self._state_specs
        state, nodes, choice, new_rows, moves = split.run(
            _branch, (specs, *[by_row] * 4), (specs, *[by_row] * 4), state, nodes, beams, choice, completes
        )
        state = self.sampler.update(state, moves.token_ids)
        if automaton is not None and nodes is not None:
            nodes = split.place(automaton.advance(nodes, moves.token_ids), by_row)
        by_prompt = beams, choice, new_rows, moves
        beams, moves = split.run(
            _settle, (*[PartitionSpec()] * 2, *[by_row] * 4), by_row, ranking, index, *by_prompt
        )
        return Search(state, nodes, beams, moves)

    def _choose(
        self, stop_ids: Array, nodes: Array | None, beams: Beams, scores: Float[Array, "rows width"]
    ) -> tuple[Choice, Int[Array, " candidates"] | None, Int[Array, " candidates"]]:
        """The candidates, and for an automaton each one's node so far and its token."""
        layout = Layout.of(self.sampler.logits_sharding)
        vocab = layout.vocab(self.sampler.vocab_size, self.sampler.logits_width)
        # Which of them complete an automaton is not yet known, so there are as many again to stand in.
        count = self.beam_width * (1 if nodes is None else 2)
        choice = layout.agreed(candidates.choose(scores, stop_ids, beams.logprobs, beams.rows, vocab, count))
        logprobs, parents, token_ids = choice.extended
        if nodes is not None:
            nodes = pick(nodes.reshape(beams.rows.shape), pick(beams.rows, parents)).ravel()
        return choice, nodes, jnp.where(logprobs > -jnp.inf, token_ids, -1).ravel()

    @property
    def _split(self) -> Split:
        return Layout.of(self.sampler.logits_sharding).here()

    @property
    def _state_specs(self) -> Any:
        return self.sampler._programs.state_specs(self._split)


def _branch(
    state: SamplerState, nodes: Array | None, beams: Beams, choice: Choice, completes: Array | None
) -> tuple[SamplerState, Array | None, Choice, Int[Array, "prompts beams"], Moves]:
    """Chooses the new beams, and gives each a row with its parent's state and node."""
    nowhere = jnp.zeros_like(choice.extended.parents, bool)
    choice = candidates.narrowed(choice, nowhere if completes is None else completes.reshape(nowhere.shape))
    present, parent_rows = choice.extended.logprobs > -jnp.inf, pick(beams.rows, choice.extended.parents)
    new_rows = rows.assign(parent_rows, present)
    sources = rows.by_row(jnp.where(present, parent_rows, new_rows), new_rows).reshape(new_rows.shape)
    token_ids = rows.by_row(jnp.where(present, choice.extended.token_ids, -1), new_rows)
    # The rest of the state is the same in all of a prompt's rows.
    progress, nodes = jax.tree.map(lambda values: rows.gathered(values, sources), (state.progress, nodes))
    return state.with_progress(progress), nodes, choice, new_rows, Moves(sources, token_ids)


def _settle(
    ranking: Ranking,
    index: Int[Array, ""],
    beams: Beams,
    choice: Choice,
    new_rows: Int[Array, "prompts beams"],
    moves: Moves,
) -> tuple[Beams, Moves]:
    """Sets aside the new beams that have finished, and ends the searches that are over."""
    length, (extended, stopped, failure) = index + 1, choice

    def as_finished(new: Candidates, *, by_stop: bool) -> Finished:
        token_ids = pick(beams.token_ids, new.parents)
        token_ids = lax.dynamic_update_index_in_dim(token_ids, new.token_ids, index, 2)
        scores = ranking.scores(new.logprobs, length)
        return Finished(token_ids, new.logprobs, scores, jnp.full_like(new_rows, by_stop, bool))

    is_full = (length >= beams.max_tokens)[:, None]
    ended = as_finished(extended.only(is_full), by_stop=False)
    finished = beams.finished.joined(as_finished(stopped, by_stop=True), ended)

    logprobs = keep(extended.logprobs, ~is_full)
    status = jnp.where(beams.status == Status.OK.value, failure, beams.status)
    is_over = ranking.is_over(finished, logprobs.max(1), length, beams.max_tokens)
    logprobs = keep(logprobs, ((status == Status.OK.value) & ~is_over)[:, None])
    runs = rows.by_row(logprobs > -jnp.inf, new_rows)
    own_rows = jnp.arange(new_rows.shape[1], dtype=jnp.int32)
    moves = Moves(
        jnp.where(runs.reshape(new_rows.shape), moves.sources, own_rows), jnp.where(runs, moves.token_ids, -1)
    )
    return Beams(ended.token_ids, logprobs, new_rows, finished, beams.max_tokens, status), moves
