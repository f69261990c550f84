"""Attention for a batch with one sequence in each row, in which all the shapes are known while tracing."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jax_sampling_models.attention import Heads, attend_in_turn, one_token_each
from jax_sampling_models.cache import KEYS, VALUES, Entries, LayerCache

type RowEntries = Float[Array, "rows 2 kv_heads length size"]


def attend_within(
    is_token: Bool[Array, "rows length"], queries: Heads, entries: Entries
) -> tuple[Heads, Entries]:
    """Each token sees itself and the tokens before it in its row, but no padding. It is differentiable."""
    rows, length = is_token.shape
    # Padding sees itself, which keeps its softmax, and so every gradient, finite.
    visible = (jnp.tri(length, dtype=bool) & is_token[:, None]) | jnp.eye(length, dtype=bool)
    by_row = jnp.moveaxis(entries.reshape(rows, length, *entries.shape[1:]), 1, 3)
    return _attend_densely(queries, by_row, visible), entries


def attend_next(
    cache: LayerCache, positions: Int[Array, " rows"], queries: Heads, entries: Entries
) -> tuple[Heads, LayerCache]:
    """Stores one more token in each row, which sees that row up to its own position."""
    cache = store(cache, positions[:, None], entries)
    last_seen = jnp.minimum(positions, cache.shape[3] - 1)

    def at_once() -> Heads:
        visible = jnp.arange(cache.shape[3]) <= last_seen[:, None]
        # A weight of zero would not hide a stale NaN.
        live = jnp.where(visible[:, None, None, :, None], cache, 0)
        return _attend_densely(queries, lax.bitcast_convert_type(live, entries.dtype), visible[:, None])

    def in_turn() -> Heads:
        return attend_in_turn(queries, cache, entries.dtype, one_token_each(last_seen))

    return lax.platform_dependent(cpu=in_turn, default=at_once), cache


def store(cache: LayerCache, positions: Int[Array, "rows length"], entries: Entries) -> LayerCache:
    """Writes each row's entries at its positions. A position outside the cache stores nothing."""

    def store_row(row: Array, positions: Array, bits: Array) -> Array:
        return row.at[:, :, positions].set(jnp.moveaxis(bits, 0, 2), mode="drop", wrap_negative_indices=False)

    bits = lax.bitcast_convert_type(entries, cache.dtype).reshape(*positions.shape, *entries.shape[1:])
    return jax.vmap(store_row)(cache, positions, bits)


def _attend_densely(queries: Heads, entries: RowEntries, visible: Bool[Array, "rows new length"]) -> Heads:
    rows, _, num_kv_heads, _, head_size = entries.shape
    keys, values = (entries[:, part].astype(jnp.float32) for part in (KEYS, VALUES))
    grouped = queries.reshape(rows, visible.shape[1], num_kv_heads, -1, head_size) * head_size**-0.5
    scores = jnp.einsum("rqhgd,rhkd->rhgqk", grouped, keys, precision="highest")
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return jnp.einsum("rhgqk,rhkd->rqhgd", weights, values, precision="highest").reshape(queries.shape)
