"""The runner's record of one request, which begins with its controller's `start`."""

from jax_sampling._util import checks
from jax_sampling.controllers.interface import Context, Controller
from jax_sampling.controllers.limits import ControllerLimits
from jax_sampling.controllers.runtime.workers import Call, Workers


class Opening:
    """A request whose controller is in `start`, which may rewrite the prompt."""

    def __init__(
        self, controller: Controller, context: Context, workers: Workers, limits: ControllerLimits
    ) -> None:
        self.controller, self.context, self.workers, self.limits = controller, context, workers, limits
        self.call = workers.submit(self._start)

    @property
    def ready(self) -> bool:
        """Whether `prompt_ids()` would answer at once."""
        return self.call.done or self.call.seconds > self.limits.max_call_seconds

    def prompt_ids(self) -> tuple[int, ...]:
        """Waits for the prompt to run. Raises `ValueError` if the controller failed."""
        self.workers.wait(lambda: self.call.done, self.limits.max_call_seconds - self.call.seconds)
        if error := self.failure(self.call):
            raise ValueError(error)
        return self.call.result

    def failure(self, call: Call) -> str | None:
        late = call.seconds >= self.limits.max_call_seconds
        reason = self.limits.overrun_message("max_call_seconds") if late else call.error
        return reason and self.message(reason)

    def message(self, reason: object) -> str:
        return f"the controller {type(self.controller).__name__} failed: {reason}"

    def _start(self) -> tuple[int, ...]:
        prompt_ids = self.controller.start(self.context)
        if prompt_ids is None:
            return self.context.prompt_ids
        if not (checked := checks.token_ids("the new prompt", prompt_ids, self.context.vocab_size)):
            raise ValueError("the new prompt must hold at least one token, got none")
        return checked
