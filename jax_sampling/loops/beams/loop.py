"""`beam_search`: the whole search in one program."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int, PyTree

from jax_sampling._util import checks
from jax_sampling.loops import caches
from jax_sampling.loops.beams import rows
from jax_sampling.loops.beams.ranking import EarlyStopping, Ranking
from jax_sampling.loops.beams.results import BeamRun, results_of
from jax_sampling.loops.beams.searcher import Search, Searcher
from jax_sampling.loops.decoder import Constraint, Decoder, ModelStep, check_sampler
from jax_sampling.loops.records import ScoreRecorder
from jax_sampling.loops.repetition import repeat
from jax_sampling.ops.arrays.arguments import ArrayInput
from jax_sampling.ops.arrays.modes import sending, standard_promotion
from jax_sampling.ops.arrays.sharding import Layout
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.sampler.sampler import Sampler
from jax_sampling.sampler.state import SamplerState


@standard_promotion
def beam_search(
    sampler: Sampler,
    state: SamplerState,
    step: ModelStep,
    *,
    logits: ArrayInput,
    cache: PyTree,
    beam_width: int,
    max_tokens: int,
    length_penalty: ArrayInput = 1.0,
    early_stopping: EarlyStopping = False,
    renormalize_logits: bool = False,
    automaton: Constraint | None = None,
    nodes: ArrayInput | None = None,
    cache_axes: PyTree = 0,
    check_every: int | None = 1,
) -> BeamRun:
    """Searches for the `beam_width` best outputs of each prompt, by the rules of transformers.

    Call it inside your own `jit`. Outside one, each call compiles its loop anew.

    >>> from jax_sampling import SamplingParams
    >>> bigrams = jnp.log(jnp.array([[0.0, 0.6, 0.4], [0.3, 0.3, 0.4], [0.9, 0.1, 0.0]]))
    >>> sampler = Sampler(3, penalizers=(), truncations=())
    >>> state, step = sampler.init([SamplingParams()]), lambda cache, token_ids: (bigrams[token_ids], cache)
    >>> run = beam_search(sampler, state, step, logits=bigrams[:1], cache=None, beam_width=2, max_tokens=2)
    >>> run.token_ids.tolist()
    [[[2, 0], [1, 2]]]

    Args:
        state: The sampler's, with one row for each prompt.
        step: From the cache and a token for each row, to the next logits and cache. It gets `beam_width`
            adjacent rows for each prompt, and id 0 in a row with no beam.
        logits: `[prompts, width]`, from running the prompts through the model.
        cache: The model's after the prompts. It is copied for each beam.
        beam_width: Static. How many outputs are kept for each prompt.
        max_tokens: Static. The longest output. A row's own `max_tokens` holds too, if it is lower.
        length_penalty: A finished beam's score is its logprob divided by its length to this power.
        early_stopping: Static. When a prompt that has `beam_width` finished beams is done: at once (True),
            when no running beam scores better as it stands (False), or when none could ("never").
        renormalize_logits: Static. Whether each beam's logprobs are normalised after masks and penalties.
        automaton: An `Automaton` that constrains the beams.
        nodes: Each prompt's node in the automaton. A beam ends when its node is finished.
        cache_axes: The row axis of each cache array, as in `vmap`'s `in_axes`; None for one with no rows.
        check_every: Static. The number of steps between checks that some beam is still running, each of
            which is a collective on a mesh. None never checks.
    """
    check_sampler(sampler, state)
    searcher = Searcher(sampler, beam_width)
    max_tokens = checks.integer("max_tokens, which is static,", max_tokens, 1)
    if check_every is not None:
        checks.integer("check_every, which is static,", check_every, 1)
    if not state.num_rows:
        raise ValueError("state must have at least one row, got none")
    decoder = Decoder(sampler, step, ScoreRecorder(None), automaton)
    logits, width = decoder.read_logits("logits", logits, state.num_rows), searcher.beam_width

    def advance(index: Int[Array, ""], carry: tuple[Search, PyTree]) -> tuple[Search, PyTree]:
        search, cache = carry
        cache = rows.reorder_cache(cache, cache_axes, search.moves.sources, decoder.split.mesh is not None)
        logits, cache = decoder.run_model(cache, search.moves.token_ids)
        return searcher.advance(search, logits, index + 1, automaton, ranking), cache

    # Outside `jit`, the loop's own arrays are made on one device and then spread over the mesh.
    with sending(logits, nodes), jax.transfer_guard_device_to_device("allow"):
        ranking = Ranking.checked(length_penalty, early_stopping, renormalize_logits)
        cache = caches.repeat_cache(cache, cache_axes, state.num_rows, width)
        search = searcher.start(state, automaton, decoder.read_nodes(nodes, state.num_rows), max_tokens)
        # In a caller's `shard_map`, once one input differs between devices, so does all that a step changes.
        search = vary_like(search, search, logits, but=Layout.of(sampler.logits_sharding).column_axes)
        cache = caches.map_rows(lambda _, values: vary_like(values, search.moves), cache_axes, cache)
        # The first tokens are chosen ahead of the loop, so that the model does not run after the last ones.
        search = searcher.advance(search, caches.repeat_rows(logits, width), jnp.int32(0), automaton, ranking)
        steps_run = jnp.int32(0)
        if max_tokens > 1:
            steps_run, (search, _) = repeat(
                advance,
                lambda carry: carry[0].moves.token_ids >= 0,
                (search, cache),
                max_tokens - 1,
                check_every,
            )
        return results_of(decoder.for_caller(search.beams), steps_run)
