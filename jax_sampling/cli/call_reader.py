"""Finds the tool calls in a finished output. Only text that their grammar steered can hold one."""

import dataclasses
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax_sampling.controllers import ToolCall, ToolCalls
    from jax_sampling.engine import CompletionOutput
    from jax_sampling.engine.protocols import Tokenizer

_END_OF_THOUGHT = "</think>"


@dataclasses.dataclass(frozen=True)
class CallReader:
    tools: "ToolCalls"
    has_thinking_budget: bool
    """The grammar then starts after the thought, so a call within that is only text."""

    def read(
        self, prompt_ids: Sequence[int], output: "CompletionOutput", tokenizer: "Tokenizer"
    ) -> tuple[str, list["ToolCall"]]:
        """The text outside the calls, and the calls."""
        thinks = self.has_thinking_budget and not _turns_thinking_off(prompt_ids, tokenizer)
        thought = _thought(output, tokenizer) if thinks else ""
        content, calls = self.tools.parse(output.text[len(thought) :])
        for call in calls:
            _check_numbers(call)
        return thought + content, calls


def _check_numbers(call: "ToolCall") -> None:
    """JSON allows 1e999, but that is read as infinity, which JSON cannot write."""
    try:
        json.dumps(call.arguments, allow_nan=False)
    except ValueError:
        raise ValueError(
            f"the model called {call.name!r:.100} with a number that is too large for a 64-bit float; "
            "give the tool's numbers a minimum and a maximum"
        ) from None


def _turns_thinking_off(prompt_ids: Sequence[int], tokenizer: "Tokenizer") -> bool:
    prompt = b"".join(tokenizer.token_bytes[token_id] for token_id in prompt_ids)
    return prompt.rstrip().endswith(_END_OF_THOUGHT.encode())


def _thought(output: "CompletionOutput", tokenizer: "Tokenizer") -> str:
    """The start of the text, up to the thought's end. That is all of it if the thought was cut short."""
    head, end, _ = output.text.partition(_END_OF_THOUGHT)
    if end:
        return head + end
    shown = bytearray()  # The marker may be a special token, which the text leaves out.
    for token_id in output.token_ids:
        data = tokenizer.token_bytes[token_id]
        if token_id not in tokenizer.special_token_ids:
            shown += data
        elif data == _END_OF_THOUGHT.encode():
            return output.text[: len(shown.decode(errors="replace"))]
    return output.text
