"""Whole rollouts in one program: `n` samples for each prompt, over one turn or several."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from jax_sampling._util import checks
from jax_sampling.loops import caches
from jax_sampling.loops.decoder import Constraint, Decoder, ModelStep, check_sampler
from jax_sampling.loops.repetition import repeat
from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.arguments import ArrayInput
from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.modes import standard_promotion
from jax_sampling.ops.arrays.sharding import Layout
from jax_sampling.ops.draw.noise import make_seeds
from jax_sampling.ops.draw.status import Status
from jax_sampling.rl.kept_sets import KeptSets
from jax_sampling.rl.recorders import KeptRecorder, LogprobRecorder
from jax_sampling.rl.turns import Respond, Turns
from jax_sampling.sampler.sampler import Sampler
from jax_sampling.sampler.state import SamplerState


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rollouts:
    """What `rollout` returns. Row `prompt * n + i` is sample i of a prompt."""

    token_ids: Int[Array, "rows max_tokens"]
    """Ending with the EOS or stop id, if one came, and padded with -1."""

    logprobs: Float[Array, "rows max_tokens"]
    """The old logprobs of a trainer's importance ratios. 0 in the padding and in replies."""

    kept: KeptSets | None
    """With `max_kept`, the set that each token was drawn from. Give it to `trainer_logprobs`."""
    stopped: Bool[Array, " rows"]
    """Whether the row ended with EOS, a stop id or the end of its automaton."""

    status: Int[Array, " rows"]
    """`OK`, or why the row ended early."""

    seeds: UInt32[Array, "rows 2"]
    """Each row's seed. `seeds_to_ints` gives the numbers that `SamplingParams.seed` takes."""
    sampled: Bool[Array, "rows max_tokens"] | None = None
    """`mask` without the replies: the tokens to train on. `rollout` always gives it."""

    drawn_logprobs: Float[Array, "rows max_tokens"] | None = None
    """What each token was really drawn with, after every mask, penalty and truncation. It is 0 where there
    was no choice: in a greedy row, in replies and in the padding. `rollout` always gives it."""

    @property
    def mask(self) -> Bool[Array, "rows max_tokens"]:
        """True at each token, and false in the padding."""
        return _are_tokens(self.token_ids)

    @property
    def lengths(self) -> Int[Array, " rows"]:
        """How many tokens each row has, replies included."""
        return self.mask.sum(-1)


@partial(jax.jit, inline=jax.Inline.JAX_EARLY)  # Outside `jit`, the 0 would be a transfer.
def _are_tokens(token_ids: Int[Array, "*positions"]) -> Bool[Array, "*positions"]:
    return token_ids >= 0


