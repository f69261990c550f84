"""What the runner hands to the loop: a Plan before the draw, and an Edit for each sequence after it."""

import dataclasses
import hashlib
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jax_sampling import ops
from jax_sampling.ops.arrays.masks import add_bias


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """The controllers' answers for one step, by row of the logits. An array that no row needs is None.

    With drafts, `bitmask` and `bias` have an axis for the positions after the one for the rows.
    """

    keys: Sequence[Hashable | None]
    """The sequence of each row, as given to `collect`."""
    answered: frozenset[Hashable]
    """The keys whose controller has answered in time."""
    samples: Bool[np.ndarray, " rows"]
    """False where the row draws no token in this step: it splices, forks, stops, failed or is not ready."""
    draft_counts: Int32[np.ndarray, " rows"]
    """The last position of each row that has a mask. Verify the drafts up to and including that position,
    and drop any token after it: leaving a draft out for what it is would bias rejection sampling."""
    bitmask: Int32[np.ndarray, "rows *positions words"] | None
    bias: Float[np.ndarray, "rows *positions width"] | None
    temperature: Float[np.ndarray, " rows"] | None
    """NaN where the row keeps the temperature of its request."""
    max_logprobs: int | None = None
    """The most top entries that a controller asks for. Unless it is None, `resolve` needs the output."""
    entropy: bool = False
    """Whether a controller asks for the entropy."""

    def __repr__(self) -> str:
        arrays = [name for name in ("bitmask", "bias", "temperature") if getattr(self, name) is not None]
        shapes = "".join(f", {name}=<shape {getattr(self, name).shape}>" for name in arrays)
        return f"Plan({len(self.keys)} rows, {self.samples.sum()} sampling{shapes})"

    def transform_logits(
        self, logits: Float[Array, "rows *positions width"]
    ) -> Float[Array, "rows *positions width"]:
        """The logits with every mask and bias applied, in one device call. The draw takes the temperature.

        With a `Sampler`, pass it the arrays instead: that copies no logits, and keeps raw logprobs raw.
        """
        if self.bitmask is None and self.bias is None:
            return logits
        return _transform(logits, self.bitmask, self.bias)


@jax.jit
def _transform(logits: Array, bitmask: Array | None, bias: Array | None) -> Array:
    shape = logits.shape
    logits = logits.astype(jnp.float32)
    if bias is not None:
        logits = add_bias(logits, bias)
    if bitmask is not None:
        logits = ops.apply_bitmask(logits.reshape(-1, shape[-1]), bitmask.reshape(-1, bitmask.shape[-1]))
    return logits.reshape(shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Edit:
    """What to do to one sequence: remove `backtrack` tokens of its output, then append `token_ids`."""

    backtrack: int = 0
    token_ids: tuple[int, ...] = ()
    num_sampled: int = 0
    """How many of `token_ids`, from the first, were drawn in this step. The rest are forced."""
    new_attempt: bool = False
    """A token was taken back, if only the one just drawn. Raise the row's attempt, for fresh noise."""
    branches: int = 1
    """Above 1, the sequence forks: call `ControllerRunner.fork`."""
    finish_reason: str | None = None
    """`stop` or `error` if the controller ends the sequence. Call `ControllerRunner.finish` as ever."""
    error: str | None = None
    stop_strings_count: bool = True
    """False before a `Chain`'s last controller: no stop string may end or start in these tokens."""


def branch_seed(seed: int, path: Sequence[int]) -> int:
    """The seed of a new branch, from the seed before the fork and the branch's whole path.

    >>> branch_seed(7, [1, 0])
    7
    >>> branch_seed(7, [1]) == branch_seed(7, [0, 1])
    False
    """
    if path[-1] == 0:
        return seed
    digest = hashlib.blake2b(str([int(seed), *map(int, path)]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
