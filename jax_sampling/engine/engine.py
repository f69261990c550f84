"""Engine: the host loop, from requests to text."""

import contextlib
import functools
import itertools
import time
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

from jax_sampling._util import checks, reprs, signals
from jax_sampling._util.compile_notices import CompileNotices
from jax_sampling.automata import Automaton
from jax_sampling.controllers import Controller, ControllerLimits, ControllerRunner
from jax_sampling.engine import arguments, vllm_options
from jax_sampling.engine.beams.request import admit_search
from jax_sampling.engine.beams.search import BeamSearch
from jax_sampling.engine.device.batch import RunningBatch
from jax_sampling.engine.device.reporting import Reporting
from jax_sampling.engine.drafting.drafters import Drafter
from jax_sampling.engine.duplex.hook import DuplexHook
from jax_sampling.engine.duplex.streams import Streams
from jax_sampling.engine.generation import Generation, final_only
from jax_sampling.engine.outputs import progress
from jax_sampling.engine.outputs.results import FinishReason, RequestOutput, Score
from jax_sampling.engine.outputs.statistics import Statistics
from jax_sampling.engine.protocols import Model, Tokenizer
from jax_sampling.engine.requests import scoring
from jax_sampling.engine.requests.admission import Admission
from jax_sampling.engine.requests.lifecycle import Lifecycle
from jax_sampling.engine.requests.pending_outputs import PendingOutputs
from jax_sampling.engine.requests.prompts import Conversation, Prompt
from jax_sampling.engine.requests.schedule import Forecast, Schedule
from jax_sampling.engine.requests.scheduler import Scheduler
from jax_sampling.engine.requests.sequence import LiveRequest
from jax_sampling.engine.requests.weights_watch import WeightsWatch
from jax_sampling.engine.shapes import Shapes, row_buckets
from jax_sampling.engine.step.finish import Finisher
from jax_sampling.engine.step.launch import Launcher, StepInFlight
from jax_sampling.engine.step.overlap import Overlap
from jax_sampling.loops.beams.ranking import EarlyStopping, Ranking
from jax_sampling.ops.arrays.arguments import ArrayInput
from jax_sampling.ops.draw.logprobs import LogprobsMode
from jax_sampling.params import SamplingParams
from jax_sampling.params.limits import Limits
from jax_sampling.params.truncations import TRUNCATION_NAMES
from jax_sampling.penalizers import DEFAULT_PENALIZERS, Penalizer
from jax_sampling.sampler import Sampler

_DEFAULT_MAX_LENGTH = 2_048

_IDLE_SECONDS = 0.01
"""How long a step waits when only slow controllers have work. New requests wait as long."""


