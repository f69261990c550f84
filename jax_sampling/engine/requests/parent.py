"""ParentRequest: a request's children, and which of their outputs its caller sees. It needs no Engine."""

import copy
import dataclasses
import functools
import secrets
from typing import Any

from jax_sampling._util import reprs
from jax_sampling.engine.outputs.results import CompletionOutput, stream_of
from jax_sampling.params import OutputKind, SamplingParams


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ChildRequest:
    """One sequence to run. Key your tables by this object, since a caller may choose the same id."""

    request_id: str
    index: int
    params: SamplingParams
    payload: Any


class ParentRequest:
    """Splits a request into children with n = 1, and gathers their outputs.

    >>> parent = ParentRequest("a", SamplingParams(n=2, seed=7, output_kind="final_only"))
    >>> [(child.request_id, child.params.seed) for child in parent.children]
    [('0_a', 7), ('1_a', 8)]
    >>> parent.record(CompletionOutput(index=1, text="no", token_ids=[4], finish_reason="stop"))
    []
    >>> last = CompletionOutput(index=0, text="yes!", token_ids=[5, 6], finish_reason="stop")
    >>> [output.text for output in parent.record(last)], parent.finished, parent.longest_output
    (['yes!', 'no'], True, 2)
    """

    def __init__(self, request_id: str, params: SamplingParams, payload: Any = None) -> None:
        self.request_id = request_id
        self.params = params
        self.seed = secrets.randbits(63) if params.seed is None else params.seed
        self.longest_output = 0
        self.is_delta = params.output_kind is OutputKind.DELTA
        self.is_final_only = params.output_kind is OutputKind.FINAL_ONLY
        self.payload = own_copy("payload", payload)
        self.children = tuple(
            self._child(f"{index}_{request_id}" if params.n > 1 else request_id, index, prompt_logprobs=None)
            for index in range(params.n)
        )
        self._lengths: dict[tuple[int, tuple[int, ...]], int] = {(index, ()): 0 for index in range(params.n)}
        self._held: list[CompletionOutput] = []

    def __repr__(self) -> str:
        return reprs.call(self, request_id=self.request_id, params=self.params, unfinished=len(self._lengths))

    @property
    def needs_warm_up(self) -> bool:
        """Whether to run `warm_up` first. A lone child can just as well run the prompt itself."""
        return self.params.n > 1 or self.params.max_tokens == 0 or self.params.prompt_logprobs is not None

    @functools.cached_property
    def warm_up(self) -> ChildRequest:
        """Runs the prompt once for all children, and generates nothing. Do not `record` it."""
        return self._child(f"warm-up_{self.request_id}", 0, max_tokens=0, min_tokens=0)

    @property
    def unfinished(self) -> list[tuple[int, tuple[int, ...]]]:
        """The index and branch of each sequence that has yet to end, and that an abort must end."""
        return list(self._lengths)

    @property
    def finished(self) -> bool:
        """Whether every child and branch has ended."""
        return not self._lengths

    def record(self, output: CompletionOutput, *, goes_on: bool = False) -> list[CompletionOutput]:
        """Takes in a child's output, of the request's `output_kind`, and returns what the caller gets now.

        `goes_on` says that the output ends a duplex segment, but not the child.
        Whatever comes after a child's end is dropped.
        """
        key = output.index, output.branch
        if key not in self._lengths:
            return []
        length = len(output.token_ids)
        if self.is_delta:
            length += self._lengths[key] - output.retracted_tokens
        if output.finish_reason is None:
            self._lengths[key] = length
            return [] if self.is_final_only else [output]

        self.longest_output = max(self.longest_output, length)
        if goes_on:
            self._lengths[key] = 0
            return [output]
        del self._lengths[key]
        if not self.is_final_only:
            return [output]
        self._held.append(output)
        if not self.finished:
            return []
        outputs, self._held = sorted(self._held, key=stream_of), []
        return outputs

    def fork(self, index: int, branch: tuple[int, ...], num_branches: int) -> None:
        """Puts several branches in the place of one sequence."""
        del self._lengths[index, branch]
        self._lengths.update(((index, (*branch, taken)), 0) for taken in range(num_branches))

    def _child(self, request_id: str, index: int, **changes: Any) -> ChildRequest:
        seed = (self.seed + index + 2**63) % 2**64 - 2**63
        extra_args = own_copy("extra_args", self.params.extra_args)
        params = self.params.replace(n=1, seed=seed, extra_args=extra_args, **changes)
        payload = own_copy("payload", self.payload)
        return ChildRequest(request_id=request_id, index=index, params=params, payload=payload)


def own_copy(name: str, value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise TypeError(f"{name} must work with copy.deepcopy, got {value!r:.100}: {error}") from error
