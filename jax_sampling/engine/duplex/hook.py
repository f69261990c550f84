"""The engine's calls of a model's `prepare_duplex_sampling`."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_sampling.controllers import Plan
from jax_sampling.engine.device.batch import Rows, RunningBatch
from jax_sampling.engine.duplex.tracker import DuplexTracker
from jax_sampling.engine.protocols import Model
from jax_sampling.engine.requests.lifecycle import Lifecycle
from jax_sampling.engine.requests.sequence import Phase
from jax_sampling.sampler import SamplerState


class DuplexHook:
    """Shows the model the duplex rows of each draw, and tells it once when the last has left."""

    def __init__(self, model: Model, lifecycle: Lifecycle, batch: RunningBatch) -> None:
        self._tracker = DuplexTracker(model)
        self._lifecycle, self._batch, self._width = lifecycle, batch, model.logits_width

    def attach(self, model: Model) -> None:
        self._tracker.attach(model)

    def prepare_sampling(
        self, logits: Float[Array, "rows *positions width"] | None, rows: Rows, plan: Plan
    ) -> Float[Array, "rows *positions width"] | None:
        """The logits after the model's hook. Beside drafts it gets each row's first position."""
        if not self._tracker.has_hook:
            return logits
        keys = [sequence if samples else None for sequence, samples in zip(rows, plan.samples, strict=True)]
        if logits is None or not any(keys):
            self.make_last_call()
            return logits
        self._tracker.clear()
        duplex = [sequence for sequence in keys if sequence and sequence.request.is_duplex]
        if not duplex and (not self._tracker.owes_last_call or self._has_running_segment()):
            return logits
        for sequence in duplex:
            self._tracker.track(
                sequence,
                request_id=sequence.child.request_id,
                session_id=sequence.request.session_id,
                seq=sequence.seq,
                payload=sequence.payload,
                max_tokens=sequence.params.max_tokens,
            )
        if logits.ndim == 2:
            return self._tracker.prepare(logits, self._batch.running.read(), keys)
        return logits.at[:, 0].set(self._tracker.prepare(logits[:, 0], self._batch.running.read(), keys))

    def last_call_is_due(self) -> bool:
        """The hook's last call comes with the next sampling, unless there may never be one."""
        return self._tracker.owes_last_call and not any(
            request.is_duplex for request in self._lifecycle.streams
        )

    def make_last_call(self) -> None:
        """If it is due, calls the hook on a batch of one empty row."""
        if self.last_call_is_due():
            self._tracker.clear()
            self._tracker.prepare(*self._empty_batch(), [None])

    def compile(self, logits: Float[Array, "rows *positions width"]) -> None:
        """Runs the engine's own operations around the hook, but not the hook."""
        if self._tracker.has_hook:
            self._empty_batch()
            if logits.ndim == 3:
                logits.at[:, 0].set(logits[:, 0])

    def _empty_batch(self) -> tuple[Float[Array, "1 width"], SamplerState]:
        return jnp.zeros((1, self._width)), self._batch.empty_state(1)

    def _has_running_segment(self) -> bool:
        """A stream that sits out a step, for its controller or for a slot, has not left."""
        streams = (request for request in self._lifecycle.streams if request.is_duplex)
        return any(sequence.phase is Phase.ACTIVE for request in streams for sequence in request.sequences)
