"""AsyncEngine: an Engine for asyncio servers."""

import asyncio
import concurrent.futures
import contextlib
import functools
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any, Self

from jax_sampling._util import checks, reprs
from jax_sampling.controllers import Controller
from jax_sampling.engine import arguments, vllm_options
from jax_sampling.engine.engine import Engine
from jax_sampling.engine.outputs.reader_buffer import ReaderBuffer
from jax_sampling.engine.outputs.results import RequestOutput, Score
from jax_sampling.engine.outputs.statistics import Statistics
from jax_sampling.engine.protocols import Tokenizer
from jax_sampling.engine.requests import scoring
from jax_sampling.engine.requests.prompts import Conversation, Prompt
from jax_sampling.params import OutputKind, SamplingParams

type Stream = AsyncGenerator[RequestOutput, None]


class QueueFullError(RuntimeError):
    """An `AsyncEngine` has `max_requests` requests already. A server would answer 429 or 503."""


class AsyncEngine:
    """An `Engine` for asyncio servers. Each request is a stream of outputs, to read with `async for`.

    It takes the engine over, and runs it on a thread of its own. A request beyond `max_requests` unfinished
    ones raises `QueueFullError`. If a step fails, every stream that was open at its start raises that error.
    Later ones are served.
    """

    def __init__(self, engine: Engine, *, max_requests: int = 1_024) -> None:
        if not isinstance(engine, Engine):
            raise TypeError(
                f"engine must be an Engine, as in AsyncEngine(Engine(model)), got {engine!r:.100}"
            )
        self._engine = engine
        self._max_requests = checks.integer("max_requests", max_requests, 1)
        # One thread runs the steps and every command, in the order given, so the engine needs no lock.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._buffers: dict[str, ReaderBuffer] = {}
        self._newcomers: set[ReaderBuffer] = set()  # Opened since the last step began.
        self._pump: asyncio.Task[None] | None = None
        self._has_news = False
        self._is_closed = False

    def __repr__(self) -> str:
        if self._is_closed:
            return f"{type(self).__name__}(closed)"
        return reprs.call(self, engine=self._engine, max_requests=self._max_requests)

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        controller: Controller | None = None,
        payload: Any = None,
        sampling_params: SamplingParams | None = None,
        **vllm_keywords: Any,
    ) -> Stream:
        """Admits a request, by default under a fresh id, and yields its outputs until it has finished.

        The arguments are those of `Engine.add_request`. Cancelling the reader aborts the request.
        """
        for name in vllm_options.ASYNC_GENERATE.translate(vllm_keywords):
            raise TypeError(f"AsyncEngine.generate() got an unexpected keyword argument {name!r}")
        params = arguments.either(params, sampling_params)
        request_id = uuid.uuid4().hex if request_id is None else request_id
        stream = await self.add_request(request_id, prompt, params, controller=controller, payload=payload)
        async with contextlib.aclosing(stream):
            async for output in stream:
                yield output

    async def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        controller: Controller | None = None,
        payload: Any = None,
        duplex: bool = False,
        session_id: str | None = None,
    ) -> Stream:
        """Admits a request as `Engine.add_request` does, and returns its stream.

        Cancelling the reader, or closing or dropping the stream, aborts the request.
        """
        options = {"controller": controller, "payload": payload, "duplex": duplex, "session_id": session_id}
        add = functools.partial(self._engine.add_request, request_id, prompt, params, **options)
        is_delta = isinstance(params, SamplingParams) and params.output_kind is OutputKind.DELTA
        return await self._open(request_id, add, is_delta)

    async def score(
        self, context: Prompt, continuations: Sequence[Prompt], *, logprobs: int = 0, payload: Any = None
    ) -> list[Score]:
        """How likely each continuation is, as in `Engine.score`. It is one request, and can be cancelled."""
        if not (continuations := scoring.list_of_continuations(continuations)):
            return []
        request_id = uuid.uuid4().hex
        add = functools.partial(
            self._engine._add_scoring, context, continuations, logprobs, payload, request_id
        )
        async with contextlib.aclosing(await self._open(request_id, add, is_delta=False)) as stream:
            return scoring.scores_of(await anext(stream))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends a request, or several. Its stream gets a last output with the reason `abort`."""
        self._check_loop()
        ids = arguments.list_of_request_ids(request_id)
        buffers = {each: self._buffers[each] for each in ids if each in self._buffers}
        for each, buffer in buffers.items():
            self._abort(each, buffer)
        for buffer in buffers.values():
            await buffer.closed.wait()

    async def append(
        self,
        request_id: str,
        tokens: Prompt,
        *,
        seq: int,
        payload: Any = None,
        interrupt: bool = False,
        final: bool = False,
    ) -> None:
        """Gives a duplex request more input, as `Engine.append` does."""
        options = {"seq": seq, "payload": payload, "interrupt": interrupt, "final": final}
        await self._command(self._engine.append, request_id, tokens, **options)

    async def end_input(self, request_id: str) -> None:
        """Lets a duplex request finish, once it has answered the input that it has."""
        await self._command(self._engine.end_input, request_id)

    async def set_duplex(self, request_id: str, duplex: bool) -> None:
        """Makes a live request duplex or ordinary, as `Engine.set_duplex` does."""
        await self._command(self._engine.set_duplex, request_id, duplex)

    async def encode_chat(self, messages: Conversation, **template_arguments: Any) -> list[int]:
        """A conversation's token ids, as a prompt for `generate` or `add_request`."""
        return await self._command(self._engine.encode_chat, messages, **template_arguments)

    def get_tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        return self._engine.get_tokenizer()

    async def statistics(self) -> Statistics:
        """A copy of the engine's totals, taken between two steps."""
        return await self._command(lambda: self._engine.statistics)

    async def close(self) -> None:
        """Aborts every request, and closes the engine."""
        if self._is_closed:
            return
        for request_id, buffer in self._buffers.items():
            self._abort(request_id, buffer)
        self._is_closed = True
        if self._pump is not None and not self._pump.done():
            await asyncio.shield(self._pump)
        await self._run(self._engine.close)
        self._thread.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _open(self, request_id: str, add: Callable[[], None], is_delta: bool) -> Stream:
        self._check_loop()
        while (earlier := self._buffers.get(request_id)) and earlier.is_aborted:
            await earlier.closed.wait()
        if earlier:
            raise ValueError(f"request_id must be unique, but {request_id!r} has not finished")
        if len(self._buffers) >= self._max_requests:
            raise QueueFullError(
                f"the limit of {self._max_requests} requests is reached; "
                "raise it with AsyncEngine(max_requests=...)"
            )
        admitted = self._command(add)
        buffer = ReaderBuffer(is_delta)
        self._buffers[request_id] = buffer
        self._newcomers.add(buffer)
        admitted.add_done_callback(lambda done: self._forget(request_id) if done.exception() else None)
        stream = self._stream(request_id, buffer, admitted)
        await anext(stream)
        return stream

    async def _stream(
        self, request_id: str, buffer: ReaderBuffer, admitted: asyncio.Future[None]
    ) -> AsyncGenerator[Any, None]:
        try:
            # Unlike `await`, this suspends even if `admitted` is done, so that its callback runs first.
            await asyncio.wait([admitted])
            admitted.result()
            # `_open` takes this, because a generator that has not started would skip the `finally`.
            yield None
            while not (output := await buffer.get()).finished:
                yield output
            yield output
        finally:
            self._abort(request_id, buffer)

    def _abort(self, request_id: str, buffer: ReaderBuffer) -> None:
        if not (buffer.is_aborted or buffer.closed.is_set()):
            buffer.is_aborted = True
            self._command(self._engine.abort, request_id)

    def _forget(self, request_id: str) -> None:
        self._buffers.pop(request_id).closed.set()

    def _check_loop(self) -> None:
        """Only the loop that takes a step's outputs can deliver them, so any other would wait for ever."""
        pump = self._pump
        if pump and pump.get_loop() is not asyncio.get_running_loop() and (self._buffers or not pump.done()):
            raise RuntimeError("the engine has unfinished work in another event loop; use it from one loop")

    def _command(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Runs a function between two steps, and sees to it that steps follow."""
        if self._is_closed:
            raise RuntimeError("the engine is closed")
        self._check_loop()
        self._has_news = True
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run_steps())
        return self._run(functools.partial(function, *args, **kwargs))

    def _run(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function)

    async def _run_steps(self) -> None:
        while self._has_news:
            self._has_news = False
            self._newcomers.clear()
            outputs = await self._run(self._step)
            self._has_news |= outputs is not None
            if isinstance(outputs, BaseException):
                for request_id, buffer in self._buffers.items():
                    if buffer not in self._newcomers:
                        buffer.fail(outputs)
                        self._abort(request_id, buffer)
            else:
                self._deliver(outputs or [])

    def _step(self) -> list[RequestOutput] | Exception | None:
        try:
            return self._engine.step() if self._engine.has_work() else None
        except Exception as error:
            return error
        except BaseException as error:  # Such as SystemExit, which must not be raised in every reader.
            return RuntimeError(f"the engine's step raised {error!r}")

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if buffer := self._buffers.get(output.request_id):
                buffer.put(output)
                if output.finished:
                    self._forget(output.request_id)
