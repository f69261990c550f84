"""Several turns in one rollout: when a row stops, the caller's function may answer it."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jax_sampling.loops.decoder import Decoder, Loop
from jax_sampling.loops.repetition import any_row, repeat
from jax_sampling.ops.arrays.modes import callers_promotion
from jax_sampling.ops.arrays.rows import where_rows
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.draw.status import Status

type Respond = Callable[
    [Int[Array, "rows max_tokens"], Bool[Array, " rows"], Int[Array, " rows"]], Int[Array, "rows length"]
]

type Replies = Int[Array, " rows"]
"""How many replies each row has had."""


@dataclasses.dataclass(frozen=True)
class Turns:
    """A row is answered in the very step in which it stops. So it never waits, and any cache stays right."""

    decoder: Decoder
    respond: Respond
    start: Loop
    max_tokens: int

    def run(self, check_every: int | None) -> Loop:
        feed = jnp.full((self.start.state.num_rows, self.max_tokens + 1), -1, jnp.int32)
        loop = self.start._replace(feed=vary_like(self.decoder.by_row(feed), self.start.status))
        start = loop, jnp.zeros_like(loop.status)
        _, (end, _) = repeat(self._advance, lambda both: both[0].running, start, self.max_tokens, check_every)
        return end

    def _advance(self, index: Int[Array, ""], both: tuple[Loop, Replies]) -> tuple[Loop, Replies]:
        before, replies = both
        loop, following = self.decoder.advance(index, before), index + 1
        has_room = (loop.state.output_lengths < loop.state.stops.max_tokens) & (following < self.max_tokens)
        asking = before.running & loop.state.stopped & (loop.status == Status.OK.value) & has_room
        feed = lax.cond(
            any_row(asking),
            lambda: where_rows(asking, self._replies(following, loop, asking, replies), loop.feed),
            lambda: loop.feed,
        )
        loop = loop._replace(feed=feed)
        answered = asking & (loop.fed_at(following) >= 0)
        loop = loop._replace(nodes=where_rows(answered, self.start.nodes, loop.nodes))
        return self.decoder.settle(following, loop), replies + answered

    def _replies(
        self, index: Int[Array, ""], loop: Loop, asking: Bool[Array, " rows"], replies: Replies
    ) -> Int[Array, "rows max_tokens+1"]:
        """As a feed, in which each reply starts at column `index`."""
        question = self.decoder.for_caller((loop.record.token_ids, asking, replies))
        with callers_promotion():
            token_ids = self.respond(*question)
        token_ids = self.decoder.read_feed("the ids from respond", token_ids, len(asking))
        columns = self.max_tokens + 1
        padded = jnp.pad(token_ids, ((0, 0), (columns, columns)), constant_values=-1)
        return lax.dynamic_slice_in_dim(padded, columns - index, columns, 1)
