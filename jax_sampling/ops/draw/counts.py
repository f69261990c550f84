"""The repetition, frequency and presence penalties as arrays, which a back end applies as it reads."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, Integer, UInt16

from jax_sampling.ops.arrays.masks import stay_finite


class Counts(NamedTuple):
    strengths: Float[Array, "slots n"]
    """The repetition, frequency and presence penalties come first."""

    tables: UInt16[Array, "slots width"]
    """Twice each token's count in the output, plus 1 if it is in the prompt."""

    wanted: Bool[Array, " rows"]
    """The rows that are to be penalized from these arrays. Others have an empty table, or a `RowEdit`."""


class CountFlags(NamedTuple):
    """The flags in a sampler's state, if the count penalties are its only penalizer."""

    active: Bool[Array, "slots 1"]
    saturated: Bool[Array, " slots"]


def has_overflowed(strengths: Sequence[Array], saturated: Bool[Array, "*rows"]) -> Bool[Array, "*rows"]:
    """Only the frequency penalty needs exact counts. The other two ask whether a count is 0."""
    return saturated & (strengths[1] != 0)


def penalize(
    strengths: Sequence[Array], table: Integer[Array, "*tokens"], logits: Float[Array, "*tokens"]
) -> Float[Array, "*tokens"]:
    """Each of the strengths broadcasts against the logits."""
    repetition, frequency, presence, *_ = strengths
    count = (table >> 1).astype(jnp.float32)
    penalized = jnp.where(logits > 0, logits / repetition, logits * repetition)
    penalized = penalized - frequency * count - jnp.where(count > 0, presence, 0)
    return jnp.where(table > 0, stay_finite(penalized, logits), logits)


def with_drafts(
    table: Integer[Array, "*tokens"], token_ids: Int[Array, "..."], drafts: Sequence[Array]
) -> Integer[Array, "*tokens"]:
    """As if they had been appended. The ids, and each of the drafts, broadcast against the table."""
    for draft in drafts:
        table += 2 * (token_ids == draft).astype(table.dtype)
    return table
