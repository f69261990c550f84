"""What the kernels are given, and what they give back."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.draw.batch import Draw
from jax_sampling.ops.draw.rules import sharpness

KERNEL_TRUNCATIONS = ("min_p", "top_k", "top_p")

WIDEST = 2**20
"""A TPU keeps eight rows on the chip in float32, which takes 32 MiB at this width."""

Ref = Any
"""Pallas's handle on an array in one of a chip's memories."""

PerRow = Array
"""One number for each row in hand, in a shape that broadcasts against all of that row's arrays."""

Summarized = Literal["model", "edited"] | None
"""The logits whose `Summary` is wanted back, for logprobs."""


def convert_to_kernel_dtype(values: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
    return values if values.dtype in (jnp.bfloat16, jnp.float16) else values.astype(jnp.float32)


def compute_sharpness(temperature: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
    """Never flushed to 0, which would give a banned token a weight of NaN."""
    return jnp.maximum(sharpness(temperature), jnp.finfo(jnp.float32).smallest_normal)


class Settings(NamedTuple):
    """Each row's parameters. The TPU's kernel takes them as one table of 32-bit words."""

    sharpness: PerRow
    model_sharpness: PerRow
    """For the logprobs of the model's own logits."""

    top_k: PerRow
    top_p: PerRow
    log_min_p: PerRow
    repetition: PerRow
    frequency: PerRow
    presence: PerRow
    # Those above are floats, and those below integers.
    live: PerRow
    slot: PerRow
    """The row of the counts, or -1 to leave them unread."""

    first_key: PerRow
    second_key: PerRow
    drafts: tuple[PerRow, ...]

    def packed(self) -> Int[Array, "rows columns"]:
        return jnp.stack([lax.bitcast_convert_type(each, jnp.int32) for each in jax.tree.leaves(self)], -1)

    @classmethod
    def unpacked(cls, column: Callable[[int], PerRow], count: int) -> "Settings":
        words = [column(index) for index in range(count)]
        floats, named = cls._fields.index("live"), cls._fields.index("drafts")
        words[:floats] = [lax.bitcast_convert_type(each, jnp.float32) for each in words[:floats]]
        return cls._make([*words[:named], tuple(words[named:])])


class Wide(NamedTuple):
    """The arrays that are as wide as the vocabulary, as in `Source`. In a kernel they are references to parts
    of those, or what was loaded from them. All but the logits can be None."""

    logits: Any
    bitmask: Any
    bias: Any
    tables: Any


@dataclasses.dataclass(frozen=True)
class Task:
    vocab: Vocab
    has_slots: bool = False
    """Whether a row's counts may be in another row of the tables."""

    summarizes: Summarized = None


class Summary(NamedTuple):
    """Of each block of 128 tokens."""

    maxima: Float[Array, "..."] | Ref
    masses: Float[Array, "..."] | Ref
    """The sum of its weights, taking that of its own maximum as 1."""


class Drawn(NamedTuple):
    """All in float32, which holds any id. Only `top` means anything in a row that has no token."""

    token_id: PerRow
    top: PerRow
    kept_mass: PerRow
    cutoff: PerRow
    last_id: PerRow
    """That of the last token that is kept among those at the `cutoff`."""


class KernelResult(NamedTuple):
    draw: Draw
    support: Drawn | None
    """Present if the summary is that of the edited logits."""

    summary: Summary | None
