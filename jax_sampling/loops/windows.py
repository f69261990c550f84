"""`decode_loop`: a window of steps in one program, which the next window can go on from."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jax_sampling._util import checks
from jax_sampling.loops.decoder import Constraint, Decoder, ModelStep, check_sampler
from jax_sampling.loops.records import ScoreRecorder
from jax_sampling.loops.repetition import repeat
from jax_sampling.ops.arrays.arguments import ArrayInput
from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.modes import sending, standard_promotion
from jax_sampling.ops.arrays.summaries import summary
from jax_sampling.ops.arrays.varying import vary_at_most_like
from jax_sampling.ops.draw.status import Status
from jax_sampling.sampler.sampler import Sampler
from jax_sampling.sampler.state import SamplerState


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DecodeRun:
    """What `decode_loop` returns.

    To go on, pass `state`, `logits`, `cache`, `nodes` and `feed_ids` to its next call.
    """

    token_ids: Int[Array, "rows num_steps"]
    """Padded on the right with -1. A row's EOS or stop id is kept."""

    sampled: Bool[Array, "rows num_steps"]
    """False for a token that was fed in, and in the padding."""

    status: Int[Array, " rows"]
    """`OK`, or why the row failed in this window. `EMPTY` if it is empty or had ended before the window."""

    steps_run: Int[Array, ""]
    """How many times `step` ran."""

    state: SamplerState
    """`state.finished` is true in each row that has ended, also by its automaton or by a failure."""

    logits: Float[Array, "rows width"]
    cache: PyTree
    nodes: Int[Array, " rows"] | None
    feed_ids: Int[Array, "rows length"] | None
    """The given tokens that the window had no steps left for."""

    logprobs: Float[Array, "rows num_steps"] | None
    """This and the rest are as in `SamplerOutput`, but the logprob is 0 where no token was sampled."""

    ranks: Int[Array, "rows num_steps"] | None
    top_token_ids: Int[Array, "rows num_steps max_logprobs"] | None
    top_logprobs: Float[Array, "rows num_steps max_logprobs"] | None

    def __repr__(self) -> str:
        return summary(self)


@standard_promotion
def decode_loop(
    sampler: Sampler,
    state: SamplerState,
    step: ModelStep,
    *,
    logits: ArrayInput,
    cache: PyTree,
    num_steps: int,
    automaton: Constraint | None = None,
    nodes: ArrayInput | None = None,
    feed_ids: ArrayInput | None = None,
    cache_axes: PyTree = None,
    check_every: int | None = 1,
    max_logprobs: int | None = None,
) -> DecodeRun:
    """Decodes up to `num_steps` tokens in each row, in one program with no trip to the host.

    Each step draws a token, and runs your model on it. One call is called a window, and returns all that the
    next needs to go on. Any split into windows gives the same tokens. Call it inside your own `jit`: outside
    one, each call compiles its loop anew. `docs/decode-loop.md` is the manual.

    This model counts from 0 to 2 and starts again. It needs no cache:

    >>> import jax_sampling as js
    >>> def step(cache, token_ids):
    ...     return jax.nn.one_hot((token_ids + 1) % 3, 3), cache
    >>> sampler = js.Sampler(vocab_size=3, penalizers=(), truncations=())
    >>> state = sampler.init([js.SamplingParams(temperature=0)])
    >>> logits, cache = step(None, jnp.array([0]))
    >>> js.decode_loop(sampler, state, step, logits=logits, cache=cache, num_steps=4).token_ids.tolist()
    [[1, 2, 0, 1]]

    Args:
        state: The sampler's, from `init` or from the last window.
        step: From the cache and a token for each row, to the next logits and cache. An ended row gets id 0.
        logits: `[rows, width]`, from running the prompts through the model, or from the last window.
        cache: The model's, which goes with those logits. It can be any pytree.
        num_steps: Static: the length of the results.
        automaton: An `Automaton` that constrains the rows.
        nodes: Each row's node in the automaton. A row ends when its node is finished.
        feed_ids: `[rows, length]`, padded with -1. A row takes these, one in each step, before it samples
            again, even if it had stopped. They count for penalties and `max_tokens`, but they pass no mask,
            move no node and stop no row.
        cache_axes: The row axis of each cache array that must stand still in a row that has ended, as in
            `vmap`'s `in_axes`; None for the others. A row can only be woken by `feed_ids` if every window
            since it stopped had this.
        check_every: Static. The number of steps between checks that some row is still running, each of
            which is a collective on a mesh. None never checks.
        max_logprobs: Static. Report logprobs and ranks, with this many top entries.
    """
    check_sampler(sampler, state)
    num_steps = checks.integer("num_steps, which is static,", num_steps, 1)
    if max_logprobs is not None:
        max_logprobs = checks.integer("max_logprobs, which is static,", max_logprobs, 0)
    if feed_ids is not None and cache_axes is None and jax.tree.leaves(cache):
        raise TypeError(
            "feed_ids needs cache_axes, in this window and those before it: without that, a row that has "
            "stopped takes id 0 into its cache while it waits to be fed"
        )
    decoder = Decoder(sampler, step, ScoreRecorder(max_logprobs), automaton, cache_axes)
    logits = decoder.read_logits("logits", logits, state.num_rows)
    # Outside `jit`, the loop's own arrays are made on one device and then spread over the mesh.
    with sending(logits, nodes, feed_ids), jax.transfer_guard_device_to_device("allow"):
        feed = None
        if feed_ids is not None:
            feed = decoder.read_feed("feed_ids", feed_ids, state.num_rows)
            feed = jnp.pad(feed, ((0, 0), (0, num_steps + 1)), constant_values=-1)
        start = decoder.start(
            state, logits, cache, decoder.read_nodes(nodes, state.num_rows), feed, num_steps
        )
        steps_run, end = repeat(decoder.advance, lambda loop: loop.running, start, num_steps, check_every)
        # What is left for a row that reached `max_tokens` must not go to the next request in its slot.
        unfed = None if end.feed is None else jnp.where(end.running[:, None], end.feed[:, num_steps:-1], -1)
        status = jnp.where(state.finished & ~start.running, Status.EMPTY.value, end.status)
    record, status, nodes, unfed = decoder.for_caller((end.record, status, end.nodes, unfed))
    return DecodeRun(
        token_ids=record.token_ids,
        sampled=record.sampled,
        status=status,
        steps_run=steps_run,
        state=jax.tree.map(vary_at_most_like, end.state, state),
        logits=end.logits,
        cache=end.cache,
        nodes=nodes,
        feed_ids=unfed,
        **record.details._asdict(),
    )
