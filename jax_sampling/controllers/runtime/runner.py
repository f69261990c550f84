"""ControllerRunner: runs many controllers beside a model, in any loop."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_sampling._util import checks, signals
from jax_sampling._util.token_lookups import Tokenizer
from jax_sampling.controllers.interface import Context, Controller, Sample, Splice, Step
from jax_sampling.controllers.limits import ControllerLimits
from jax_sampling.controllers.logprobs import TokenLogprobs, read_logprobs
from jax_sampling.controllers.runtime.opening import Opening
from jax_sampling.controllers.runtime.plan import Edit, Plan
from jax_sampling.controllers.runtime.sequence import ControlledSequence
from jax_sampling.controllers.runtime.workers import Call, Workers
from jax_sampling.params import SamplingParams
from jax_sampling.params.stops import stop_ids


class ControllerRunner:
    """Runs the controllers of a batch in a decoding loop of your own. An `Engine` has one already.

    `start` admits a request, and `finish` ends a sequence. Each step between has three phases: `prepare`
    before the model runs, `collect` before the draw, and `resolve` after it. The caller names each sequence
    by a hashable key, and uses the runner from one thread at a time. `docs/controllers.md` has such a loop.

    Args:
        logits_width: The number of columns of the logits, by default the tokenizer's number of tokens.
        patience: The seconds that `collect` waits for a controller that has been quick so far. It does not
            wait for the others.
        max_logprobs: A controller that asks for more top entries than this fails.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        eos_token_ids: Iterable[int] = (),
        logits_width: int | None = None,
        limits: ControllerLimits | None = None,
        patience: float = 0.01,
        max_logprobs: int | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = len(tokenizer.token_bytes)
        self._eos_token_ids = checks.token_ids("eos_token_ids", eos_token_ids, self._vocab_size)
        self._width = checks.integer("logits_width", logits_width or self._vocab_size, self._vocab_size)
        self.limits = limits or ControllerLimits()
        self._patience = checks.real("patience", patience, 0)
        self._max_logprobs = None if max_logprobs is None else checks.integer("max_logprobs", max_logprobs, 0)
        self._workers = Workers()
        self._sequences: dict[Hashable, ControlledSequence] = {}
        self._last_calls: collections.deque[Call] = collections.deque()

    def __repr__(self) -> str:
        return f"ControllerRunner({len(self)} sequences, vocab_size={self._vocab_size})"

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._sequences

    def start(
        self,
        keys: Sequence[Hashable],
        controller: Controller,
        prompt_ids: Sequence[int],
        params: SamplingParams,
    ) -> Opening:
        """Admits a request, with a key for each child. If this raises, nothing has changed."""
        if not isinstance(controller, Controller):
            raise TypeError(f"controller must be an instance of Controller, got {controller!r:.100}")
        self._check_new(keys)
        checks.token_ids("stop_token_ids", params.stop_token_ids, self._vocab_size)
        context = Context(
            tokenizer=self._tokenizer,
            prompt_ids=checks.token_ids("the prompt", prompt_ids, self._vocab_size),
            params=params,
            stop_token_ids=frozenset(stop_ids(params, self._eos_token_ids)),
        )
        try:
            controller = context.copy_of(controller)
        except Exception as error:
            raise TypeError(
                f"controller must work with copy.deepcopy, or define __deepcopy__ to share a part: {error}"
            ) from error
        controller.check(context)
        opening = Opening(controller, context, self._workers, self.limits)
        self._sequences.update((key, ControlledSequence(opening, self._max_logprobs)) for key in keys)
        return opening

    def takes_drafts(self, key: Hashable) -> bool:
        """Whether it is worth proposing drafts for this sequence."""
        sequence = self._sequences[key]
        return sequence.released or sequence.opening.controller.supports_drafts

    def is_ready(self, key: Hashable) -> bool:
        """False while the controller works on an answer. A loop may leave its row out until then."""
        return self._sequences[key].ready

    def prepare(
        self, keys: Iterable[Hashable | None], draft_ids: Mapping[Any, Sequence[int]] | None = None
    ) -> None:
        """Phase 1, before the forward pass: sets these sequences' controllers to work, and does not wait.

        Keys without a controller are skipped. A controller is asked once, however often its row is prepared.
        """
        for key in keys:
            if (sequence := self._sequences.get(key)) is None:
                continue
            drafts = checks.token_ids("drafts", (draft_ids or {}).get(key), self._vocab_size)
            sequence.draft_ids = drafts
            if sequence.call is None:
                steps, sequence.untold = sequence.untold, []
                ask = functools.partial(sequence.ask, steps, drafts)
                sequence.call = self._workers.submit(ask, after=sequence.opening.call)

    def collect(self, keys: Sequence[Hashable | None], num_drafts: int | None = None) -> Plan:
        """Phase 2, once the logits are there: gathers the answers into arrays, with a row for each key.

        `num_drafts` is the k of `Sampler.verify`. Rows whose key has no controller are left free.
        """
        rows = {row: self._sequences[key] for row, key in enumerate(keys) if key in self._sequences}
        if unprepared := [keys[row] for row, sequence in rows.items() if sequence.call is None]:
            raise ValueError(f"prepare must come before collect, but was not called for {unprepared}")
        quick = [sequence for sequence in rows.values() if not sequence.is_slow]
        self._workers.wait(lambda: all(sequence.ready for sequence in quick), self._patience)

        arrays = _Arrays(len(keys), num_drafts, self._width, self._vocab_size)
        answered = set()
        for row, sequence in rows.items():
            call, ready = sequence.call, sequence.ready
            assert call is not None
            sequence.is_slow = not ready or call.seconds > self._patience
            if ready:
                answered.add(keys[row])
            arrays.fill(row, sequence, ready and not sequence.opening.failure(call))
        return arrays.plan(keys, frozenset(answered))

    def forced_tokens(self, key: Hashable) -> Sequence[int]:
        """Between `collect` and `resolve`: the tokens that the answer appends, if it does nothing else."""
        call = self._sequences[key].call
        action = call.result.action if call and call.result else None
        return action.token_ids if isinstance(action, Splice) and not action.backtrack else ()

    def resolve(self, plan: Plan, token_ids: Any = None, output: Any = None) -> dict[Hashable, Edit]:
        """Phase 3: the edit of each sequence whose controller has answered, given the tokens drawn.

        `token_ids` is `[rows]` or `[rows, k+1]`, padded with -1. Leave it out if no row samples.
        `output` is the `SamplerOutput`, which is needed unless `plan.max_logprobs` is None.
        """
        if token_ids is None:
            if any(
                draws and key in plan.answered for key, draws in zip(plan.keys, plan.samples, strict=True)
            ):
                raise ValueError("token_ids must be given, since the plan has rows that sample")
            token_ids = np.full(len(plan.keys), -1)
        drawn = np.asarray(token_ids)
        runs = (drawn[:, None] if drawn.ndim == 1 else drawn).tolist()
        logprobs = {} if plan.max_logprobs is None else self._read_logprobs(plan, runs, output)
        return {
            key: self._sequences[key].settle(
                [token_id for token_id in run if token_id >= 0], logprobs.get(key)
            )
            for key, run in zip(plan.keys, runs, strict=True)
            if key in plan.answered and key in self._sequences
        }

    def fork(self, key: Hashable, new_keys: Sequence[Hashable]) -> None:
        """Names branches 1 and up after an edit that forks. Branch 0 keeps `key`."""
        sequence = self._sequences[key]
        self._check_new(new_keys)
        if len(new_keys) != len(sequence.copies):
            raise ValueError(f"the fork needs {len(sequence.copies)} new keys, got {len(new_keys)}")
        copies, sequence.copies = sequence.copies, ()
        for branch, (new_key, steering) in enumerate(zip(new_keys, copies, strict=True), start=1):
            untold = [Step(branch=branch)]
            self._sequences[new_key] = dataclasses.replace(sequence, steering=steering, untold=untold)

    def finish(self, key: Hashable, reason: str, output_length: int | None = None) -> None:
        """Forgets a sequence that has ended, and starts its last call. Unknown keys are skipped.

        Give `output_length` if a stop or `max_tokens` may have cut the last edit short.
        """
        if (sequence := self._sequences.pop(key, None)) is None:
            return
        steps = sequence.untold
        if output_length is not None and output_length < sequence.output_length:
            steps = [*steps, Step(removed=sequence.output_length - output_length)]
        last_call = functools.partial(sequence.last_call, steps, reason)
        self._next_due_call()
        self._last_calls.append(self._workers.submit(last_call, after=sequence.call or sequence.opening.call))

    def wait(self, seconds: float, keys: Iterable[Hashable] | None = None) -> None:
        """For a loop with nothing else to do: sleeps until some working controller answers, or time is up.

        With `keys`, it looks at those sequences alone.
        """
        sequences = self._sequences.values() if keys is None else map(self._sequences.__getitem__, keys)
        working = [s.call or s.opening.call for s in sequences]
        working = [call for call in working if not call.done]
        if working:
            self._workers.wait(lambda: any(call.done for call in working), seconds)

    def flush(self) -> None:
        """Waits for the last calls of finished sequences, except those of controllers past their limit."""
        while self._next_due_call():
            with signals.held():  # An exception within a wait can leave its lock in the wrong state.
                self._workers.wait(lambda: self._last_calls[0].done, 0.05)

    def _read_logprobs(self, plan: Plan, runs: list[list[int]], output: Any) -> dict[Hashable, TokenLogprobs]:
        """For those that asked. They previewed no draft, so each has drawn one token."""
        _check_output(plan, output)
        output, entries = jax.device_get(output), {}
        for row, key in enumerate(plan.keys):
            sample = self._sequences[key].sample if key in plan.answered and key in self._sequences else None
            if sample and sample.logprobs is not None and plan.samples[row] and runs[row][0] >= 0:
                index = (row, 0) if output.logprobs.ndim == 2 else row
                entries[key] = read_logprobs(output, index, runs[row][0], sample.logprobs, sample.entropy)
        return entries

    def _next_due_call(self) -> Call | None:
        """Forgets the oldest last calls, up to one that is still worth waiting for."""
        while self._last_calls and not self._is_due(self._last_calls[0]):
            self._last_calls.popleft()
        return self._last_calls[0] if self._last_calls else None

    def _is_due(self, call: Call) -> bool:
        running = call
        while (earlier := running.after) is not None and not earlier.done:
            running = earlier
        waits = running.after is not None  # Its turn has come, and its clock is about to start.
        return not call.done and (waits or running.seconds < self.limits.max_call_seconds)

    def _check_new(self, keys: Sequence[Hashable]) -> None:
        if len(set(keys)) < len(keys) or any(key is None or key in self._sequences for key in keys):
            raise ValueError(f"keys must be new, distinct and not None, got {keys!r:.200}")


