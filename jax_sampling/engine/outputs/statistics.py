"""Counts and timings of the engine's work."""

import collections
import dataclasses
from typing import Self

_RECENT_REQUESTS = 1_024


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class RequestStatistics:
    """The record of one request, made when its last sequence ends."""

    request_id: str
    n: int
    longest_output: int
    time_to_first_token: float | None
    """Seconds from admission, or None if it made no token."""


@dataclasses.dataclass(kw_only=True)
class Statistics:
    """Totals over an engine's life."""

    prompt_tokens_computed: int = 0
    """Prompt tokens run through the model. Each child runs the last one itself, for its first logits."""
    prompt_tokens_reused: int = 0
    """Prompt tokens that a sequence took from the cache of another."""
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    step_seconds: float = 0.0
    num_finished_requests: int = 0
    num_answered_requests: int = 0
    """Requests that have made their first token."""
    total_time_to_first_token: float = 0.0
    recent_requests: collections.deque[RequestStatistics] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_RECENT_REQUESTS), repr=False
    )
    """The last 1,024 to finish. Each request's last output carries its own record too."""

    @property
    def tokens_per_second(self) -> float | None:
        """Generated tokens over the time spent in steps, prefill included."""
        return _ratio(self.generated_tokens, self.step_seconds)

    @property
    def mean_time_to_first_token(self) -> float | None:
        """In seconds from admission, or None until some request has made a token."""
        return _ratio(self.total_time_to_first_token, self.num_answered_requests)

    @property
    def acceptance_rate(self) -> float | None:
        """The share of draft tokens that were accepted."""
        return _ratio(self.accepted_tokens, self.drafted_tokens)

    def snapshot(self) -> Self:
        return dataclasses.replace(self, recent_requests=self.recent_requests.copy())


def _ratio(amount: float, total: float) -> float | None:
    return amount / total if total else None
