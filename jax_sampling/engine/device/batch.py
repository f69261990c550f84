"""The sampler's state for the running sequences, which join it by merge and leave it by filter."""

import dataclasses
import functools
import itertools
from collections import abc

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Int32

from jax_sampling.engine.device.running_state import RunningState
from jax_sampling.engine.requests.sequence import Phase, Sequence
from jax_sampling.engine.shapes import Shapes
from jax_sampling.sampler import Sampler, SamplerState

type Rows = list[Sequence | None]
"""For each row of the state and the logits, the sequence that samples there in this step."""

_GROUP = 4
"""Sequences join this many at a time, since building a row costs about as much as copying the state."""

MOST_UPDATES = 16
"""A row that is further behind its sequence than this is rebuilt."""


@dataclasses.dataclass(slots=True)
class _Member:
    """What a row of the state has taken in of its sequence."""

    sequence: Sequence
    attempt: int
    length: int

    @property
    def can_stay(self) -> bool:
        sequence = self.sequence
        return (
            sequence.phase is Phase.ACTIVE
            and sequence.slot is not None
            and sequence.attempt == self.attempt
            and len(sequence.token_ids) - self.length <= MOST_UPDATES
        )

    def take_news(self) -> list[int]:
        news = self.sequence.token_ids[self.length :]
        self.length += len(news)
        return news


class RunningBatch:
    """Follows the sequences: a row takes in new tokens, and is rebuilt after any other change."""

    def __init__(self, sampler: Sampler, shapes: Shapes) -> None:
        self._sampler, self._shapes = sampler, shapes
        self._members: list[_Member] = []
        self._running: RunningState | None = None
        self._placement: Sharding | None = None

    @property
    def running(self) -> RunningState:
        assert self._running is not None, "nothing has been arranged"
        return self._running

    def empty_state(self, num_rows: int) -> SamplerState:
        return self._init([], num_rows)

    def arrange(self, sampled: abc.Collection[Sequence]) -> Rows:
        """Brings the state up to date, with a row for each of these. Others that are running keep theirs."""
        if not sampled:
            return []
        staying = [row for row, member in enumerate(self._members) if member.can_stay]
        seated = {self._members[row].sequence for row in staying}
        joining = [sequence for sequence in sampled if sequence not in seated]
        if joining or len(staying) < len(self._members):
            self._running = RunningState(self._sampler, self._regroup(staying, joining))
            self._members = [self._members[row] for row in staying]
            self._members += [_Member(s, s.attempt, len(s.token_ids)) for s in joining]

        self._append([member.take_news() for member in self._members])
        rows: Rows = [member.sequence if member.sequence in sampled else None for member in self._members]
        return rows + [None] * (self._shapes.rows(len(rows)) - len(rows))

    def stay_beside(self, logits: Array) -> None:
        """Keeps the state on the devices that the logits are committed to, if they are.

        A draw would move it there a part at a time, and JAX would compile the draw anew for each mixture.
        """
        placement = _replicated_like(logits)
        if placement is not None and placement != self._placement:
            self._placement = placement
            if self._running is not None:
                self._running = RunningState(self._sampler, self._placed(self._running.read()))

    def catch_up(self) -> None:
        """Takes in the tokens that have come since `arrange`, and moves no row."""
        self._append([member.take_news() if member.can_stay else [] for member in self._members])

    def release(self) -> None:
        self._members, self._running, self._placement = [], None, None

    def compile(self, num_rows: int) -> SamplerState:
        """Runs every way into a state of this size, and returns an empty one."""
        nobody = _padded([], num_rows)
        for old_rows in self._shapes.row_buckets:
            state = self._sampler.filter(self._placed(self.empty_state(old_rows)), nobody)
        for new_rows in (1, _GROUP) if num_rows > 1 else ():
            state = _join(self._sampler, state, self.empty_state(new_rows), nobody)
        return self._sampler.update(state, nobody, donate=True)

    def _append(self, news: list[list[int]]) -> None:
        for token_ids in itertools.zip_longest(*news, fillvalue=-1):
            self.running.append(_padded(list(token_ids), self._shapes.rows(len(news))))

    def _regroup(self, staying: list[int], joining: list[Sequence]) -> SamplerState:
        num_rows = self._shapes.rows(len(staying) + len(joining))
        if not staying:
            return self._placed(self._init(joining, num_rows))
        state = self.running.read()
        # Resizing and joining are kept apart, or there would be a program for each triple of sizes.
        if not joining or state.num_rows != num_rows:
            state = self._sampler.filter(state, _padded(staying, num_rows))
            staying = list(range(len(staying)))
        for start in range(0, len(joining), _GROUP):
            group = joining[start : start + _GROUP]
            newcomers = self._init(group, 1 if len(group) == 1 else _GROUP)
            keep = [*staying, *range(num_rows, num_rows + len(group))]
            state = _join(self._sampler, state, newcomers, _padded(keep, num_rows))
            staying = list(range(len(keep)))
        return state

    def _placed(self, state: SamplerState) -> SamplerState:
        return state if self._placement is None else jax.device_put(state, self._placement)

    def _init(self, sequences: list[Sequence], num_rows: int) -> SamplerState:
        return self._sampler.init(
            [sequence.params for sequence in sequences],
            [sequence.token_ids[: sequence.prompt_length] for sequence in sequences],
            output_ids=[sequence.token_ids[sequence.prompt_length :] for sequence in sequences],
            num_rows=num_rows,
            attempts=[sequence.attempt for sequence in sequences],
        )


@functools.partial(jax.jit, static_argnums=0)
def _join(
    sampler: Sampler, state: SamplerState, newcomers: SamplerState, keep: Int32[np.ndarray, " rows"]
) -> SamplerState:
    return sampler.filter(sampler.merge(state, newcomers), keep)


def _replicated_like(logits: Array) -> Sharding | None:
    if not (isinstance(logits, Array) and logits.committed and logits.is_fully_addressable):
        return None
    sharding = logits.sharding
    return sharding.update(spec=PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding


def _padded(values: list[int], size: int) -> Int32[np.ndarray, " size"]:
    return np.array(values + [-1] * (size - len(values)), np.int32)