class Engine:
    """Generates text for many requests at once, by continuous batching.

    Call `generate` or `chat` to wait for final outputs. To stream, call `add_request`, and then `step` for
    as long as `has_work`. Use it from one thread at a time. `docs/engine.md` is the manual, and
    `docs/coming-from-vllm.md` lists the keywords of vLLM that work too, such as `max_model_len`.

    This toy model is in the repository's `examples/`. Its tokens are bytes, and it always wants the next one:

    >>> import numpy as np
    >>> import jax_sampling as js
    >>> from examples.scripted_model import ScriptedModel
    >>> model = ScriptedModel(lambda tokens: 1.0 * (np.arange(257) == tokens[-1] + 1))
    >>> with js.Engine(model, max_batch_size=1, penalizers=(), truncations=()) as engine:
    ...     (result,) = engine.generate(["abc"], js.SamplingParams(temperature=0, max_tokens=4))
    >>> result.outputs[0].text
    'defg'

    Args:
        model: One from `jax_sampling_models.load`, or your own `js.engine.Model`.
        max_batch_size: How many sequences run at once. Any number more can wait in the queue.
        max_length: The room for each sequence's prompt and output. By default it is 2,048 tokens, or what
            the model can run if that is less.
        max_prefill_tokens: How many prompt tokens a step runs, beside those that it decodes.
        batch_buckets: The sizes that a batch is padded to, each of which is compiled. By default they are
            1, 4, 16 and so on.
        max_logprobs: The most top entries that a request may ask for.
        max_logprob_token_ids: The most ids in a request's `logprob_token_ids`.
        max_kept: The most tokens that a sampling mask lists. `return_sampling_mask` needs it.
        max_n: The most outputs of one request.
        max_stop_strings: The most stop strings of one request.
        drafter: Turns on speculative decoding, with an `NgramDrafter` or a `ModelDrafter`.
        controller_limits: How long controllers may take, and how much they may backtrack and fork.
        penalizers: As for `Sampler`, like `truncations`, `limits`, `logprobs_mode` and `backend`.
        overlap: Whether the model runs the next step while the host finishes the last. By default it does
            if it takes tokens on the device.
        share_prefixes: Whether requests use each other's cached tokens. By default they do wherever the
            weights are known to be the same.
    """

    @vllm_options.CONSTRUCTOR
    def __init__(
        self,
        model: Model,
        max_batch_size: int = 32,
        *,
        max_length: int | None = None,
        max_prefill_tokens: int = 256,
        batch_buckets: Sequence[int] | None = None,
        max_logprobs: int = 20,
        max_logprob_token_ids: int = 128,
        max_kept: int | None = None,
        max_n: int = 4_096,
        max_stop_strings: int = 256,
        drafter: Drafter | None = None,
        controller_limits: ControllerLimits | None = None,
        penalizers: Sequence[Penalizer] = DEFAULT_PENALIZERS,
        truncations: Sequence[str] = TRUNCATION_NAMES,
        limits: Limits = Limits(),  # noqa: B008
        logprobs_mode: LogprobsMode | Literal["raw_logprobs", "processed_logprobs"] = "raw",
        backend: str = "auto",
        overlap: bool | None = None,
        share_prefixes: bool | None = None,
    ) -> None:
        arguments.check_model(model)
        arguments.check_overlap(overlap, model, drafter is not None)
        self._must_overlap, self._weights = overlap, WeightsWatch(model, share_prefixes)
        if not isinstance(controller_limits, ControllerLimits | None):
            raise TypeError(f"controller_limits must be ControllerLimits, got {controller_limits!r:.100}")
        if not isinstance(drafter, Drafter | None):
            raise TypeError(f"drafter must be a Drafter, such as ModelDrafter(model), got {drafter!r:.100}")
        max_length = min(model.max_length, _DEFAULT_MAX_LENGTH) if max_length is None else max_length
        max_batch_size = checks.integer("max_batch_size", max_batch_size, 1)
        shapes = Shapes(
            max_batch_size=max_batch_size,
            row_buckets=row_buckets(max_batch_size, batch_buckets),
            max_length=checks.integer("max_length", max_length, 1, model.max_length),
            max_prefill_tokens=checks.integer("max_prefill_tokens", max_prefill_tokens, 1),
            num_drafts=0 if drafter is None else checks.integer("num_tokens", drafter.num_tokens, 1),
        )
        sampler = Sampler(
            model.vocab_size,
            logits_width=model.logits_width,
            eos_token_ids=model.eos_token_ids,
            penalizers=penalizers,
            truncations=truncations,
            limits=limits,
            logprobs_mode=arguments.logprobs_mode(logprobs_mode),
            backend=backend,
        )
        self._admission = Admission(
            tokenizer=model.tokenizer,
            sampler=sampler,
            max_length=shapes.max_length,
            max_logprobs=checks.integer("max_logprobs", max_logprobs, 0),
            max_logprob_token_ids=checks.integer("max_logprob_token_ids", max_logprob_token_ids, 1),
            max_kept=None if max_kept is None else checks.integer("max_kept", max_kept, 1),
            max_n=checks.integer("max_n", max_n, 1),
            max_stop_strings=checks.integer("max_stop_strings", max_stop_strings, 0),
        )
        self._controllers = ControllerRunner(
            model.tokenizer,
            eos_token_ids=model.eos_token_ids,
            logits_width=model.logits_width,
            limits=controller_limits,
            max_logprobs=self._admission.max_logprobs,
        )
        self._statistics, self._pending_outputs = Statistics(), PendingOutputs()
        self._shapes, self._scheduler = shapes, Scheduler(shapes, self._statistics)
        self._lifecycle = Lifecycle(
            self._admission, self._scheduler, self._controllers, self._pending_outputs, self._statistics
        )
        self._streams = Streams(self._admission, self._lifecycle)
        batch = RunningBatch(sampler, shapes)
        self._hook = DuplexHook(model, self._lifecycle, batch)
        self._launcher = Launcher(
            model,
            sampler,
            shapes,
            reporting=Reporting.within(self._admission),
            drafter=drafter,
            batch=batch,
            controllers=self._controllers,
            hook=self._hook,
            overlap=overlap,
        )
        self._overlap = Overlap(self._launcher, self._controllers)
        self._finisher = Finisher(
            self._scheduler, self._lifecycle, self._controllers, self._pending_outputs, self._statistics
        )
        self._compile_notices = CompileNotices()
        self._own_ids = (f"generate-{number}" for number in itertools.count())
        self._interrupted_outputs: list[RequestOutput] = []
        self._is_closed = False

    def __repr__(self) -> str:
        if self._is_closed:
            return f"{type(self).__name__}(closed)"
        sizes = {"max_batch_size": self._shapes.max_batch_size, "max_length": self._shapes.max_length}
        return reprs.call(self, model=self._launcher.model, **sizes, live_requests=len(self.request_ids))

    def step(self) -> list[RequestOutput]:
        """Runs the model once, and returns the news of each request that has any.

        If it raises, for Ctrl-C too, nothing is lost: later steps give the outputs that it would have.
        """
        self._check_open()
        outputs: list[RequestOutput] = []
        try:
            with signals.held(), self._stepping():
                self._take_in_news()
                in_flight = self._schedule_and_launch()
                outputs += self._finisher.finish(in_flight)
            return outputs
        except BaseException:  # A signal that waited for the finish is raised only after it.
            self._pending_outputs.put_back(outputs)
            raise

    def has_work(self) -> bool:
        """Whether `step` has anything to do. A duplex stream that waits for input is no work."""
        return not self._is_closed and (
            bool(self._pending_outputs)
            or self._lifecycle.has_openings
            or self._scheduler.has_work()
            or self._streams.has_work()
            or self._hook.last_call_is_due()
        )

    @vllm_options.ADD_REQUEST
    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        controller: Controller | None = None,
        payload: Any = None,
        duplex: bool = False,
        session_id: str | None = None,
    ) -> None:
        """Queues a request, for later steps to run. A bad request raises, and changes nothing.

        Args:
            request_id: Names its outputs. No other unfinished request may have it.
            prompt: Text, token ids, or a dict with `"prompt"` or `"prompt_token_ids"`.
            controller: Steers the output token by token, as a grammar does.
            payload: Further input for the model, such as image features. See `docs/engine-models.md`.
            duplex: Keeps the request open for input from `append`. See `docs/duplex.md`.
            session_id: Passed on to the model's duplex hook.
        """
        self._check_open()
        request = self._admission.admit(request_id, prompt, params, controller, payload, duplex, session_id)
        arguments.warn_if_unread(payload, self._launcher.model)
        self._add(request)

    def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends a request, or several. The next step gives its last output. An unknown id is ignored."""
        self._check_open()
        for request in filter(None, map(self._lifecycle.find, arguments.list_of_request_ids(request_id))):
            with signals.held():
                self._lifecycle.end_request(request, FinishReason.ABORT)

    def preempt(self, request_id: str) -> None:
        """Sends a request's running sequences to the back of the queue. Their tokens will be the same."""
        self._check_open()
        if request := self._lifecycle.find(request_id):
            with signals.held():
                for sequence in request.all_sequences:
                    self._scheduler.preempt(sequence)

    def append(
        self,
        request_id: str,
        tokens: Prompt,
        *,
        seq: int,
        payload: Any = None,
        interrupt: bool = False,
        final: bool = False,
    ) -> None:
        """Gives a duplex request more input, which starts a segment once those before it have ended.

        `interrupt` ends them now, with `abort`. `final` ends the input. The same `seq` again does nothing.
        """
        self._check_open()
        arguments.warn_if_unread(payload, self._launcher.model)
        with signals.held():
            self._streams.append(request_id, tokens, seq, payload, interrupt, final)

    def end_input(self, request_id: str) -> None:
        """Lets a duplex request finish, once it has answered the input that it has."""
        self._check_open()
        with signals.held():
            self._streams.end_input(request_id)

    def set_duplex(self, request_id: str, duplex: bool) -> None:
        """Makes a live request duplex, or an ordinary one that the model's hook no longer sees."""
        self._check_open()
        with signals.held():
            self._streams.set_duplex(request_id, duplex)

    @vllm_options.GENERATE
    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        params: SamplingParams | Sequence[SamplingParams | None] | None = None,
        *,
        controller: Controller | Sequence[Controller | None] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams | None] | None = None,
        payloads: Sequence[Any] | None = None,
        use_tqdm: progress.UseTqdm = None,
    ) -> list[RequestOutput]:
        """The final output for each prompt, in order. `params` and `controller` are one, or one for each.

        If any prompt is refused, none is run. Requests from `add_request` go on meanwhile, and the next
        `step` returns their outputs. After Ctrl-C or a failed step, see `interrupted_outputs`.
        `sampling_params` is vLLM's name for `params`. `payloads` has one for each prompt. Progress is shown
        if standard error is a terminal, or as `use_tqdm` says.
        """
        each_prompt = arguments.list_of_prompts(prompts)
        each_params = arguments.one_for_each(
            "params", arguments.either(params, sampling_params), len(each_prompt)
        )
        controllers = arguments.one_for_each("controller", controller, len(each_prompt))
        payloads = arguments.list_of_payloads(payloads, len(each_prompt))
        self._check_open()
        generation = Generation(self._lifecycle, self._pending_outputs, self._new_id, self.step)
        self._interrupted_outputs = []

        def add(index: int, request_id: str) -> None:
            options = {"controller": controllers[index], "payload": payloads[index]}
            with arguments.naming_prompt(index):
                self.add_request(request_id, each_prompt[index], final_only(each_params[index]), **options)

        job = progress.Job("Generating", "prompts", len(each_prompt), generation.count_finished)
        try:
            with signals.held(), progress.shown(use_tqdm, job, self._statistics):
                generation.run(functools.partial(add, index) for index in range(len(each_prompt)))
            self._controllers.flush()
            return generation.outputs
        except BaseException as error:
            self._interrupted_outputs = generation.outputs
            if self._interrupted_outputs:
                error.add_note("engine.interrupted_outputs has what was generated until then")
            raise

    @vllm_options.CHAT
    def chat(
        self,
        conversations: Sequence[Conversation] | Conversation,
        params: SamplingParams | Sequence[SamplingParams | None] | None = None,
        *,
        controller: Controller | Sequence[Controller | None] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams | None] | None = None,
        payloads: Sequence[Any] | None = None,
        use_tqdm: progress.UseTqdm = None,
        **template_arguments: Any,
    ) -> list[RequestOutput]:
        """As `generate`, for conversations, which go through the model's chat template.

        A conversation is a list of messages such as `{"role": "user", "content": "Hello"}`. Further
        keywords, such as `tools`, go to the template. `docs/chats.md` describes them.
        """
        prompts = []
        for index, messages in enumerate(arguments.list_of_conversations(conversations)):
            with arguments.naming_prompt(index):
                prompts.append(self.encode_chat(messages, **template_arguments))
        params = arguments.either(params, sampling_params)
        return self.generate(prompts, params, controller=controller, payloads=payloads, use_tqdm=use_tqdm)

    def score(
        self,
        context: Prompt,
        continuations: Sequence[Prompt],
        *,
        logprobs: int = 0,
        payload: Any = None,
        use_tqdm: progress.UseTqdm = None,
    ) -> list[Score]:
        """How likely each continuation is after the context, which is run once. Each is text or token ids.

        Each token's entry has `logprobs` top entries. As in `generate`, other requests go on meanwhile.
        `docs/scoring.md` says where the context's tokens end.
        """
        self._check_open()
        if not (continuations := scoring.list_of_continuations(continuations)):
            return []
        generation = Generation(self._lifecycle, self._pending_outputs, self._new_id, self.step)
        job = progress.Job("Scoring", "continuations", len(continuations), generation.count_ended_sequences)
        with signals.held(), progress.shown(use_tqdm, job, self._statistics):
            generation.run([functools.partial(self._add_scoring, context, continuations, logprobs, payload)])
        return scoring.scores_of(*generation.outputs)

    @vllm_options.BEAM_SEARCH
    def beam_search(
        self,
        prompts: Sequence[Prompt] | Prompt,
        beam_width: int = 4,
        max_tokens: int | None = None,
        length_penalty: float = 1.0,
        *,
        early_stopping: EarlyStopping = False,
        renormalize_logits: bool = False,
        params: SamplingParams | None = None,
        controller: Controller | None = None,
        automaton: Automaton | None = None,
        nodes: ArrayInput | None = None,
        payloads: Sequence[Any] | None = None,
        use_tqdm: progress.UseTqdm = None,
    ) -> list[RequestOutput]:
        """For each prompt, which is run once, the `beam_width` best outputs that are found, best first.

        `params` has the penalties and stops. `controller` is a grammar that an `Automaton` can hold. With an
        `automaton`, each prompt starts at its entry of `nodes`, or else at the first grammar. Live requests
        are preempted, and go on at the next `step`. `docs/beam-search.md` is the manual.
        """
        self._check_open()
        each_prompt, model = arguments.list_of_prompts(prompts), self._launcher.model
        request = admit_search(
            self._admission,
            self._shapes.max_batch_size,
            each_prompt,
            beam_width=beam_width,
            max_tokens=max_tokens,
            ranking=Ranking.checked(length_penalty, early_stopping, renormalize_logits),
            params=params,
            controller=controller,
            automaton=automaton,
            nodes=nodes,
            payloads=arguments.list_of_payloads(payloads, len(each_prompt)),
        )
        if not each_prompt:
            return []
        for prompt in request.prompts:
            arguments.warn_if_unread(prompt.payload, model)
        search = BeamSearch(request, model, self._admission.sampler, self._shapes)
        job = progress.Job("Searching", "prompts", len(each_prompt), lambda: search.num_finished)
        with signals.held(), progress.shown(use_tqdm, job, self._statistics), self._compile_notices:
            self._release_device()
            with signals.let_through():
                return search.run([self._new_id() for _ in each_prompt], self._statistics)

    def encode_chat(self, messages: Conversation, **template_arguments: Any) -> list[int]:
        """A conversation's token ids, as a prompt for `add_request`."""
        self._check_open()
        return self._admission.encode_chat(messages, template_arguments)

    def get_tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        self._check_open()
        return self._launcher.model.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation config asks for. It applies only to requests that are given it."""
        self._check_open()
        config = getattr(self._launcher.model, "generation_config", None) or {}
        # The engine stops at the model's EOS anyway, and as a stop id it would outlast `ignore_eos`.
        return SamplingParams.from_generation_config({**config, "eos_token_id": None})

    @property
    def request_ids(self) -> Collection[str]:
        """A live view of the requests that have not finished."""
        return () if self._is_closed else self._lifecycle.request_ids

    @property
    def interrupted_outputs(self) -> list[RequestOutput]:
        """If the last `generate` or `chat` raised while it ran, its output for each prompt.

        Sequences that had not finished have their text so far, and the finish reason `abort`.
        """
        return self._interrupted_outputs

    @property
    def statistics(self) -> Statistics:
        """A copy of the totals so far."""
        return self._statistics.snapshot()

    def warmup(self, *, controllers: bool = True, logprobs: bool = True) -> None:
        """Compiles everything now, so that no step will. Turn off what no request will use, to save time."""
        self._check_open()
        self._scheduler.forget_finished()  # Compiling a copy may write to a free slot.
        with self._compile_notices:
            self._launcher.compile(controllers=controllers, logprobs=logprobs)

    def reload(self, model: Model) -> None:
        """Goes on with another model of the same tokens, such as one with new weights. Requests live on."""
        arguments.check_model(model)
        self._check_open()
        arguments.check_replacement(model, self._launcher.model, self._admission.max_length)
        arguments.check_overlap(self._must_overlap, model, has_drafter=False)
        with signals.held():
            self._release_device()
            self._launcher.attach(model)

    def close(self) -> None:
        """Aborts every request, and lets go of the cache, the sampler's state and the models."""
        if self._is_closed:
            return
        with signals.held():
            for request_id in list(self.request_ids):
                self.abort(request_id)
        self._is_closed = True
        try:
            self._release_device()
            self._hook.make_last_call()
            self._controllers.flush()
        finally:
            # Each of these leads to a model or its tokenizer.
            del self._admission, self._controllers, self._pending_outputs, self._lifecycle, self._streams
            del self._hook, self._launcher, self._overlap, self._finisher

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, request: LiveRequest) -> None:
        request.sharing_group = self._weights.sharing_group
        with signals.held():
            self._lifecycle.add(request)

    def _add_scoring(
        self, context: Prompt, continuations: Sequence[Prompt], logprobs: int, payload: Any, request_id: str
    ) -> None:
        request = scoring.admit_scoring(
            self._admission, request_id, context, continuations, logprobs, payload
        )
        arguments.warn_if_unread(payload, self._launcher.model)
        self._add(request)

    def _new_id(self) -> str:
        return next(name for name in self._own_ids if name not in self.request_ids)

    def _take_in_news(self) -> None:
        """Notices what has changed since the last step: the weights, controllers' prompts and streams."""
        if self._weights.has_changed(self._launcher.model):
            self._release_device()
        self._lifecycle.begin_opened()
        self._streams.advance()

    def _schedule_and_launch(self) -> StepInFlight:
        """With overlap, the last step has called the model for this one, and this one does for the next."""
        forward = self._overlap.take() or self._launcher.forward(self._schedule(Forecast()))
        in_flight = self._launcher.draw(forward)
        self._overlap.launch_after(in_flight, self._schedule)
        return in_flight

    def _schedule(self, forecast: Forecast) -> Schedule:
        """Picks a step's tokens, after those of the step in flight if there is one. It needs no device."""
        is_ready = self._controller_is_ready if len(self._controllers) else None
        schedule = self._scheduler.schedule(is_ready, forecast)
        if schedule.is_empty and forecast.schedule.is_empty and not self._pending_outputs:
            self._controllers.wait(_IDLE_SECONDS)
        return schedule

    def _controller_is_ready(self, sequence: Hashable) -> bool:
        return sequence not in self._controllers or self._controllers.is_ready(sequence)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        """Times and watches a step. If it fails, the device's arrays may be half written, and are dropped."""
        start = time.perf_counter()
        try:
            with self._compile_notices:
                yield
        except BaseException:
            self._release_device()
            raise
        finally:
            self._statistics.step_seconds += time.perf_counter() - start
            if not self._lifecycle.request_ids:
                self._overlap.drop()
                self._launcher.release_sampler_state()

    def _release_device(self) -> None:
        self._overlap.drop()
        self._scheduler.preempt_all()
        self._launcher.release()

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("the engine is closed")
