"""One call of `Engine.generate` or `score`: its own requests, among any others that the engine is running."""

from collections.abc import Callable, Iterable
from typing import Any

from jax_sampling._util import signals
from jax_sampling.engine.outputs.results import FinishReason, RequestOutput
from jax_sampling.engine.requests.lifecycle import Lifecycle
from jax_sampling.engine.requests.pending_outputs import PendingOutputs
from jax_sampling.params import OutputKind, SamplingParams


class Generation:
    """Collects the final outputs of some requests, and keeps those of all others for their own callers."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        pending_outputs: PendingOutputs,
        new_id: Callable[[], str],
        step: Callable[[], list[RequestOutput]],
    ) -> None:
        self._lifecycle, self._pending_outputs = lifecycle, pending_outputs
        self._new_id, self._step = new_id, step
        self._own: dict[str, None] = {}
        self._finished: dict[str, RequestOutput] = {}
        self._others: list[RequestOutput] = []
        self._has_started = False

    def run(self, adders: Iterable[Callable[[str], None]]) -> None:
        """Steps until its requests have finished. Each of `adders` queues one under the id that it gets."""
        try:
            for add in adders:
                request_id = self._new_id()
                self._own[request_id] = None
                with signals.let_through():
                    add(request_id)
            self._has_started = True
            while len(self._finished) < len(self._own):
                self._collect(self._step())
        finally:
            self._end()

    def count_finished(self) -> int:
        return len(self._finished)

    def count_ended_sequences(self) -> int:
        """Of requests that do not fork. It is safe to call from another thread."""
        live = filter(None, map(self._lifecycle.find, list(self._own)))
        ended = sum(request.parent.params.n - len(request.sequences) for request in live)
        return ended or sum(len(output.outputs) for output in list(self._finished.values()))

    @property
    def outputs(self) -> list[RequestOutput]:
        """After `run`, one for each request, or none if one of them was refused."""
        return [self._finished[request_id] for request_id in self._own] if self._has_started else []

    def _collect(self, outputs: Iterable[RequestOutput]) -> None:
        for output in outputs:
            if output.request_id in self._own:
                self._finished[output.request_id] = output
            else:
                self._others.append(output)

    def _end(self) -> None:
        """Aborts the requests that have not finished."""
        for request in filter(None, map(self._lifecycle.find, self._own)):
            request.is_withdrawn = not self._has_started
            self._lifecycle.end_request(request, FinishReason.ABORT)
        self._collect(self._pending_outputs.take())
        self._pending_outputs.put_back(self._others)


def final_only(params: Any) -> Any:
    """Anything but parameters is left for admission to refuse."""
    params = SamplingParams() if params is None else params
    return params.replace(output_kind=OutputKind.FINAL_ONLY) if isinstance(params, SamplingParams) else params
