"""Which sequences hold the cache's slots, and which of their tokens run in a step."""

import collections
from collections import abc

from jax_sampling.engine.outputs.statistics import Statistics
from jax_sampling.engine.requests.prefixes import FEWEST_SHARED, FreeSlots, shared_length
from jax_sampling.engine.requests.schedule import Feed, Forecast, PrefixCopy, Schedule
from jax_sampling.engine.requests.sequence import LiveRequest, Phase, Sequence
from jax_sampling.engine.shapes import Shapes


class Scheduler:
    """First come, first served, except that a request's sequences stay together.

    A slot that falls free goes to a queued sequence of the same request if there is one. So the request's
    prefix stays cached until its last child has started, however small the batch.
    """

    def __init__(self, shapes: Shapes, statistics: Statistics) -> None:
        self._shapes, self._statistics = shapes, statistics
        self._free_slots = FreeSlots(shapes.max_batch_size)
        self._running: dict[Sequence, int] = {}
        self._queue: collections.OrderedDict[Sequence, None] = collections.OrderedDict()

    def has_work(self) -> bool:
        return bool(self._queue) or any(sequence.phase is Phase.ACTIVE for sequence in self._running)

    def add(self, sequences: abc.Sequence[Sequence], *, first: bool = False) -> None:
        """Lets sequences run, as soon as they have a slot."""
        for sequence in reversed(sequences) if first else sequences:
            sequence.phase = Phase.ACTIVE
            if sequence.slot is None:
                self._queue[sequence] = None
                self._queue.move_to_end(sequence, last=not first)

    def pause(self, sequence: Sequence) -> None:
        """Stops running a sequence until it is added again. It keeps its slot."""
        sequence.phase = Phase.AWAITING_INPUT
        self._queue.pop(sequence, None)

    def remove(self, sequence: Sequence) -> None:
        sequence.phase = Phase.ENDED
        self._queue.pop(sequence, None)
        if sequence.slot is not None:
            self._vacate(sequence, heir=self._next_queued(sequence.request))

    def preempt(self, sequence: Sequence, heir: Sequence | None = None) -> None:
        """Takes away a sequence's slot, and sends it to the back of the queue."""
        if sequence.slot is not None:
            self._statistics.preemptions += 1
            self._vacate(sequence, heir)
            if sequence.phase is Phase.ACTIVE:
                self._queue[sequence] = None

    def preempt_all(self) -> None:
        """For when the cache is lost. Those that were running stay ahead of the queue."""
        running = list(self._running)
        for sequence in running:
            self.preempt(sequence)
        self.add([sequence for sequence in running if sequence.phase is Phase.ACTIVE], first=True)
        self.forget_finished()

    def forget_finished(self) -> None:
        """No later sequence will use what the free slots still hold."""
        self._free_slots.forget_tokens()

    def schedule(self, is_ready: abc.Callable[[Sequence], bool] | None, forecast: Forecast) -> Schedule:
        """One token for each sequence that is caught up, and a bounded number more for those that are not.

        It hands out free slots, but counts no token of the step as cached. Without `is_ready`, all are ready.
        """
        self._fill_slots()
        schedule, spare = Schedule(), self._shapes.max_prefill_tokens
        in_prompt: list[Sequence] = []
        active, in_flight = Phase.ACTIVE, forecast.schedule
        for sequence, slot in self._running.items():
            if sequence.phase is not active or (is_ready and not is_ready(sequence)):
                continue
            if sequence in in_flight.sampled:
                spare -= _feed_coming_tokens(schedule, sequence, forecast, spare)
                continue
            if sequence in in_flight.completed_prompts:
                continue
            num_cached, num_given = forecast.num_cached(sequence), forecast.num_payloads_given(sequence)
            if not forecast.has_run_in_slot(sequence):
                length, source = self._longest_cached_prefix(sequence, forecast)
                if _is_worth_waiting(sequence, max(length, num_cached), in_prompt):
                    continue
                if length > num_cached:
                    num_cached, schedule.copies[sequence] = length, PrefixCopy(source, slot, length)
            if num_cached < sequence.prompt_length - 1:
                in_prompt.append(sequence)
            spare -= _feed_uncached_tokens(schedule, sequence, slot, num_cached, spare)
            if num_given < len(sequence.payloads) and schedule.writes_to(sequence):
                schedule.payloads[sequence] = slot, sequence.payloads[num_given:]
        return schedule

    def commit(self, schedule: Schedule) -> None:
        """Counts a step's tokens as cached, once the device has run them, unless their slot has been lost."""
        for sequence, (slot, payloads) in schedule.payloads.items():
            if sequence.slot == slot:
                sequence.num_payloads_given += len(payloads)
        for sequence, copy in schedule.copies.items():
            if sequence.slot == copy.target:
                self._reuse(sequence, copy.length)
                sequence.has_run_in_slot = True
        for feeds in (schedule.sampled, schedule.prefills, schedule.scored):
            for sequence, feed in feeds.items():
                stop = feed.start + len(feed.token_ids)
                if sequence.num_cached < sequence.prompt_length:
                    computed = min(stop, sequence.prompt_length) - sequence.num_cached
                    self._statistics.prompt_tokens_computed += computed
                if sequence.slot == feed.slot:
                    sequence.num_cached, sequence.has_run_in_slot = stop, True

    def _fill_slots(self) -> None:
        while self._queue and self._free_slots:
            sequence = next(iter(self._queue))
            self._seat(sequence, *self._free_slots.take(sequence))
        # If every slot's holder waits, it may be for a sequence in the queue, so some have to make room.
        if self._queue and all(s.is_waiting or s.phase is Phase.AWAITING_INPUT for s in self._running):
            idle = [sequence for sequence in self._running if sequence.phase is Phase.AWAITING_INPUT]
            for holder in idle[: len(self._queue)] or [next(iter(self._running))]:
                self.preempt(holder, heir=next(iter(self._queue)))

    def _next_queued(self, request: LiveRequest) -> Sequence | None:
        if not any(sequence in self._queue for sequence in request.sequences):
            return None  # The usual case, without a walk through the queue.
        return next(sequence for sequence in self._queue if sequence.request is request)

    def _seat(self, sequence: Sequence, slot: int, num_cached: int) -> None:
        del self._queue[sequence]
        sequence.slot = self._running[sequence] = slot
        self._reuse(sequence, num_cached)

    def _vacate(self, sequence: Sequence, heir: Sequence | None) -> None:
        slot = self._running.pop(sequence)
        if heir is None:
            self._free_slots.put(slot, sequence)
        else:
            self._seat(heir, slot, min(sequence.num_cached, shared_length(sequence, heir)))
        sequence.slot, sequence.is_waiting, sequence.has_run_in_slot = None, False, False
        sequence.num_cached = sequence.num_payloads_given = 0

    def _longest_cached_prefix(self, taker: Sequence, forecast: Forecast) -> tuple[int, int]:
        """Its length, and the slot that holds it."""
        longest = self._free_slots.longest_prefix(taker)
        for holder, slot in self._running.items():
            if (num_cached := forecast.num_cached(holder)) > longest[0] and holder is not taker:
                longest = max(longest, (min(num_cached, shared_length(holder, taker)), slot))
        return longest

    def _reuse(self, sequence: Sequence, length: int) -> None:
        gained = min(length, sequence.prompt_length) - sequence.num_cached
        self._statistics.prompt_tokens_reused += max(gained, 0)
        sequence.num_cached = length


