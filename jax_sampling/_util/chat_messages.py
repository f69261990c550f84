"""The checks of a conversation that need no model. What a message may hold is up to the model's tokenizer."""

import re
from collections.abc import Mapping
from typing import Any

from jax_sampling._util import checks


def from_caller(messages: Any) -> tuple[Mapping[str, Any], ...]:
    """The least that any chat template needs: one message or more, each with a role."""
    messages = checks.items("a conversation", messages, "messages")
    if not messages:
        raise ValueError("a conversation must hold at least one message, got none")
    # OpenAI's client returns its messages as Pydantic models.
    messages = tuple(each.model_dump() if hasattr(each, "model_dump") else each for each in messages)
    for message in messages:
        if not _has_role(message):
            raise TypeError(f"each message must be a mapping with a 'role', got {message!r:.100}")
    return messages


def from_json(messages: Any) -> list[dict[str, Any]]:
    """Stricter than `from_caller`, since a slip in a data file would otherwise go unseen."""
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages must be a list of at least one message, got {messages!r:.60}")
    for message in messages:
        if not (
            _has_role(message)
            and isinstance(message["role"], str)
            and message.keys() & {"content", "tool_calls"}
        ):
            raise ValueError(f"each of messages must have a 'role' and a 'content', got {message!r:.60}")
        # Templates copy a role as it is, so "User" would reach the model as a role that it never saw.
        if not re.fullmatch("[a-z_]+", message["role"]):
            raise ValueError(
                f"a role must be one lower-case word, such as 'user', got {message['role']!r:.60}"
            )
    return messages


def _has_role(message: Any) -> bool:
    return isinstance(message, Mapping) and "role" in message
