"""The first tokens of each row, by narrowing twice: to the best blocks, and to the best runs within those.

However the tokens are grouped, the first n lie in the n groups whose own first tokens come first. So no sort
needs to take more than a sixteenth of the best blocks.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.vocab import BLOCK, ids_in_blocks
from jax_sampling.ops.backends.xla.reader import Reader
from jax_sampling.ops.draw.shortlist import Shortlist, first_k

RUN = 8
"""Consecutive tokens."""

FEW = 1_024
"""So many values are sorted at once. It only affects speed."""


def first_tokens(reader: Reader, maxima: Float[Array, "rows blocks"], count: int) -> Shortlist:
    """The first `count`, or all if there are fewer."""
    vocab, num_rows = reader.worker.vocab, len(maxima)
    block_ids = first_k(maxima, count)[1] if count > 1 else lax.argmax(maxima, 1, jnp.int32)[:, None]
    logits: Array = reader.take(block_ids)
    if block_ids.shape[1] * BLOCK > FEW:
        logits, columns = _best_runs(logits, block_ids, count)
    else:
        logits, columns = logits.reshape(num_rows, -1), ids_in_blocks(block_ids)
    listed = Shortlist(*_in_order(count, logits, vocab.first_id + columns))
    return Shortlist(*_in_order(count, *map(vocab.join_shards, listed))) if vocab.axes else listed


def _best_runs(logits: Float[Array, "rows n 128"], block_ids: Int[Array, "rows n"], count: int) -> Shortlist:
    def flat(values: Array) -> Array:
        return values.reshape(len(logits), -1)

    maxima = flat(_in_runs(lax.stop_gradient(logits)).max(-1))
    starts = _spaced(block_ids * BLOCK, BLOCK // RUN, RUN)
    _, starts, places = _in_order(count, maxima, starts, lax.broadcasted_iota(jnp.int32, starts.shape, 1))
    runs = lax.platform_dependent(logits, places, tpu=_take_runs_by_block, default=_take_runs)
    return Shortlist(flat(runs), _spaced(starts, RUN, 1))


def _spaced(starts: Int[Array, "rows n"], count: int, step: int) -> Int[Array, "rows n*{count}"]:
    """`count` ids from each start. The sum comes last, since a GPU copies a reshaped array to sort it."""
    repeated = jnp.repeat(starts, count, -1)
    return repeated + lax.broadcasted_iota(jnp.int32, repeated.shape, 1) % count * step


def _in_runs(logits: Float[Array, "rows n 128"]) -> Float[Array, "rows n 16 8"]:
    return logits.reshape(*logits.shape[:2], -1, RUN)


def _take_runs(logits: Float[Array, "rows n 128"], places: Int[Array, "rows k"]) -> Float[Array, "rows k 8"]:
    runs = logits.reshape(len(logits), -1, RUN)
    return jnp.take_along_axis(runs, places[..., None], 1, mode="promise_in_bounds")


def _take_runs_by_block(
    logits: Float[Array, "rows n 128"], places: Int[Array, "rows k"]
) -> Float[Array, "rows k 8"]:
    """The same. To gather runs, a TPU would first pad each to the 128 lanes of a register."""
    block, run = jnp.divmod(places, BLOCK // RUN)
    runs = _in_runs(jnp.take_along_axis(logits, block[..., None], 1, mode="promise_in_bounds"))
    return keep(runs, jnp.arange(BLOCK // RUN)[:, None] == run[..., None, None]).max(2)


def _in_order(
    count: int, values: Float[Array, "rows n"], ids: Int[Array, "rows n"], *others: Int[Array, "rows n"]
) -> list[Array]:
    """The first `count` of each array, by highest value and then by lowest id."""
    if count == 1:  # The ids rise with the place here, and a reduction is far quicker than a sort.
        place = lax.argmax(values, 1, jnp.int32)[:, None]
        return [
            jnp.take_along_axis(each, place, 1, mode="promise_in_bounds") for each in (values, ids, *others)
        ]
    lowered, *rest = lax.sort([-values, ids, *others], num_keys=2, is_stable=False)
    return [each[:, :count] for each in (-lowered, *rest)]
