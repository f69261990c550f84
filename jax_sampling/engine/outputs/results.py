"""What the engine hands back to its callers."""

import dataclasses
import enum

from jax_sampling._util import reprs
from jax_sampling.controllers.logprobs import TokenLogprobs as TokenLogprobs
from jax_sampling.engine.outputs.statistics import RequestStatistics


class FinishReason(enum.StrEnum):
    """Why a sequence ended. Each member equals its value as a string."""

    STOP = "stop"
    """EOS, a stop id, a stop string or its controller ended it."""
    LENGTH = "length"
    """It reached `max_tokens`, or the engine's `max_length`."""
    ABORT = "abort"
    """The caller ended it."""
    ERROR = "error"
    """It failed, and the output's `error` says why."""


@dataclasses.dataclass(frozen=True, slots=True)
class SamplingMask:
    """The kept sets of an output, in vLLM's form."""

    token_ids: list[list[int] | None]
    """For each token, all that could have been drawn. None if it was not drawn, or if its set overflowed."""


# The outputs are not frozen: that triples the cost of making one, for each row and step.
@dataclasses.dataclass(slots=True, kw_only=True)
class CompletionOutput:
    """One sequence's output: all of it so far, or in a delta stream what is new.

    `index`, `branch` and `segment` together name a stream, whose deltas add up to its final output.
    """

    index: int
    """Which of the request's `n` outputs this is."""
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs | None] | None = None
    """One for each token, if the request asks. One that a `Splice` inserted was not drawn, and has None."""
    cumulative_logprob: float | None = None
    """The sum of the logprobs so far, in a delta too."""
    finish_reason: FinishReason | None = None
    """None until the sequence has ended."""
    stop_reason: str | int | None = None
    """The stop string or token id that ended the sequence."""
    error: str | None = None
    """What went wrong, if the finish reason is `error`."""
    seed: int | None = None
    """The seed that was used, so that this output can be repeated."""
    branch: tuple[int, ...] = ()
    """The branch taken at each fork. The stream of a new branch starts again from the first token."""
    segment: int = 0
    """Which segment of a duplex stream this is. Each has its own text, tokens and finish."""
    retracted_tokens: int = 0
    """After a backtrack, how many tokens and logprobs to take off the earlier deltas before adding this."""
    retracted_chars: int = 0
    """The same for the characters of the text."""

    def __repr__(self) -> str:
        return reprs.changed_fields(self, counted=["logprobs"])

    @property
    def sampling_mask(self) -> SamplingMask | None:
        """None unless some entry of `logprobs` has its `kept` set, as with `return_sampling_mask`."""
        sets = [None if entry is None else entry.kept for entry in self.logprobs or ()]
        if not any(sets):
            return None
        return SamplingMask([kept.token_ids if kept and not kept.overflowed else None for kept in sets])


@dataclasses.dataclass(slots=True, kw_only=True)
class RequestOutput:
    """The news of one request: the sequences that have changed, or in a final-only output all of them."""

    request_id: str
    prompt: str | None
    """The prompt's text, if it was given as text."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    """Whether this is the request's last output."""
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    """One for each prompt token, None for the first. A delta stream has them in its first output alone."""
    statistics: RequestStatistics | None = dataclasses.field(default=None, compare=False, repr=False)
    """In the request's last output."""

    def __repr__(self) -> str:
        return reprs.changed_fields(self, counted=["prompt_logprobs"])


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """How likely the model finds one continuation of a context."""

    logprob: float
    """The sum over its tokens."""
    is_greedy: bool
    """Whether greedy decoding of the raw logits would write exactly these tokens."""
    text: str
    """That of the scored tokens. It starts with the end of the context where a token holds some of both."""
    token_ids: list[int]
    logprobs: list[TokenLogprobs]

    def __repr__(self) -> str:
        return reprs.changed_fields(self, counted=["logprobs"])


def stream_of(output: CompletionOutput) -> tuple[int, tuple[int, ...], int]:
    """The name of an output's stream. Outputs are listed in this order."""
    return output.index, output.branch, output.segment
