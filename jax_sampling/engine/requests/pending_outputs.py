"""Outputs that wait for the end of a step, which returns them."""

from jax_sampling.engine.outputs.results import CompletionOutput, RequestOutput, stream_of
from jax_sampling.engine.requests.sequence import LiveRequest, Sequence


class PendingOutputs:
    """Gathers what the sequences report into one output for each request and step."""

    def __init__(self) -> None:
        self._news: dict[LiveRequest, list[CompletionOutput]] = {}
        self._returned: list[RequestOutput] = []

    def __bool__(self) -> bool:
        return bool(self._news or self._returned)

    def report(self, sequence: Sequence, *, goes_on: bool = False) -> None:
        parent, completion = sequence.request.parent, sequence.completion
        if completion.finish_reason is None and parent.is_final_only:
            return
        output = completion.report(
            sequence.child.index, sequence.params.seed, sequence.branch, sequence.segment
        )
        if outputs := parent.record(output, goes_on=goes_on):
            self._news.setdefault(sequence.request, []).extend(outputs)

    def take(self) -> list[RequestOutput]:
        outputs = self._returned + [_request_output(request, news) for request, news in self._news.items()]
        self._news, self._returned = {}, []
        return outputs

    def put_back(self, outputs: list[RequestOutput]) -> None:
        """Keeps outputs that were taken on someone else's behalf, ahead of any others."""
        self._returned[:0] = outputs


def _request_output(request: LiveRequest, news: list[CompletionOutput]) -> RequestOutput:
    prompt_logprobs = request.prompt_logprobs
    if request.parent.is_delta:
        request.prompt_logprobs = None
    return RequestOutput(
        request_id=request.parent.request_id,
        prompt=request.prompt,
        prompt_token_ids=request.prompt_token_ids,
        outputs=sorted(news, key=stream_of) if len(news) > 1 else news,
        finished=request.parent.finished,
        prompt_logprobs=prompt_logprobs,
        statistics=request.statistics,
    )
