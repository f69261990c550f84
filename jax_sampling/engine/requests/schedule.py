"""What one step is to run, as plain data."""

import dataclasses
from typing import NamedTuple

from jax_sampling.engine.requests.sequence import Payload, Sequence


class Feed(NamedTuple):
    """Tokens to write into a slot from position `start`."""

    slot: int
    start: int
    token_ids: list[int]
    logit_rows: range = range(0)
    """Where the logits of its last tokens go."""
    drawn_row: int = -1
    """If not -1, its one token is a placeholder for what the step in flight draws in this row."""


class PrefixCopy(NamedTuple):
    """The first `length` positions of slot `source`, to copy into slot `target`."""

    source: int
    target: int
    length: int


@dataclasses.dataclass
class Schedule:
    """One step's work. None of it counts as cached until `Scheduler.commit`."""

    copies: dict[Sequence, PrefixCopy] = dataclasses.field(default_factory=dict)
    """Prefixes that sequences take from another slot. They are copied in this order, before all else."""
    payloads: dict[Sequence, tuple[int, tuple[Payload, ...]]] = dataclasses.field(default_factory=dict)
    """Slots, and the payloads that the model is to get for them before any feed."""
    sampled: dict[Sequence, Feed] = dataclasses.field(default_factory=dict)
    """Feeds that reach the end of their sequence, which can then draw a token."""
    prefills: dict[Sequence, Feed] = dataclasses.field(default_factory=dict)
    """Feeds that need no logits."""
    scored: dict[Sequence, Feed] = dataclasses.field(default_factory=dict)
    """Feeds of given tokens whose logprobs are wanted."""
    completed_prompts: list[Sequence] = dataclasses.field(default_factory=list)
    """Shared prompts and scored continuations whose last feed is in this step."""

    @property
    def is_empty(self) -> bool:
        return not (self.copies or self.sampled or self.prefills or self.scored or self.completed_prompts)

    @property
    def sequences(self) -> list[Sequence]:
        return list({**self.copies, **self.sampled, **self.prefills, **self.scored}) + self.completed_prompts

    def feed_of(self, sequence: Sequence) -> Feed | None:
        return self.sampled.get(sequence) or self.prefills.get(sequence) or self.scored.get(sequence)

    def writes_to(self, sequence: Sequence) -> bool:
        return sequence in self.copies or self.feed_of(sequence) is not None

    def runs_prompt_of(self, sequence: Sequence) -> bool:
        feed = self.feed_of(sequence)
        return feed is not None and feed.start < sequence.prompt_length

    def drop(self, sequence: Sequence) -> None:
        for table in (self.payloads, self.copies, self.sampled, self.prefills, self.scored):
            table.pop(sequence, None)
        self.completed_prompts = [other for other in self.completed_prompts if other is not sequence]


@dataclasses.dataclass
class Forecast:
    """What the step in flight is expected to do, so that the next can be scheduled before it finishes."""

    schedule: Schedule = dataclasses.field(default_factory=Schedule)
    coming: dict[Sequence, list[int]] = dataclasses.field(default_factory=dict)
    """The tokens that its sampled sequences will gain. One that is not here has to wait for the finish."""
    drawn_rows: dict[Sequence, int] = dataclasses.field(default_factory=dict)
    """The rows of those whose coming token is a placeholder."""

    def num_cached(self, sequence: Sequence) -> int:
        feed = self.schedule.feed_of(sequence)
        if feed and feed.slot == sequence.slot:
            return feed.start + len(feed.token_ids)
        copy = self.schedule.copies.get(sequence)
        return copy.length if copy and copy.target == sequence.slot else sequence.num_cached

    def has_run_in_slot(self, sequence: Sequence) -> bool:
        if sequence.has_run_in_slot:
            return True
        feed, copy = self.schedule.feed_of(sequence), self.schedule.copies.get(sequence)
        return bool((feed and feed.slot == sequence.slot) or (copy and copy.target == sequence.slot))

    def num_payloads_given(self, sequence: Sequence) -> int:
        slot, payloads = self.schedule.payloads.get(sequence, (None, ()))
        return sequence.num_payloads_given + (len(payloads) if slot == sequence.slot else 0)
