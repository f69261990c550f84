"""The second part of a step: from a schedule to work in flight on the device."""

import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int32

from jax_sampling._util import signals
from jax_sampling.controllers import ControllerRunner, Plan
from jax_sampling.engine.device.batch import Rows, RunningBatch
from jax_sampling.engine.device.model_runner import ModelRunner
from jax_sampling.engine.device.prompt_scorer import PromptScorer
from jax_sampling.engine.device.reporting import Reporting
from jax_sampling.engine.device.running_state import RunningState
from jax_sampling.engine.device.sampler_runner import SamplerRunner
from jax_sampling.engine.drafting.drafters import Drafter
from jax_sampling.engine.drafting.speculation import Proposal, Speculator
from jax_sampling.engine.duplex.hook import DuplexHook
from jax_sampling.engine.protocols import Model
from jax_sampling.engine.requests.schedule import Feed, Schedule
from jax_sampling.engine.requests.sequence import Sequence
from jax_sampling.engine.shapes import Shapes
from jax_sampling.ops.draw.rejection import check_rejection
from jax_sampling.sampler import Sampler, SamplerOutput

type Logits = Float[Array, "rows *positions width"]


_POLL_SECONDS = 0.001


class Scores(NamedTuple):
    feeds: dict[Sequence, Feed]
    calls: list[Any]
    """The logprobs of those feeds, from each call of the model."""


class Forward(NamedTuple):
    """A step whose model has been called, and whose draw has not."""

    schedule: Schedule
    rows: Rows
    proposal: Proposal
    logits: Logits | None
    scores: Scores
    refusals: dict[Sequence, str]
    """Why the model would not take these sequences' payloads. They have left the schedule."""


class StepInFlight(NamedTuple):
    """All that is needed to finish a step. The device may still be computing `output` and `scores`."""

    schedule: Schedule
    rows: Rows
    proposal: Proposal
    plan: Plan
    output: SamplerOutput | None
    """None if no row draws."""
    scores: Scores
    refusals: dict[Sequence, str]


