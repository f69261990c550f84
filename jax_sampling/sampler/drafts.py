"""The two shapes that a row's drafts can have, a chain and a tree. They have the same methods.

Position 0 follows the last real token, and position j + 1 follows draft j.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, Shaped

from jax_sampling.ops.arrays.rows import where_rows
from jax_sampling.sampler.reporting import no_output
from jax_sampling.sampler.state import SamplerOutput

type MayGoOn = Callable[[Int[Array, "rows k"], Int[Array, "rows k"]], Bool[Array, "rows k"]]
"""From drafts and their depths, to whether the row would be unfinished after each."""


class Pasts(NamedTuple):
    """What leads up to each position of each row."""

    drafts: Int[Array, "positions depth"]
    """In order, padded with -1."""

    depths: Int[Array, " positions"]
    reachable: Bool[Array, " positions"]


class DraftChain(NamedTuple):
    token_ids: Int[Array, "rows k"]

    def pasts(self, positions: int, vocab_size: int) -> Pasts:
        depths = jnp.tile(jnp.arange(positions, dtype=jnp.int32), len(self.token_ids))
        before = jnp.arange(self.token_ids.shape[-1]) < depths[:, None]
        drafts = jnp.repeat(self.token_ids, positions, axis=0)
        drafts = jnp.where(before & (drafts < vocab_size), drafts, -1)
        return Pasts(drafts, depths, ((drafts >= 0) | ~before).all(-1))

    def follow(self, output: SamplerOutput, may_go_on: MayGoOn) -> SamplerOutput:
        """From a draw at every position, to those that plain decoding would have made."""
        drafts = self.token_ids
        depths = jnp.arange(1, drafts.shape[1] + 1, dtype=jnp.int32)[None]
        matches = (output.token_ids[:, :-1] == drafts) & (drafts >= 0) & may_go_on(drafts, depths)
        reached = jnp.pad(jnp.cumsum(~matches, -1), ((0, 0), (1, 0))) == 0
        return where_rows(reached, output, no_output(output))


class DraftTree(NamedTuple):
    token_ids: Int[Array, "rows k"]
    origins: Int[Array, "rows k"]
    """The position that each draft follows."""

    paths: Int[Array, "rows k+1 depth"]
    """The drafts that lead to each position, by index and in order. Padded with -1."""

    rooted: Bool[Array, "rows k+1"]
    """Whether that path starts at the last real token."""

    @classmethod
    def of(
        cls, token_ids: Int[Array, "rows k"], parents: Int[Array, "rows k"], max_depth: int
    ) -> "DraftTree":
        """A draft whose parent does not come before it is padding, and so is one beyond `max_depth`."""
        own = jnp.arange(token_ids.shape[1], dtype=jnp.int32)[None]
        is_sound = (parents >= -1) & (parents < own)
        origins = jnp.where(is_sound, parents + 1, 0)
        above = _with_root(origins, 0)

        def climb(positions: Array, _: None) -> tuple[Array, Array]:
            return jnp.take_along_axis(above, positions, 1), positions

        start = jnp.zeros_like(above) + _with_root(own + 1, 0)
        ends, upwards = lax.scan(climb, start, length=max_depth)
        upwards = jnp.moveaxis(upwards, 0, -1)
        places = (upwards > 0).sum(-1, keepdims=True) - 1 - jnp.arange(max_depth)[None, None]
        paths = jnp.where(places >= 0, jnp.take_along_axis(upwards, jnp.maximum(places, 0), -1), 0) - 1
        return cls(jnp.where(is_sound, token_ids, -1), origins, paths, ends == 0)

    def pasts(self, positions: int, vocab_size: int) -> Pasts:
        token_ids = jnp.where(self.token_ids < vocab_size, self.token_ids, -1)
        pasts = Pasts(self._along_paths(token_ids, -1), self._depths, self._all_along(token_ids >= 0))
        return jax.tree.map(lambda values: lax.collapse(values, 0, 2), pasts)

    def follow(self, output: SamplerOutput, may_go_on: MayGoOn) -> SamplerOutput:
        """Where siblings hold the same token, it takes the way that goes furthest."""
        drafts, depths = self.token_ids, self._depths
        drawn = jnp.take_along_axis(output.token_ids, self.origins, 1)
        matches = (drawn == drafts) & (drafts >= 0) & may_go_on(drafts, depths[:, 1:])
        last = jnp.where(self._all_along(matches), depths, 0).argmax(-1)
        path = jnp.take_along_axis(self.paths, last[:, None, None], 1)[:, 0]
        nodes = jnp.pad(path, ((0, 0), (0, depths.shape[1] - path.shape[1])), constant_values=-1)
        positions = _with_root(nodes[:, :-1] + 1, 0)
        on_path = jax.vmap(lambda row, own: jax.tree.map(lambda values: values[own], row))(output, positions)
        output = where_rows(_with_root(nodes[:, :-1] >= 0, True), on_path, no_output(output))
        return dataclasses.replace(output, accepted_nodes=nodes)

    @property
    def _depths(self) -> Int[Array, "rows k+1"]:
        return (self.paths >= 0).sum(-1, dtype=jnp.int32)

    def _along_paths(self, values: Shaped[Array, "rows k"], fill: int) -> Shaped[Array, "rows k+1 depth"]:
        return jax.vmap(lambda row, paths: row[paths + 1])(_with_root(values, fill), self.paths)

    def _all_along(self, flags: Bool[Array, "rows k"]) -> Bool[Array, "rows k+1"]:
        return self.rooted & self._along_paths(flags, True).all(-1)


def _with_root(values: Shaped[Array, "rows k"], fill: int) -> Shaped[Array, "rows k+1"]:
    return jnp.pad(values, ((0, 0), (1, 0)), constant_values=fill)
