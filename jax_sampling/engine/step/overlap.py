"""Keeps the device busy: the model runs the next step while the host finishes the last.

Only the model runs ahead, on tokens that are still being drawn. That step's own draw waits until the host
has seen them, so stop rules, controllers and the sampler's state work just as they do without overlap.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax_sampling.controllers import ControllerRunner
from jax_sampling.engine.device.batch import MOST_UPDATES
from jax_sampling.engine.requests.schedule import Forecast, Schedule
from jax_sampling.engine.requests.sequence import Phase, Sequence
from jax_sampling.engine.step.launch import Forward, Launcher, StepInFlight


class _Standing(NamedTuple):
    """All of a sequence that work launched ahead relies on. Any change but growth raises its attempt."""

    phase: Phase
    slot: int | None
    attempt: int
    length: int


class _Ahead(NamedTuple):
    forward: Forward
    expected: dict[Sequence, _Standing]
    in_prompt: set[Sequence]
    """Those whose prompt it runs, which may use up their payloads."""


def _standing(sequence: Sequence, coming: int = 0) -> _Standing:
    return _Standing(sequence.phase, sequence.slot, sequence.attempt, len(sequence.token_ids) + coming)


class Overlap:
    """Holds the forward pass that was launched ahead. Dropping it loses nothing but the device's time."""

    def __init__(self, launcher: Launcher, controllers: ControllerRunner) -> None:
        self._launcher, self._controllers = launcher, controllers
        self._ahead: _Ahead | None = None

    def launch_after(self, step: StepInFlight, schedule_for: Callable[[Forecast], Schedule]) -> None:
        """Starts the model on what will follow this step, if its sequences go on as expected."""
        if not self._launcher.takes_device_tokens or step.schedule.is_empty:
            return
        forecast = self._forecast(step)
        schedule = schedule_for(forecast)
        if not schedule.is_empty:
            expected = {s: _standing(s, len(forecast.coming.get(s, ()))) for s in schedule.sequences}
            drawn = None if step.output is None else step.output.token_ids
            in_prompt = set(filter(schedule.runs_prompt_of, expected))
            self._ahead = _Ahead(self._launcher.forward(schedule, drawn), expected, in_prompt)

    def take(self) -> Forward | None:
        """The pass launched ahead, without the sequences that have since ended, moved or been edited."""
        ahead, self._ahead = self._ahead, None
        if ahead is None:
            return None
        forward, expected, in_prompt = ahead
        for sequence, standing in expected.items():
            if _standing(sequence) != standing:
                if sequence in in_prompt:
                    sequence.num_payloads_given = 0
                forward.schedule.drop(sequence)
        return None if forward.schedule.is_empty and not forward.refusals else self._launcher.resume(forward)

    def drop(self) -> None:
        self._ahead = None

    def _forecast(self, step: StepInFlight) -> Forecast:
        forecast = Forecast(step.schedule)
        for row, (sequence, samples) in enumerate(zip(step.rows, step.plan.samples.tolist(), strict=True)):
            if sequence is None:
                continue
            if samples:
                forecast.coming[sequence], forecast.drawn_rows[sequence] = [0], row
            elif sequence in step.plan.answered:
                forced = self._controllers.forced_tokens(sequence)
                if 0 < len(forced) <= MOST_UPDATES:
                    forecast.coming[sequence] = list(forced)
        return forecast
