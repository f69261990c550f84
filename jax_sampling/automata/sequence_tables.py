"""A set of token sequences as a prefix tree, and the device's work on it.

Nodes are numbered level by level, so each node's children lie side by side, in the order of their tokens.
Only a node with many children has a stored mask. The others' are made from their children when asked for.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int32

from jax_sampling.automata.rows import take
from jax_sampling.ops.arrays.exporting import exportable

DEAD, FINISHED, ROOT = 0, 1, 2
EVERY_TOKEN, NO_TOKEN, ONLY_EOS = 0, 1, 2

type Rows = Int32[Array, " rows"]


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SequenceTables:
    first_child: Int32[Array, " nodes+1"]
    token_ids: Int32[Array, " nodes"]
    """The token that leads to each node."""
    mask_of: Int32[Array, " nodes"]
    masks: Int32[Array, "masks words"]
    max_listed: int = dataclasses.field(metadata={"static": True})
    """A node with more children than this has them in its stored mask."""

    def sizes(self) -> tuple[int, int, int]:
        return 1, len(self.token_ids), len(self.masks)

    def start(self, indices: Rows, spent: Rows) -> Rows:
        return jnp.where(indices < 0, -1, jnp.where(indices == 0, jnp.int32(ROOT), DEAD))

    def bitmask(self, nodes: Rows) -> Int32[Array, "rows words"]:
        stored = take(self.masks, jnp.where(nodes < 0, EVERY_TOKEN, take(self.mask_of, nodes)))
        first, count = self._children(nodes)
        places = jnp.arange(self.max_listed, dtype=jnp.int32)
        is_listed = places < jnp.where((nodes >= 0) & (count <= self.max_listed), count, 0)[:, None]
        token_ids = take(self.token_ids, first[:, None] + places)
        bits = jnp.where(is_listed, 1 << (token_ids & 31), 0)
        return jax.vmap(lambda mask, words, bits: mask.at[words].add(bits))(stored, token_ids >> 5, bits)

    def is_finished(self, nodes: Rows) -> Bool[Array, " rows"]:
        return (nodes > DEAD) & (self._children(nodes)[1] == 0)

    def advance(self, nodes: Rows, token_ids: Rows) -> Rows:
        first, count = self._children(nodes)
        num_ids = self.masks.shape[1] * 32

        def halve(step: Array, child: Rows) -> Rows:
            further = child + (jnp.int32(1 << num_ids.bit_length() - 1) >> step.astype(jnp.int32))
            fits = (further < first + count) & (take(self.token_ids, further) <= token_ids)
            return jnp.where(fits, further, child)

        child = lax.fori_loop(0, num_ids.bit_length(), halve, first)
        is_child = (count > 0) & (take(self.token_ids, child) == token_ids)
        word = take(self.masks, take(self.mask_of, nodes), token_ids >> 5)
        is_eos = ((word >> (token_ids & 31)) & 1 == 1) & (token_ids < num_ids)
        moved = jnp.where(is_child, child, jnp.where(is_eos, jnp.int32(FINISHED), DEAD))
        return jnp.where((nodes >= 0) & (token_ids >= 0) & ~self.is_finished(nodes), moved, nodes)

    def _children(self, nodes: Rows) -> tuple[Rows, Rows]:
        first = take(self.first_child, nodes)
        return first, take(self.first_child, nodes + 1) - first
