"""Finds the messages that a template leaves out, such as those of a role that it does not know."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jax_sampling_models.chat.messages import Arguments, Message, Parts
from jax_sampling_models.chat.notices import warn
from jax_sampling_models.chat.template import Template

# Digits come through every filter that templates apply to text.
_LABEL = "90210731{}13701209"
_LABELS = re.compile(_LABEL.format(r"(\d+?)"))


def warn_of_omissions(template: Template, messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
    """Renders a label in place of each content and call, since a template may trim or escape the real one."""
    for field in ("tool_calls", "function_call", "refusal", "tools"):
        if not template.knows(field) and any(message.get(field) for message in messages):
            warn(f"the chat template never reads a message's {field!r}, so the model does not see it")
    labelled: list[Message] = []
    callers: dict[str, Any] = {}
    for index, message in enumerate(messages):
        labelled.append(message | {"content": _labelled(message["content"], _LABEL.format(index))})
        if template.knows("tool_calls") and isinstance(calls := message.get("tool_calls"), list):
            numbers = [str(len(messages) + len(callers) + offset) for offset in range(len(calls))]
            callers |= dict.fromkeys(numbers, message["role"])
            labelled[-1]["tool_calls"] = list(map(_labelled_call, calls, numbers))
    try:
        shown = set(_LABELS.findall(template.render({**variables, "messages": labelled})))
    except ValueError:
        return  # It demands something of the contents, so it does read them.
    missing = [each for index, each in enumerate(messages) if each["content"] and str(index) not in shown]
    for role in dict.fromkeys(f"{message['role']!r:.80}" for message in missing):
        warn(f"the chat template leaves out the content of a message whose role is {role}")
    for role in dict.fromkeys(f"{role!r:.80}" for number, role in callers.items() if number not in shown):
        warn(f"the chat template leaves out a tool call of a message whose role is {role}")


def _labelled_call(call: Any, number: str) -> Any:
    label = _LABEL.format(number)
    if not isinstance(call, Mapping):
        return _labelled(call, label)
    if isinstance(function := call.get("function"), Mapping):
        return {**call, "function": _labelled_call(function, number)}
    if "name" not in call:
        return _labelled(call, label)
    arguments = Arguments({label: label})  # Some templates write these without the name.
    arguments.as_text = label
    return {**call, "name": label, "arguments": arguments}


def _labelled(content: Any, label: str) -> Any:
    """The label in the content's own form, which templates branch on."""
    if not content:
        return content
    if isinstance(content, Parts):
        return Parts.of(label)
    if isinstance(content, str):
        return label
    if isinstance(content, Mapping):
        return dict.fromkeys(content, label)
    if isinstance(content, list | tuple):
        return [_labelled(content[0] or label, label)]
    return int(label)