def _is_worth_waiting(taker: Sequence, num_cached: int, in_prompt: list[Sequence]) -> bool:
    """Whether one of the prompts that are being prefilled will spare the taker enough of its own."""
    return any(
        min(shared_length(other, taker), other.prompt_length - 1) - num_cached
        >= (1 if other.request is taker.request else FEWEST_SHARED)
        for other in in_prompt
    )


def _feed_uncached_tokens(
    schedule: Schedule, sequence: Sequence, slot: int, num_cached: int, spare: int
) -> int:
    """Feeds a sequence as far as `spare` reaches, and says how much of that it took."""
    last = len(sequence.token_ids) - 1
    start = min(num_cached, last)  # The last token is fed even if it is cached, as its logits are not kept.
    feeds, end = schedule.prefills, sequence.most_reusable
    if sequence.scored and start >= end:
        feeds, end = schedule.scored, last
    count = min(end - start, spare)
    stop = start + count
    if stop == last and (sequence.scored or sequence.is_shared_prompt):
        schedule.completed_prompts.append(sequence)
    elif stop == last:
        feeds, stop = schedule.sampled, last + 1
    if stop > start:
        feeds[sequence] = Feed(slot, start, sequence.token_ids[start:stop])
    return count


def _feed_coming_tokens(schedule: Schedule, sequence: Sequence, forecast: Forecast, spare: int) -> int:
    """Feeds a sequence the tokens that it is about to gain, and says how many of `spare` that took."""
    coming, start = forecast.coming.get(sequence), len(sequence.token_ids)
    slot = forecast.schedule.sampled[sequence].slot
    if not coming or start + len(coming) >= sequence.end or len(coming) - 1 > spare:
        return 0
    schedule.sampled[sequence] = Feed(slot, start, coming, drawn_row=forecast.drawn_rows.get(sequence, -1))
    return len(coming) - 1
