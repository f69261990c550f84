"""`token_logprobs`: the logprobs of given tokens under plain logits."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jaxtyping import Float, Int

from jax_sampling._util import checks
from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.arguments import ArrayInput
from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.masks import as_given
from jax_sampling.ops.arrays.modes import sending, standard_promotion
from jax_sampling.ops.arrays.order import comes_before
from jax_sampling.ops.arrays.sharding import Layout
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.interface import Backend
from jax_sampling.ops.backends.registry import on_backend
from jax_sampling.ops.draw.logprobs import Asked, Report, model_logits
from jax_sampling.ops.draw.rules import GREEDY_BELOW
from jax_sampling.params.truncations import TEMPERATURE


@exportable
class Logprobs(NamedTuple):
    """Without a token, the logprob is -inf and the rank 0. Top entries with no mass have id -1."""

    logprobs: Float[Array, "*ids"]
    ranks: Int[Array, "*ids"]
    top_token_ids: Int[Array, "*rows n"]
    top_logprobs: Float[Array, "*rows n"]


def token_logprobs(
    logits: ArrayInput,
    token_ids: ArrayInput,
    max_logprobs: int = 0,
    vocab_size: int | None = None,
    *,
    temperature: ArrayInput | None = None,
) -> Logprobs:
    """The `logprobs`, `ranks`, `top_token_ids` and `top_logprobs` of given tokens. -1 is no token.

    `logits` is `[..., width]`, and `token_ids` is `[...]`, or `[..., m]` for several ids in each row. The
    `temperature` is a scalar or `[...]`, and 0 counts as 1, as in a greedy row's report. One that is out of
    range, and could not be refused because it was on a device, gives logprobs of NaN.

    >>> token_logprobs(jnp.array([[2.0, 0.0]]), [1]).ranks.tolist()
    [2]
    >>> both = token_logprobs(jnp.array([2.0, 0.0]), [0, 1], temperature=2)
    >>> [round(logprob, 3) for logprob in both.logprobs.tolist()]
    [-0.313, -1.313]
    """
    logits = arguments.logits(logits)
    leading = logits.shape[:-1]
    layout, vocab = Layout.of_call(logits, vocab_size=vocab_size)
    token_ids = arguments.indices("token_ids", token_ids, vocab.size, leading, (*leading, "m"))
    max_logprobs = checks.integer("max_logprobs", max_logprobs, 0)
    if temperature is not None:
        temperature = arguments.per_row(TEMPERATURE, temperature, leading)
    with sending(logits, token_ids, temperature):
        return _token_logprobs(logits, token_ids, temperature, max_logprobs, layout, vocab)


@partial(jax.jit, static_argnums=(3, 4, 5))
@standard_promotion
def _token_logprobs(
    logits: Array,
    token_ids: Array,
    temperature: Array | None,
    max_logprobs: int,
    layout: Layout,
    vocab: Vocab,
) -> Logprobs:
    split = layout.here()

    def on_device(logits: Array, token_ids: Array, temperature: Array | None) -> Logprobs:
        leading, shape = logits.shape[:-1], token_ids.shape
        num_rows, is_several = math.prod(leading), token_ids.ndim == logits.ndim
        given = jnp.broadcast_to(1 if temperature is None else temperature, leading).astype(jnp.float32)
        rows = (
            as_given(logits).reshape(num_rows, logits.shape[-1]),
            token_ids.reshape(num_rows, *shape[len(leading) :]),
        )
        scale = jnp.where(TEMPERATURE.range.holds(given), jnp.where(given < GREEDY_BELOW, 1, given), jnp.nan)
        arrays = (*rows, lax.stop_gradient(scale).reshape(num_rows))
        arrays = vary_like(arrays, arrays, but=vocab.axes)
        score = partial(_of_several if is_several else _of_one, max_logprobs)
        flat = (
            on_backend("auto", vocab, split.row_axes, score, *arrays) if num_rows else _of_none(max_logprobs)
        )
        shapes = Logprobs(shape, shape, *[(*leading, max_logprobs)] * 2)  # type: ignore[arg-type]
        return Logprobs(*map(jnp.reshape, flat, shapes))

    rows = split.rows if logits.ndim > 1 else PartitionSpec()
    specs = (
        split.wide(logits.ndim),
        rows,
        rows if temperature is not None and temperature.ndim else PartitionSpec(),
    )
    if not logits.size:
        return on_device(logits, token_ids, temperature)
    return split.run(on_device, specs, rows, logits, token_ids, temperature)


def _of_one(
    max_logprobs: int,
    backend: Backend,
    logits: Float[Array, "rows width"],
    token_ids: Int[Array, " rows"],
    temperature: Float[Array, " rows"],
) -> Logprobs:
    return Logprobs(*backend.model_logprobs(logits, temperature, token_ids, Asked(max_logprobs))[:4])


def _of_several(
    max_logprobs: int,
    backend: Backend,
    logits: Float[Array, "rows width"],
    token_ids: Int[Array, "rows m"],
    temperature: Float[Array, " rows"],
) -> Logprobs:
    """The logprobs share their passes. Each id's rank takes one of its own, if the caller uses the ranks."""
    vocab = backend.vocab
    is_token = (token_ids >= 0) & (token_ids < vocab.size)
    any_token = jnp.where(is_token, token_ids, -1).max(-1, initial=-1)
    report = backend.model_logprobs(logits, temperature, any_token, Asked(max_logprobs, token_ids))
    assert report.named_logprobs is not None

    def num_before(ids: Int[Array, " rows"]) -> Array:
        own = model_logits(lax.stop_gradient(logits), vocab.ids, vocab)
        before = comes_before(own, vocab.ids, vocab.take(own, ids[:, None], -jnp.inf), ids[:, None])
        return vocab.sum_shards(before.sum(-1, dtype=jnp.int32))

    ranks = jnp.where(is_token & (report.ranks > 0)[:, None], lax.map(num_before, token_ids.T).T + 1, 0)
    return Logprobs(report.named_logprobs, ranks, report.top_token_ids, report.top_logprobs)


def _of_none(max_logprobs: int) -> Logprobs:
    return Logprobs(*Report.none(0, Asked(max_logprobs))[:4])
