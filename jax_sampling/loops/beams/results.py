"""What a beam search returns."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jax_sampling.loops.beams.searcher import Beams
from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.draw.status import Status


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BeamRun:
    """What `beam_search` returns: each prompt's beams, best first.

    If a prompt has too few, the rest are absent, with length 0 and score -inf.
    """

    token_ids: Int[Array, "prompts beams max_tokens"]
    """Padded on the right with -1. An EOS or stop id is kept."""

    lengths: Int[Array, "prompts beams"]
    cumulative_logprobs: Float[Array, "prompts beams"]
    """The sum of the tokens' logprobs, with their penalties and biases."""

    scores: Float[Array, "prompts beams"]
    """`cumulative_logprobs / lengths ** length_penalty`."""

    stopped: Bool[Array, "prompts beams"]
    """True if EOS, a stop id or the automaton ended the beam, and false if `max_tokens` did."""

    status: Int[Array, " prompts"]
    """A prompt has beams if, and only if, this is `OK`."""

    steps_run: Int[Array, ""]
    """How many times the model ran after the prompts."""


def results_of(beams: Beams, steps_run: Int[Array, ""]) -> BeamRun:
    finished, is_ok = beams.finished, beams.status == Status.OK.value
    present = (finished.logprobs > -jnp.inf) & is_ok[:, None]
    token_ids = jnp.where(present[..., None], finished.token_ids, -1)
    return BeamRun(
        token_ids=token_ids,
        lengths=(token_ids >= 0).sum(-1, dtype=jnp.int32),
        cumulative_logprobs=keep(finished.logprobs, present),
        scores=keep(finished.scores, present),
        stopped=finished.stopped & present,
        status=jnp.where(is_ok & ~present[:, 0], Status.NO_TOKEN.value, beams.status),
        steps_run=steps_run,
    )
