"""Automaton: the public face of the tables."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int32

from jax_sampling._util import checks
from jax_sampling._util.token_lookups import Tokenizer
from jax_sampling.automata import sequences as prefix_trees
from jax_sampling.automata.capacity import Capacity
from jax_sampling.automata.grammar_tables import GrammarTables
from jax_sampling.automata.rows import for_each_row
from jax_sampling.automata.sequence_tables import SequenceTables
from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.arguments import ArrayInput
from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.modes import sending, standard_promotion
from jax_sampling.ops.arrays.trees import checked_parents

_INT32_END = 2**31


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Automaton:
    """Grammars, or a set of token sequences, as a pytree of arrays. It constrains decoding on the device.

    Make one with `compile` or `from_sequences`. Each row is then at a node: an int32 that says how far its
    output has come, or -1 for no constraint. `start` gives the first nodes, `bitmask` the tokens that they
    allow, and `advance` the next ones. These are pure, and take nodes with any leading axes.
    `docs/automata.md` is the manual.

    >>> items = Automaton.from_sequences([[3, 4], [3, 5]], vocab_size=8, eos_token_ids=[0])
    >>> nodes = items.advance(items.start([0]), [3])
    >>> f"{int(items.bitmask(nodes)[0, 0]):08b}"  # After token 3, bits 4 and 5 are set.
    '00110000'
    """

    _tables: GrammarTables | SequenceTables

    @classmethod
    def compile(
        cls,
        grammars: Iterable[Any],
        tokenizer: Tokenizer,
        *,
        eos_token_ids: Iterable[int],
        stop: str | Sequence[str] | Sequence[Sequence[str]] = (),
        vocab_size: int | None = None,
        max_depth: int = 3,
        max_states: int = 30_000,
        max_masks: int = 4_096,
        capacity: Capacity | None = None,
    ) -> Self:
        """Compiles grammars for a tokenizer. What cannot be enforced on the device raises `ValueError`.

        Args:
            grammars: Each is a `Regex`, `Choice`, `JsonSchema` or `AnyJson`, `None` for free text, or a
                `Chain` of a `ThinkingBudget` and a grammar.
            eos_token_ids: The ids that are allowed where a grammar may end.
            stop: Stop strings for all grammars, or a list of them for each.
            vocab_size: The model's, if that has more ids than the tokenizer.
            max_depth: How deep a schema may nest within itself, and how deep a value that it leaves open
                may nest.
            max_states: A limit on each grammar's states.
            max_masks: A limit on each grammar's distinct sets of allowed tokens.
            capacity: Automata with the same one, tokenizer and `vocab_size` have the same shapes, so that
                one compiled program serves them all.
        """
        from jax_sampling.automata.compiler import assembly

        bounds = assembly.Bounds(max_depth, max_states, max_masks)
        tables = assembly.build(
            grammars, tokenizer, eos_token_ids, stop, vocab_size, bounds, _checked(capacity)
        )
        return cls(jax.device_put(tables))

    @classmethod
    def from_sequences(
        cls,
        sequences: Any,
        *,
        vocab_size: int,
        eos_token_ids: Iterable[int],
        capacity: Capacity | None = None,
    ) -> Self:
        """One grammar, which allows exactly these token sequences: lists, or an array padded with -1."""
        vocab_size = checks.integer("vocab_size", vocab_size, 1)
        eos_ids = checks.token_ids("eos_token_ids", eos_token_ids, vocab_size)
        return cls(prefix_trees.build(sequences, vocab_size, eos_ids, _checked(capacity)))

    @property
    def capacity(self) -> Capacity:
        """The capacity that was stated, or else the least that holds this automaton.

        Only a stated one fixes the shapes, so state it for this automaton too if another is to match it.
        """
        grammars, states, masks = self._tables.sizes()
        return Capacity(grammars=grammars, states=states, masks=masks)

    @property
    def nbytes(self) -> int:
        """The size of its arrays in bytes. On a mesh, every device holds all of them."""
        return sum(array.nbytes for array in jax.tree.leaves(self))

    def __repr__(self) -> str:
        if not all(hasattr(leaf, "shape") for leaf in jax.tree.leaves(self)):  # Such as a tree of shardings.
            return f"Automaton({type(self._tables).__name__})"
        grammars, states, masks = self._tables.sizes()
        return f"Automaton(grammars={grammars}, states={states}, masks={masks})"

    def start(self, grammar_of_each_row: ArrayInput, *, thought: ArrayInput = -1) -> Int32[Array, "*rows"]:
        """The first nodes, from indices into the list of grammars, or -1 for no constraint.

        Where a prompt leaves a thinking block open, `thought` is the number of tokens in it so far. With -1,
        the opening marker is forced first.
        """
        indices = arguments.indices("grammar_of_each_row", grammar_of_each_row, self._tables.sizes()[0])
        spent = arguments.indices("thought", thought, _INT32_END, (), indices.shape)
        with sending(grammar_of_each_row, thought):
            spent = (np if isinstance(spent, np.ndarray) else jnp).broadcast_to(spent, indices.shape)
            return for_each_row(type(self._tables).start, self._tables, indices, spent)

    def bitmask(self, nodes: ArrayInput) -> Int32[Array, "*rows words"]:
        """The tokens that may come next: only EOS once finished, and none after one that was not allowed."""
        return for_each_row(type(self._tables).bitmask, self._tables, _nodes(nodes))

    def advance(self, nodes: ArrayInput, token_ids: ArrayInput) -> Int32[Array, "*rows"]:
        """The nodes after one token each. A token id of -1, or a finished row, leaves the node as it is."""
        nodes = _nodes(nodes)
        token_ids = arguments.indices("token_ids", token_ids, _INT32_END, nodes.shape)
        return for_each_row(type(self._tables).advance, self._tables, nodes, token_ids)

    def is_finished(self, nodes: ArrayInput) -> Bool[Array, "*rows"]:
        """Whether the output is over: nothing can follow, or a stop string or an EOS token was written."""
        return for_each_row(type(self._tables).is_finished, self._tables, _nodes(nodes))

    def walk(
        self, nodes: ArrayInput, token_ids: ArrayInput, parents: ArrayInput | None = None
    ) -> Int32[Array, "*rows positions"]:
        """The nodes before and after each of `[..., k]` tokens, as `[..., k + 1]`.

        For `Sampler.verify`, the masks are `bitmask(walk(nodes, draft_ids))`, and the nodes to go on from
        are `walk(nodes, out.token_ids)[:, -1]`. With `parents`, the tokens are a tree, as for `verify`.
        """
        nodes = _nodes(nodes)
        token_ids = arguments.indices("token_ids", token_ids, _INT32_END, (*nodes.shape, "k"))
        if parents is None:
            return _walk(self, nodes, token_ids)
        parents = checked_parents(parents, token_ids)
        with sending(nodes, token_ids, parents):
            return _walk_tree(self, nodes, token_ids, parents)


@jax.jit
@standard_promotion
def _walk(automaton: Automaton, nodes: Array, token_ids: Array) -> Array:
    def step(nodes: Array, token_ids: Array) -> tuple[Array, Array]:
        return automaton.advance(nodes, token_ids), nodes

    nodes = nodes + token_ids[..., :0].sum(axis=-1, dtype=jnp.int32)  # A loop's carry keeps its sharding.
    last, earlier = lax.scan(step, nodes, jnp.moveaxis(token_ids, -1, 0))
    return jnp.concatenate([jnp.moveaxis(earlier, 0, -1), last[..., None]], axis=-1)


@jax.jit
@standard_promotion
def _walk_tree(automaton: Automaton, nodes: Array, token_ids: Array, parents: Array) -> Array:
    places = jnp.arange(token_ids.shape[-1] + 1, dtype=jnp.int32).reshape(*[1] * nodes.ndim, -1)

    def step(walked: Array, draft: tuple[Array, Array, Array]) -> tuple[Array, None]:
        place, token_ids, parents = draft
        origins = jnp.where(places == parents[..., None] + 1, walked, -1).max(-1)
        return jnp.where(places == place, automaton.advance(origins, token_ids)[..., None], walked), None

    nodes = nodes + (token_ids + parents)[..., :0].sum(axis=-1, dtype=jnp.int32)  # As in `_walk`.
    drafts = places.ravel()[1:], jnp.moveaxis(token_ids, -1, 0), jnp.moveaxis(parents, -1, 0)
    return lax.scan(step, nodes[..., None] + jnp.zeros_like(places), drafts)[0]


def _nodes(nodes: ArrayInput) -> Any:
    return arguments.indices("nodes", nodes, _INT32_END)


def _checked(capacity: Capacity | None) -> Capacity | None:
    if not isinstance(capacity, Capacity | None):
        raise TypeError(f"capacity must be a jax_sampling.automata.Capacity or None, got {capacity!r:.100}")
    return capacity