class Launcher:
    """Runs schedules on the device. All that it keeps there can be rebuilt from the sequences' tokens."""

    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        shapes: Shapes,
        *,
        reporting: Reporting,
        drafter: Drafter | None,
        batch: RunningBatch,
        controllers: ControllerRunner,
        hook: DuplexHook,
        overlap: bool | None,
    ) -> None:
        self._overlap = overlap
        self._sampler, self._shapes, self._batch = sampler, shapes, batch
        self._controllers, self._hook = controllers, hook
        self._drafter = None if drafter is None else drafter.bind(model, shapes)
        self._speculator = Speculator(self._drafter, sampler, batch, controllers)
        self._model_runner = ModelRunner(model, shapes)
        self._scorer = PromptScorer(self._model_runner, shapes, reporting.max_logprobs)
        check_rejection(rejection := getattr(self._drafter, "rejection", Drafter.rejection))
        self._sampler_runner = SamplerRunner(sampler, reporting, rejection)

    def forward(self, schedule: Schedule, drawn: Int32[Array, " rows"] | None = None) -> Forward:
        """Dispatches the model. Like `draw`, it changes no sequence and no statistic.

        It does not wait for the device, unless a drafter waits for its drafts, as `ModelDrafter` does.
        """
        with signals.let_through():
            for copy in schedule.copies.values():
                self._model_runner.copy_prefix(*copy)
            refusals = self._give_payloads(schedule)
            rows = self._batch.arrange(schedule.sampled)
            proposal = self._speculator.propose(rows)
            self._start_controllers(rows, proposal)
            logits = self._call_model(schedule, rows, proposal, drawn)
            scores = Scores(dict(schedule.scored), self._scorer.score(schedule.scored))
        return Forward(schedule, rows, proposal, logits, scores, refusals)

    def resume(self, forward: Forward) -> Forward:
        """Readies a pass that was launched ahead for its draw, now that the step before it has finished."""
        sampled = forward.schedule.sampled
        rows = [sequence if sequence in sampled else None for sequence in forward.rows]
        self._start_controllers(rows, forward.proposal)
        with signals.let_through():
            self._batch.catch_up()
        return forward._replace(rows=rows)

    def draw(self, forward: Forward) -> StepInFlight:
        """Dispatches the draw. It waits for the logits only as long as a controller has not answered, or if
        the model's duplex hook reads them.
        """
        schedule, rows, proposal, logits, scores, refusals = forward
        with signals.let_through():
            plan = self._collect(logits, rows, proposal)
            output = self._draw(self._hook.prepare_sampling(logits, rows, plan), rows, plan, proposal)
        return StepInFlight(schedule, rows, proposal, plan, output, scores, refusals)

    def compile(self, *, controllers: bool, logprobs: bool) -> None:
        """Runs every program that a step may, on padding alone."""
        if logprobs:
            self._scorer.compile()
        for num_rows in self._shapes.row_buckets:
            logits = self._model_runner.compile(num_rows)
            self._batch.stay_beside(logits)
            state = RunningState(self._sampler, self._batch.compile(num_rows))
            forms: list[tuple[Logits, Array | None]] = [(logits, None)]
            if self._drafter is not None:
                positions = self._shapes.num_drafts + 1
                logits = self._model_runner.compile(num_rows * positions).reshape(num_rows, positions, -1)
                forms.append((logits, self._drafter.warm_up(self._sampler, state.read()).logprobs))
            for logits, draft_logprobs in forms:
                self._hook.compile(logits)
                output = self._sampler_runner.compile(
                    state, logits, draft_logprobs, controllers=controllers, logprobs=logprobs
                )
            if self.takes_device_tokens:
                self._model_runner.compile_ahead(output.token_ids)

    @property
    def model(self) -> Model:
        return self._model_runner.model

    @property
    def takes_device_tokens(self) -> bool:
        """Whether `forward` may be given tokens that are still being drawn. A drafter cannot use those."""
        can = self._drafter is None and getattr(self.model, "takes_device_tokens", False)
        return can and self._overlap is not False

    def attach(self, model: Model) -> None:
        """Goes on with another model. Call `release` first, since the cache is the old one's."""
        self._model_runner.model = model
        self._hook.attach(model)

    def release(self) -> None:
        """Frees the cache, the sampler's state and the drafter's memory."""
        self._model_runner.release()
        self.release_sampler_state()
        if self._drafter is not None:
            self._drafter.release()

    def release_sampler_state(self) -> None:
        self._batch.release()

    def _give_payloads(self, schedule: Schedule) -> dict[Sequence, str]:
        answers = {s: self._model_runner.give_payloads(*given) for s, given in schedule.payloads.items()}
        refusals = {sequence: answer for sequence, answer in answers.items() if answer is not None}
        for sequence in refusals:
            schedule.drop(sequence)
        return refusals

    def _start_controllers(self, rows: Rows, proposal: Proposal) -> None:
        if len(self._controllers):
            with signals.held():
                self._controllers.prepare(rows, proposal.token_ids)

    def _call_model(
        self, schedule: Schedule, rows: Rows, proposal: Proposal, drawn: Int32[Array, " rows"] | None
    ) -> Logits | None:
        if not rows and not schedule.prefills:
            return None
        feeds = [*proposal.feeds(rows, schedule.sampled), *schedule.prefills.values()]
        num_logits = len(rows) * proposal.num_positions or self._shapes.rows(0)
        logits = self._model_runner.forward(feeds, num_logits, drawn)
        return (
            logits if proposal.num_drafts is None else logits.reshape(len(rows), proposal.num_positions, -1)
        )

    def _collect(self, logits: Logits | None, rows: Rows, proposal: Proposal) -> Plan:
        """The controllers' answers. They have for as long as the model takes, and a moment more."""
        controllers = self._controllers
        if not len(controllers):
            return _free_plan(len(rows), proposal.num_drafts)
        controlled = [sequence for sequence in rows if sequence in controllers]
        logits_are_there = getattr(logits, "is_ready", lambda: True)
        while not (all(map(controllers.is_ready, controlled)) or logits_are_there()):
            with signals.held():
                controllers.wait(_POLL_SECONDS, controlled)
        with signals.held():
            return controllers.collect(rows, proposal.num_drafts)

    def _draw(
        self, logits: Logits | None, rows: Rows, plan: Plan, proposal: Proposal
    ) -> SamplerOutput | None:
        if logits is None or not any(s and samples for s, samples in zip(rows, plan.samples, strict=True)):
            return None
        self._batch.stay_beside(logits)
        return self._sampler_runner.draw(
            self._batch.running, logits, rows, plan, proposal.draft_ids(rows, plan), proposal.logprobs
        )


@functools.cache
def _free_plan(num_rows: int, num_drafts: int | None) -> Plan:
    """The plan of a step with no controller."""
    return Plan(
        keys=(None,) * num_rows,
        answered=frozenset(),
        samples=np.ones(num_rows, bool),
        draft_counts=np.full(num_rows, num_drafts or 0, np.int32),
        bitmask=None,
        bias=None,
        temperature=None,
    )