def _check_output(plan: Plan, output: Any) -> None:
    top = getattr(output, "top_logprobs", None)
    if top is None or top.shape[-1] < plan.max_logprobs or (plan.entropy and output.entropy is None):
        raise ValueError(
            "a controller asks for probabilities, so output must be that of a draw with "
            f"max_logprobs={plan.max_logprobs} or more, and entropy={plan.entropy}"
        )


class _Arrays:
    """A plan's arrays, each made only when a row needs it."""

    def __init__(self, num_rows: int, num_drafts: int | None, width: int, vocab_size: int) -> None:
        self._num_drafts, self._width, self._vocab_size = num_drafts, width, vocab_size
        self._shape = (num_rows, (num_drafts or 0) + 1)
        self._samples = np.ones(num_rows, bool)
        self._draft_counts = np.full(num_rows, num_drafts or 0, np.int32)
        self._bitmasks: dict[tuple[int, int], Any] = {}
        self._biases: dict[tuple[int, int], Any] = {}
        self._temperatures = np.full(num_rows, np.nan, np.float32)
        self._max_logprobs: int | None = None
        self._entropy = False

    def fill(self, row: int, sequence: ControlledSequence, has_answer: bool) -> None:
        answer = sequence.call.result if has_answer and sequence.call else None
        if answer is None or not isinstance(sample := answer.action, Sample):
            self._samples[row], self._draft_counts[row] = False, 0
            return
        # A row that had to wait may come back with other drafts than those it previewed.
        bitmasks = [sample.bitmask]
        for previewed, draft_id, bitmask in zip(
            answer.draft_ids, sequence.draft_ids[: self._shape[1] - 1], answer.draft_bitmasks, strict=False
        ):
            if previewed != draft_id:
                break
            bitmasks.append(bitmask)
        self._draft_counts[row] = len(bitmasks) - 1
        self._bitmasks.update(((row, i), mask) for i, mask in enumerate(bitmasks) if mask is not None)
        if sample.bias is not None:
            self._biases[row, 0] = sample.bias
        if sample.logprobs is not None:
            self._max_logprobs = max(self._max_logprobs or 0, min(sample.logprobs, self._vocab_size))
            self._entropy |= sample.entropy
        if sample.temperature is not None:
            sequence.temperature = min(sample.temperature, checks.FLOAT32_MAX)
        if sequence.temperature is not None:
            self._temperatures[row] = sequence.temperature

    def plan(self, keys: Sequence[Hashable | None], answered: frozenset[Hashable]) -> Plan:
        words = len(next(iter(self._bitmasks.values()), ()))
        return Plan(
            keys=tuple(keys),
            answered=answered,
            samples=self._samples,
            draft_counts=self._draft_counts,
            bitmask=self._stack(self._bitmasks, words, np.int32(-1)),
            bias=self._stack(self._biases, self._width, np.float32(0)),
            temperature=None if np.isnan(self._temperatures).all() else self._temperatures,
            max_logprobs=self._max_logprobs,
            entropy=self._entropy,
        )

    def _stack(self, parts: Mapping[tuple[int, int], Any], width: int, blank: Any) -> np.ndarray | None:
        if not parts:
            return None
        array = np.full((*self._shape, width), blank)
        for (row, position), part in parts.items():
            array[row, position, : len(part)] = part
        return array[:, 0] if self._num_drafts is None else array
