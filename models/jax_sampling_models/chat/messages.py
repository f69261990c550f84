"""Messages as OpenAI's API has them, brought into the form that templates are written for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jax_sampling_models.chat.notices import warn
from jax_sampling_models.chat.template import Template

type Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TOOL_ROLES = ("tool", "ipython")
_TEXT_FIELD_OF_PART = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}


class Parts(list[dict[str, Any]]):
    """Content as text parts, as opposed to a list that is a tool's data.

    A template may loop over one role's parts and print or concatenate another's, so they are text too.
    """

    @classmethod
    def of(cls, text: str) -> "Parts":
        return cls([{"type": "text", "text": text}])

    def __str__(self) -> str:
        return "\n".join(part["text"] for part in self if part["text"])

    def __add__(self, other: Any) -> Any:
        return str(self) + other if isinstance(other, str) else super().__add__(other)

    def __radd__(self, other: Any) -> Any:
        return other + str(self) if isinstance(other, str) else NotImplemented


class Arguments(dict[str, Any]):
    """A call's arguments that came as JSON text: an object, yet still text to a template that prints them."""

    as_text: str

    def __str__(self) -> str:
        return self.as_text

    def __add__(self, other: str) -> str:
        return self.as_text + other

    def __radd__(self, other: str) -> str:
        return other + self.as_text


def normalize(messages: Any, template: Template, content_format: str) -> list[Message]:
    """Checked copies. Jinja reads what is absent as empty text, so a malformed message would vanish."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError(f"messages must be a list of one or more messages, not {messages!r:.80}")
    copies = [_message(_plain(message), f"messages[{index}]") for index, message in enumerate(messages)]
    if not template.knows("developer") and any(message["role"] == "developer" for message in copies):
        copies = _with_one_system_message(copies)
    for message in copies:
        message["content"] = _in_format(message, template, content_format)
    return copies


def _plain(value: Any) -> Any:
    """OpenAI's client returns messages and calls as Pydantic models."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _message(given: Any, where: str) -> Message:
    if not (isinstance(given, Mapping) and "role" in given and given.keys() & {"content", "tool_calls"}):
        raise ValueError(f"{where} must have a role and content, but is {given!r:.80}")
    # Templates ask whether a field is there, and not whether it is null.
    message = {name: value for name, value in given.items() if value is not None or name == "role"}
    if calls := message.pop("tool_calls", None):
        is_list = isinstance(calls, list | tuple)
        message["tool_calls"] = [_call(_plain(call), where) for call in calls] if is_list else calls
    message["content"] = _content(message, where)
    if reasoning := [message[name] for name in REASONING_FIELDS if name in message]:
        thought = next(filter(None, reasoning), reasoning[0])
        message |= {name: message.get(name) or thought for name in REASONING_FIELDS}
    return message


def _content(message: Message, where: str) -> Any:
    content, role = message.get("content"), message["role"]
    may_be_absent = role == "assistant" or "tool_calls" in message
    if isinstance(content, str) or (content is None and may_be_absent):
        return content
    is_list = isinstance(content, list | tuple)
    if role in _TOOL_ROLES and not (is_list and content and all(_text_part(part) for part in content)):
        return "" if content is None else content  # Templates write a tool's data as JSON.
    if not is_list:
        raise ValueError(f"the content of {where} must be text or a list of text parts, not {content!r:.80}")
    parts = Parts()
    for given in content or ():
        part = _text_part({"type": "text", "text": given} if isinstance(given, str) else given)
        if part is None:
            raise ValueError(f"the content of {where} must be text, but has the part {given!r:.80}")
        parts.append(part)
    return parts


def _text_part(part: Any) -> dict[str, Any] | None:
    part = _plain(part)
    if isinstance(part, Mapping) and (field := _TEXT_FIELD_OF_PART.get(str(part.get("type")))):
        return {**part, "type": "text", "text": part[field]} if isinstance(part.get(field), str) else None
    return None


def _call(call: Any, where: str) -> Any:
    if not isinstance(call, Mapping):
        return call
    if isinstance(function := _plain(call.get("function")), Mapping):
        return {**call, "function": {**function, "arguments": _arguments(function.get("arguments"), where)}}
    return {**call, "arguments": _arguments(call["arguments"], where)} if "arguments" in call else call


def _arguments(given: Any, where: str) -> Any:
    given = "{}" if given is None else given
    if not isinstance(given, str):
        return given
    try:
        parsed = json.loads(given.strip() or "{}")
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        # A model wrote them. A refusal would end the conversation for good.
        warn(f"the arguments of a tool call in {where} are not a JSON object, so they count as empty")
    arguments = Arguments(parsed if isinstance(parsed, dict) else {})
    arguments.as_text = given
    return arguments


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """The developer's and the system's messages as one, in front, where every template takes it."""
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(instructions) == 1:
        return [instructions[0] | {"role": "system"}, *others]
    texts = [_joined(message["content"]) for message in instructions]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _in_format(message: Message, template: Template, content_format: str) -> Any:
    content = message["content"]
    if content is None and template.expects_null_content and "tool_calls" in message:
        return None  # Some templates write the calls only then.
    if content is None:
        # Beside calls, a template that takes parts may write a turn of its own for any text, even empty.
        content = Parts() if "tool_calls" in message and not template.needs_parts else ""
    is_auto, is_tool = content_format == "auto", message["role"] in _TOOL_ROLES
    if (is_auto and template.needs_parts) or (content_format == "openai" and not is_tool):
        return Parts.of(content) if isinstance(content, str) else content
    return content if is_auto and template.loops_over_parts and not is_tool else _joined(content)


def _joined(content: Any) -> Any:
    return str(content) if isinstance(content, Parts) else content