@standard_promotion
def rollout(
    sampler: Sampler,
    state: SamplerState,
    step: ModelStep,
    *,
    key: PRNGKeyArray,
    prompt_ids: Int[Array, "prompts length"],
    logits: Float[Array, "prompts width"],
    cache: PyTree,
    max_tokens: int,
    n: int = 1,
    max_kept: int | None = None,
    cache_axes: PyTree = 0,
    automaton: Constraint | None = None,
    nodes: ArrayInput | None = None,
    respond: Respond | None = None,
    check_every: int | None = 1,
) -> Rollouts:
    """Generates `n` samples for each prompt, with the logprobs that a trainer needs, in one `while_loop`.

    Call it inside your own `jit`. `docs/rl.md` is the manual. This model counts up to its EOS, which is 2:

    >>> import jax_sampling as js
    >>> def step(cache, token_ids):
    ...     return 100 * jax.nn.one_hot(token_ids + 1, 3), cache
    >>> sampler = js.Sampler(vocab_size=3, eos_token_ids=[2], penalizers=(), truncations=())
    >>> state, prompt_ids = sampler.init([js.SamplingParams()]), jnp.array([[0]])
    >>> logits, cache = step(None, prompt_ids[:, -1])
    >>> prefilled = {"prompt_ids": prompt_ids, "logits": logits, "cache": cache}
    >>> out = js.rl.rollout(sampler, state, step, key=jax.random.key(0), max_tokens=3, n=2, **prefilled)
    >>> out.token_ids.tolist()
    [[1, 2, -1], [1, 2, -1]]

    Args:
        state: One row for each prompt, which gives its parameters. The rows are restarted.
        step: From the cache and a token for each row, to the next logits and cache. An ended row gets id 0.
        key: Gives the seeds. They are consecutive over all rows, so no two prompts share one, and a prompt's
            samples are those that `Engine` gives for `n` and the first of them.
        prompt_ids: Padded with -1. The penalties need them.
        logits: From running the prompts through the model. They are copied for each sample.
        cache: The model's after the prompts. It is copied for each sample too.
        max_tokens: Static: the length of the results. A row's own `max_tokens` can end it sooner.
        n: Static. The number of samples for each prompt.
        max_kept: Static. Also return each position's kept set, of up to this size, and report the logprobs
            that `trainer_logprobs` and `kept_logprobs` reproduce. Without it, they follow the sampler's
            `logprobs_mode`, and a trainer knows nothing of masks, penalties or truncation.
        cache_axes: The row axis of the cache's arrays, as in `vmap`'s `in_axes`; None where there is none.
        automaton: An `Automaton` that constrains each turn.
        nodes: The node at which each prompt's turns start.
        respond: Gives a row that stops another turn. It is traced as `respond(token_ids, asking, replies)`,
            with the outputs so far, which rows have just stopped, and how many replies each has had. It
            returns `[rows, length]` ids to feed those rows, padded with -1. A row that gets none ends.
        check_every: As for `decode_loop`.
    """
    n, max_tokens = checks.integer("n", n, 1), checks.integer("max_tokens", max_tokens, 1)
    max_kept = None if max_kept is None else checks.integer("max_kept", max_kept, 1)
    check_sampler(sampler, state)
    if not (respond is None or callable(respond)):
        raise TypeError(f"respond must be a function of token_ids, asking and replies, got {respond!r:.100}")
    recorder = LogprobRecorder() if max_kept is None else KeptRecorder(max_kept, sampler.vocab_size)
    decoder = Decoder(sampler, step, recorder, automaton)
    num_prompts, num_rows = state.num_rows, state.num_rows * n
    prompt_ids = arguments.indices("prompt_ids", prompt_ids, sampler.vocab_size, (num_prompts, "length"))
    logits, nodes = decoder.read_logits("logits", logits, num_prompts), decoder.read_nodes(nodes, num_prompts)

    all_seeds = partial(_consecutive, make_seeds(key, 1)[0])
    seeds = decoder.by_row(Layout.of(sampler.logits_sharding).callers_rows(all_seeds, num_rows))
    state = sampler.filter(state, jnp.arange(num_rows) // n)
    state = sampler.restart(state, caches.repeat_rows(prompt_ids, n), seeds)
    logits, nodes = jax.tree.map(lambda rows: caches.repeat_rows(rows, n), (logits, nodes))
    # With one sample nothing is copied, so the cache's arrays need no row axis.
    cache = caches.repeat_cache(cache, cache_axes, num_prompts, n) if n > 1 else cache
    start = decoder.start(state, logits, cache, nodes, None, max_tokens)
    if respond is None:
        _, end = repeat(decoder.advance, lambda loop: loop.running, start, max_tokens, check_every)
    else:
        end = Turns(decoder, respond, start, max_tokens).run(check_every)

    rollouts = Rollouts(
        token_ids=end.record.token_ids,
        logprobs=end.record.details.logprobs,
        kept=end.record.details.kept,
        stopped=end.state.stopped & (end.status == Status.OK.value),
        status=end.status,
        seeds=seeds,
        sampled=end.record.sampled,
        drawn_logprobs=end.record.details.drawn_logprobs,
    )
    return decoder.for_caller(rollouts)


def _consecutive(first: UInt32[Array, " 2"], count: int) -> UInt32[Array, "count 2"]:
    low = first[1] + jnp.arange(count, dtype=jnp.uint32)
    return jnp.stack([first[0] + (low < first[1]), low], -1)
