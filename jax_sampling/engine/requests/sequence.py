"""The engine's records of a request and its sequences.

A sequence is its tokens, and how many of them are cached. Each step feeds what is not, and samples those that
are caught up. So prefill, forced tokens, appended input, backtracking and resuming are one mechanism.
"""

import collections
import dataclasses
import enum
import time
from collections import abc
from typing import Any, NamedTuple

from jax_sampling.controllers import Controller, Edit
from jax_sampling.controllers.runtime.opening import Opening
from jax_sampling.engine.outputs.completion import Completion
from jax_sampling.engine.outputs.results import TokenLogprobs
from jax_sampling.engine.outputs.statistics import RequestStatistics
from jax_sampling.engine.requests.parent import ChildRequest, ParentRequest, own_copy
from jax_sampling.params import SamplingParams
from jax_sampling.params.reports import Detail


class Phase(enum.Enum):
    STARTING = enum.auto()
    """It waits for its controller's prompt, or for the shared prompt's prefill."""
    ACTIVE = enum.auto()
    AWAITING_INPUT = enum.auto()
    """A duplex stream between segments."""
    ENDED = enum.auto()


class Payload(NamedTuple):
    """What came with the input that begins at position `start`. Only copies of `value` are handed out."""

    start: int
    value: Any


class Continuation(NamedTuple):
    """A context and a continuation of it, whose own tokens are to be scored."""

    token_ids: list[int]
    start: int
    """The position of the first token to score. It is at least 1."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scored:
    """The logprobs so far of a sequence's given tokens, from position `start` on."""

    start: int
    num_top: int
    entries: list[TokenLogprobs | None]

    @property
    def first_fed(self) -> int:
        """The first position whose logits are needed. A cache holds no logits, so from here it is no use."""
        return max(self.start - 1, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk:
    """Input appended to a duplex stream."""

    token_ids: list[int]
    seq: int
    payload: Any
    interrupts: bool


@dataclasses.dataclass(slots=True)
class InputQueue:
    """The chunks that a sequence has yet to answer, with totals that need no walk through them."""

    _chunks: collections.deque[Chunk] = dataclasses.field(default_factory=collections.deque)
    num_tokens: int = 0
    num_interrupts: int = 0

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def append(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self.num_tokens += len(chunk.token_ids)
        self.num_interrupts += chunk.interrupts

    def take(self) -> Chunk:
        chunk = self._chunks.popleft()
        self.num_tokens -= len(chunk.token_ids)
        self.num_interrupts -= chunk.interrupts
        return chunk

    def copy(self) -> "InputQueue":
        return dataclasses.replace(self, _chunks=self._chunks.copy())


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class LiveRequest:
    """A request from its admission to its last output."""

    parent: ParentRequest
    prompt: str | None
    prompt_token_ids: list[int]
    sampler_params: SamplingParams
    controller: Controller | None
    detail: Detail = Detail.NONE
    continuations: abc.Sequence[Continuation] = ()
    """In a request that scores and draws nothing, one for each child."""
    arrival: float = dataclasses.field(default_factory=time.perf_counter)
    time_to_first_token: float | None = None
    statistics: RequestStatistics | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    sequences: dict["Sequence", None] = dataclasses.field(default_factory=dict)
    """Those that have not ended, as an ordered set. The shared prompt is not among them."""
    shared_prompt: "Sequence | None" = None
    """Prefills the prompt once for all children, which start when it is done. It draws nothing."""
    openings: set[Opening] = dataclasses.field(default_factory=set)
    """Its controller's calls of `start` that have yet to settle a prompt."""
    sharing_group: int | None = None
    """Requests of one group may use each other's cached tokens. With None, it shares with no other."""
    is_withdrawn: bool = False
    """Taken back before any step, because another prompt of its call was refused. No statistic counts it."""

    is_duplex: bool = False
    session_id: str | None = None
    input_ended: bool = False
    last_seq: int | None = None

    @property
    def takes_input(self) -> bool:
        return self.is_duplex and not self.input_ended

    @property
    def all_sequences(self) -> list["Sequence"]:
        return [*([self.shared_prompt] if self.shared_prompt else []), *self.sequences]


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """A child, a branch of one, a shared prompt, or a continuation to score."""

    request: LiveRequest
    child: ChildRequest
    params: SamplingParams
    """As the sampler takes them, with this sequence's seed."""
    completion: Completion
    phase: Phase = Phase.STARTING

    token_ids: list[int] = dataclasses.field(default_factory=list)
    prompt_length: int = 0
    end: int = 0
    """The length at which `max_tokens` or the cache runs out."""
    slot: int | None = None
    has_run_in_slot: bool = False
    """Until it has, it may take over a longer prefix from another slot."""

    num_cached: int = 0
    attempt: int = 0
    """Picks the noise. It rises whenever the output does anything but grow, so no noise is used twice."""
    scored: Scored | None = None
    """If the logprobs of its given tokens are wanted. It then draws nothing."""

    branch: tuple[int, ...] = ()
    is_waiting: bool = False
    """Its controller's last answer was to wait."""

    segment: int = 0
    seq: int | None = None
    payload: Any = None
    """The duplex hook's copy of the latest payload."""
    payloads: tuple[Payload, ...] = ()
    """The request's, even if it is None, and then those of appended input."""
    num_payloads_given: int = 0
    """How many of them the model has for this slot. It may use them up, so this goes back to 0 whenever a
    token of the prompt has to run once more."""
    inputs: InputQueue = dataclasses.field(default_factory=InputQueue)

    @property
    def is_shared_prompt(self) -> bool:
        return self.request.shared_prompt is self

    @property
    def most_reusable(self) -> int:
        """How many of its tokens may come from another's cache. It needs the logits of the rest."""
        return len(self.token_ids) - 1 if self.scored is None else self.scored.first_fed

    def set_prompt(self, token_ids: abc.Sequence[int], max_length: int) -> None:
        """Starts an output after these tokens. Whatever is cached of them stays."""
        token_ids = list(token_ids)
        if (length := common_length(self.token_ids, token_ids)) < self.num_cached:
            self.num_cached, self.num_payloads_given, self.has_run_in_slot = length, 0, False
        self.token_ids, self.prompt_length = token_ids, len(token_ids)
        max_tokens = self.params.max_tokens
        self.end = max_length if max_tokens is None else min(len(token_ids) + max_tokens, max_length)

    def extend(self, edit: Edit, logprobs: abc.Sequence[TokenLogprobs]) -> int:
        """Appends tokens until one finishes the output, and says how many. The first ones have logprobs."""
        for count, token_id in enumerate(edit.token_ids):
            self.token_ids.append(token_id)
            entry = logprobs[count] if count < len(logprobs) else None
            self.completion.append(token_id, entry, len(self.token_ids) >= self.end, edit.stop_strings_count)
            if self.completion.finish_reason:
                return count + 1
        return len(edit.token_ids)

    def backtrack(self, num_tokens: int) -> None:
        del self.token_ids[len(self.token_ids) - num_tokens :]
        self.completion.backtrack(num_tokens)
        self.num_cached = min(self.num_cached, len(self.token_ids))
        self.attempt += 1

    def next_segment(self, completion: Completion) -> None:
        self.completion = completion
        self.segment += 1
        self.attempt += 1

    def copy(self, branch: tuple[int, ...], seed: int) -> "Sequence":
        """A new branch, which has no slot yet."""
        return dataclasses.replace(
            self,
            params=self.params.replace(seed=seed),
            completion=self.completion.branch(),
            token_ids=self.token_ids.copy(),
            slot=None,
            has_run_in_slot=False,
            num_cached=0,
            num_payloads_given=0,
            branch=branch,
            payload=own_copy("payload", self.payload),
            inputs=self.inputs.copy(),
        )


def common_length(first: list[int], second: list[int]) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    same = 0  # Halving compares slices, which is far quicker than a walk in Python.
    while length - same > 1:
        middle = (same + length) // 2
        same, length = (middle, length) if first[same:middle] == second[same:middle] else (same, middle)
    return same
