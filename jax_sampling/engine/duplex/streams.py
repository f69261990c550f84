"""The input of duplex streams, and the segments that it starts and ends."""

from typing import Any

from jax_sampling._util import checks
from jax_sampling.engine.outputs.results import FinishReason
from jax_sampling.engine.requests.admission import Admission
from jax_sampling.engine.requests.lifecycle import Lifecycle
from jax_sampling.engine.requests.parent import own_copy
from jax_sampling.engine.requests.prompts import Prompt
from jax_sampling.engine.requests.sequence import Chunk, LiveRequest, Payload, Phase, Sequence


class Streams:
    """Input is queued, and each chunk starts a segment. So the tokens do not depend on when it arrives."""

    def __init__(self, admission: Admission, lifecycle: Lifecycle) -> None:
        self._admission, self._lifecycle = admission, lifecycle

    def set_duplex(self, request_id: str, duplex: bool) -> None:
        request = self._live(request_id)
        self._lifecycle.set_duplex(request, self._admission.checked_duplex(duplex, request.parent.params))

    def append(
        self, request_id: str, tokens: Prompt, seq: int, payload: Any, interrupt: bool, final: bool
    ) -> None:
        request, admission = self._live(request_id), self._admission
        if checks.integer("seq", seq, request.last_seq or 0) == request.last_seq:
            return
        if not request.takes_input:
            why = "its input has ended" if request.is_duplex else "it is not duplex"
            raise ValueError(f"request {request_id!r} cannot take seq {seq}: {why}")
        chunk = Chunk(
            token_ids=admission.encode("the appended input", tokens, add_special_tokens=False),
            seq=int(seq),
            payload=own_copy("payload", payload),
            interrupts=checks.boolean("interrupt", interrupt),
        )
        for sequence in request.sequences:
            length = len(sequence.token_ids) or len(request.prompt_token_ids)
            admission.check_prompt(
                length + sequence.inputs.num_tokens + len(chunk.token_ids), sequence.params
            )
        request.input_ended, request.last_seq = checks.boolean("final", final), chunk.seq
        for sequence in request.sequences:
            sequence.inputs.append(chunk)
        self._lifecycle.note_change(request.sequences)

    def end_input(self, request_id: str) -> None:
        request = self._live(request_id)
        if not request.is_duplex:
            raise ValueError(f"request {request_id!r} has no input to end: it is not duplex")
        request.input_ended = True
        self._lifecycle.note_change(request.sequences)

    def has_work(self) -> bool:
        return any(map(_can_move, self._lifecycle.changed_streams))

    def advance(self) -> None:
        """Interrupts, starts and ends segments, as the input asks."""
        for sequence in list(self._lifecycle.changed_streams):
            while _can_move(sequence):
                self._move(sequence)
        self._lifecycle.forget_changes()

    def _live(self, request_id: str) -> LiveRequest:
        if (request := self._lifecycle.find(request_id)) is None:
            raise ValueError(f"request_id must name a request that has not finished, got {request_id!r}")
        return request

    def _move(self, sequence: Sequence) -> None:
        if sequence.phase is Phase.ACTIVE:
            self._lifecycle.end_segment(sequence, FinishReason.ABORT)
        elif sequence.inputs:
            self._start_segment(sequence, sequence.inputs.take())
        else:
            self._lifecycle.end(sequence, FinishReason.STOP)

    def _start_segment(self, sequence: Sequence, chunk: Chunk) -> None:
        prompt_ids = sequence.token_ids + chunk.token_ids
        sequence.phase, sequence.seq = Phase.STARTING, chunk.seq
        sequence.payload = own_copy("payload", chunk.payload)
        if chunk.payload is not None:
            sequence.payloads += (Payload(len(sequence.token_ids), chunk.payload),)
        try:
            self._admission.check_prompt(len(prompt_ids), sequence.params)
            self._lifecycle.open([sequence], prompt_ids)
        except Exception as error:  # A controller's `check` is user code, and there is no caller to refuse.
            self._lifecycle.end(sequence, FinishReason.ERROR, str(error))


def _can_move(sequence: Sequence) -> bool:
    if sequence.phase is Phase.AWAITING_INPUT:
        return bool(sequence.inputs) or not sequence.request.takes_input
    return sequence.phase is Phase.ACTIVE and sequence.inputs.num_interrupts > 0
