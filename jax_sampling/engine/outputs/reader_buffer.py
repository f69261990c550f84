"""Where one request's outputs wait for an asyncio reader."""

import asyncio
import dataclasses

from jax_sampling.engine.outputs.results import CompletionOutput, RequestOutput, stream_of


class ReaderBuffer:
    """Holds at most one output, into which later ones are merged. So a slow reader blocks nothing."""

    def __init__(self, is_delta: bool) -> None:
        self.is_aborted = False
        self.closed = asyncio.Event()
        """Set once the engine has said its last word on the request, so that its id is free."""
        self._is_delta = is_delta
        self._unread: RequestOutput | None = None
        self._error: BaseException | None = None
        self._arrived = asyncio.Event()

    def put(self, output: RequestOutput) -> None:
        if self._error is None:
            self._unread = output if self._unread is None else merged(self._unread, output, self._is_delta)
            self._arrived.set()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._arrived.set()

    async def get(self) -> RequestOutput:
        while self._unread is None:
            if self._error is not None:
                raise self._error
            self._arrived.clear()
            await self._arrived.wait()
        output, self._unread = self._unread, None
        return output


def merged(earlier: RequestOutput, later: RequestOutput, is_delta: bool) -> RequestOutput:
    """One output that says what two do."""
    streams = {stream_of(output): output for output in earlier.outputs}
    for output in later.outputs:
        before = streams.get(stream_of(output))
        streams[stream_of(output)] = _added(before, output) if before and is_delta else output
    return dataclasses.replace(
        later,
        outputs=sorted(streams.values(), key=stream_of),
        prompt_logprobs=later.prompt_logprobs or earlier.prompt_logprobs,
    )


def _added(earlier: CompletionOutput, later: CompletionOutput) -> CompletionOutput:
    # Below zero, the later delta takes back more than the earlier one gave.
    tokens, characters = (
        len(earlier.token_ids) - later.retracted_tokens,
        len(earlier.text) - later.retracted_chars,
    )
    logprobs = None
    if earlier.logprobs is not None and later.logprobs is not None:
        logprobs = earlier.logprobs[: max(tokens, 0)] + later.logprobs
    return dataclasses.replace(
        later,
        text=earlier.text[: max(characters, 0)] + later.text,
        token_ids=earlier.token_ids[: max(tokens, 0)] + later.token_ids,
        logprobs=logprobs,
        retracted_tokens=earlier.retracted_tokens + max(-tokens, 0),
        retracted_chars=earlier.retracted_chars + max(-characters, 0),
    )
