"""Layout: how logits are split over a mesh, and running per-device code on that split."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_sampling._util import checks
from jax_sampling.ops.arrays.varying import vary_like, varying_axes
from jax_sampling.ops.arrays.vocab import Vocab

type Axes = tuple[str, ...]


def _already_split() -> Axes:
    """The axes of the `shard_map` that the caller is in."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def _axes(entry: Any) -> Axes:
    """Of one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


@dataclasses.dataclass(frozen=True)
class Layout:
    """Without a mesh, nothing is split. Inside a caller's `shard_map`, rows are each device's own."""

    mesh: Any = None
    row_axes: Axes = ()
    column_axes: Axes = ()

    @classmethod
    def of(cls, sharding: NamedSharding | None) -> "Layout":
        if sharding is None:
            return cls()
        if not isinstance(sharding, NamedSharding):
            raise TypeError(f"logits_sharding must be a NamedSharding, got {sharding!r}")
        if len(sharding.spec) > 2 or PartitionSpec.UNCONSTRAINED in sharding.spec:
            raise ValueError(
                f"logits_sharding must have the spec P(row axes, vocabulary axes), got {sharding.spec}"
            )
        return cls(sharding.mesh, *map(_axes, sharding.spec))

    @classmethod
    def of_call(
        cls, logits: Any, sharding: NamedSharding | None = None, vocab_size: int | None = None
    ) -> tuple["Layout", Vocab]:
        """For a function of plain logits: their layout, unless it is given, and a device's part of them."""
        layout = cls._of_logits(logits) if sharding is None else cls.of(sharding)
        width = logits.shape[-1] * layout._size(layout._callers(layout.vocab_axes))
        size = width if vocab_size is None else checks.integer("vocab_size", vocab_size, 1, width)
        return layout, layout.vocab(size, width)

    @classmethod
    def _of_logits(cls, logits: Any) -> "Layout":
        """As far as they tell: under `jit`, only Explicit axes show."""
        if not isinstance(logits, jax.Array):
            return cls()
        sharding = jax.typeof(logits).sharding if isinstance(logits, jax.core.Tracer) else logits.sharding
        if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
            return cls()
        *leading, columns = (*sharding.spec, *[None] * logits.ndim)[: logits.ndim]
        return cls(sharding.mesh, _axes(leading[0]) if leading else (), _axes(columns))

    def _size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    @property
    def vocab_axes(self) -> Axes:
        """Empty if they make one shard, as in a stack that runs with no tensor parallelism."""
        return self.column_axes if self._size(self.column_axes) > 1 else ()

    @property
    def spans_processes(self) -> bool:
        return isinstance(self.mesh, jax.sharding.Mesh) and self.mesh.is_multi_process

    def vocab(self, size: int, width: int) -> Vocab:
        """A device's part of `size` ids in `width` columns."""
        if width % (shards := self._size(self.column_axes)):
            raise ValueError(f"the logits' width must be a multiple of its {shards} shards, got {width}")
        return Vocab(size, width // shards, self.vocab_axes)

    def caller_width(self, width: int) -> int:
        """The number of columns that the caller sees."""
        return width // self._size(self._callers(self.vocab_axes))

    def callers_rows(self, make: Callable[[int], Array], count: int) -> Array:
        """The caller's `count` rows, out of those that `make` gives for the whole batch."""
        if not (axes := self._callers(self.row_axes)):
            return make(count)
        return lax.dynamic_slice_in_dim(make(count * self._size(axes)), lax.axis_index(axes) * count, count)

    def agreed(self, tree: Any) -> Any:
        """Tells a caller's `shard_map` that results for whole rows are the same on a row's only shard."""

        def agree(values: Array) -> Array:
            axes = tuple(axis for axis in self.column_axes if axis in varying_axes(values))
            return lax.pmax(values, axes) if axes else values

        return tree if self.vocab_axes else jax.tree.map(agree, tree)

    def _callers(self, axes: Axes) -> Axes:
        return tuple(axis for axis in axes if axis in _already_split())

    def here(self) -> "Split":
        """What is left to split at this point of the caller's program."""
        if self.mesh is None:
            return Split()
        done, context = _already_split(), jax.sharding.get_abstract_mesh()
        rows, vocab, columns = (
            tuple(axis for axis in axes if axis not in done)
            for axes in (self.row_axes, self.vocab_axes, self.column_axes)
        )
        if not context.empty and context.shape_tuple != self.mesh.shape_tuple:
            raise ValueError(f"logits_sharding is on {self.mesh}, but the current mesh is {context}")
        if done and not (rows or columns):
            return Split()
        # `shard_map`, `auto_axes` and `explicit_axes` change the types of the mesh's axes.
        retyped = not context.empty and context.axis_types != self.mesh.axis_types
        return Split(context if retyped else self.mesh, rows, vocab, columns, self._size(rows))


@dataclasses.dataclass(frozen=True)
class Split:
    mesh: Any = None
    row_axes: Axes = ()
    vocab_axes: Axes = ()
    column_axes: Axes = ()
    row_shards: int = 1

    @property
    def rows(self) -> PartitionSpec:
        return PartitionSpec(self.row_axes or None)

    def wide(self, ndim: int = 2) -> PartitionSpec:
        """Rows first, if there are any, and the vocabulary last."""
        return self._wide(ndim, self.vocab_axes)

    def like_logits(self, values: Array) -> Array:
        """With the very type of the logits, axes of one device included."""
        return self.place(values, self._wide(values.ndim, self.column_axes))

    def _wide(self, ndim: int, last: Axes) -> PartitionSpec:
        return PartitionSpec(*(*self.rows, *[None] * ndim)[: ndim - 1], last or None)

    def check_rows(self, name: str, count: int) -> None:
        if count % self.row_shards:
            raise ValueError(f"{name} must be a multiple of the {self.row_shards} row shards, got {count}")

    def first_row(self, local_rows: int) -> Array | int:
        return lax.axis_index(self.row_axes) * local_rows if self.row_axes else 0

    def place(self, tree: Any, specs: Any) -> Any:
        """Moves arrays to `specs`, a prefix of their tree."""
        if self.mesh is None:
            return tree
        types = dict(zip(self.mesh.axis_names, self.mesh.axis_types, strict=True))

        def only(spec: PartitionSpec, kind: AxisType) -> NamedSharding:
            entries = (tuple(axis for axis in _axes(entry) if types[axis] == kind) or None for entry in spec)
            return NamedSharding(self.mesh, PartitionSpec(*entries))

        def move(spec: PartitionSpec, arrays: Any) -> Any:
            if AxisType.Explicit in types.values():
                arrays = jax.reshard(arrays, only(spec, AxisType.Explicit))
            if AxisType.Auto in types.values():
                arrays = lax.with_sharding_constraint(arrays, only(spec, AxisType.Auto))
            return arrays

        return jax.tree.map(move, specs, tree)

    def run(
        self,
        function: Callable[..., Any],
        in_specs: tuple[Any, ...],
        out_specs: Any,
        *arguments: Any,
        check_vma: bool = True,
    ) -> Any:
        """Calls `function` on each device's part of the arguments.

        JAX 0.11.2 crashes on an array of no elements in a `shard_map`, so others stand in at its edges.
        """
        if self.mesh is None:
            with _on_their_mesh(arguments):
                return function(*arguments)
        done = _already_split()
        stand_ins, results = _StandIns(), _StandIns()
        mapped = jax.shard_map(
            lambda *parts: results.fill(function(*stand_ins.empty(parts)), 1),
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(self.mesh.axis_names) - set(done),
            # As in the caller's `shard_map`, if there is one.
            check_vma=bool(varying_axes(lax.axis_index(done))) if done else check_vma,
        )
        mapped_results = mapped(*self.place(stand_ins.fill(arguments, self.mesh.size), in_specs))
        return results.empty(mapped_results)


def _on_their_mesh(arguments: Any) -> contextlib.AbstractContextManager[Any]:
    """Arrays that are whole on every device of an Explicit mesh mix with new ones only under that mesh."""
    if jax.sharding.get_abstract_mesh().empty:
        for array in jax.tree.leaves(arguments):
            if AxisType.Explicit in (mesh := jax.typeof(array).sharding.mesh).axis_types:
                return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


class _StandIns:
    """Gives a tree's axes of no length some, and takes it away again on the other side of a `shard_map`."""

    def fill(self, tree: Any, length: int) -> Any:
        self._shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

        def filled(leaf: Array) -> Array:
            shape = tuple(size or length for size in jnp.shape(leaf))
            return leaf if shape == jnp.shape(leaf) else vary_like(jnp.zeros(shape, leaf.dtype), leaf)

        return jax.tree.map(filled, tree)

    def empty(self, tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)

        def emptied(leaf: Array, shape: tuple[int, ...]) -> Array:
            ends = [size and own for size, own in zip(shape, leaf.shape, strict=True)]
            return lax.slice(leaf, [0] * leaf.ndim, ends) if 0 in shape else leaf

        return jax.tree.unflatten(structure, map(emptied, leaves, self._shapes))
