"""The keywords of a chat: options of the rendering itself, and variables for the template."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax_sampling_models.chat.notices import warn
from jax_sampling_models.chat.template import Template

OPTIONS = frozenset(
    {
        "chat_template",
        "chat_template_content_format",
        "chat_template_kwargs",
        "continue_final_message",
        "sanitize_control_tokens",
    }
)


def flatten(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords, with those that vLLM's callers nest in `chat_template_kwargs`."""
    nested = keywords.get("chat_template_kwargs")
    if not isinstance(nested, Mapping):
        if nested is not None:
            warn(f"chat_template_kwargs is not used: it must be a mapping, not {nested!r:.80}")
        nested = {}
    flat = dict(keywords)
    for name, value in nested.items():
        if flat.get(name) is None:
            flat[name] = value
        elif flat[name] != value:
            warn(f"{name} in chat_template_kwargs is not used, since it is also given as a keyword")
    # A template is rendered more than once, which would use an iterator up.
    return {name: list(value) if isinstance(value, Iterator) else value for name, value in flat.items()}


def warn_of_unread(keywords: Mapping[str, Any], template: Template) -> None:
    for name, value in keywords.items():
        is_empty = value is None or (isinstance(value, list | tuple) and not value)
        # Continuing a message leaves the generation prompt out, whatever the template reads.
        is_moot = name == "add_generation_prompt" and keywords.get("continue_final_message")
        is_read = name in OPTIONS or (name in template.variables and name != "messages")
        if not (is_empty or is_moot or is_read):
            warn(f"the chat template never reads the keyword {name!r:.80}, so it has no effect")
        elif name in ("tools", "documents") and name in template.looped and isinstance(value, str | Mapping):
            seen = "characters" if isinstance(value, str) else "keys"
            warn(f"{name} must be a list, or the chat template sees only its {seen}; got {value!r:.80}")


def content_format(keywords: Mapping[str, Any]) -> str:
    given = keywords.get("chat_template_content_format")
    if given in ("string", "openai"):
        return str(given)
    if given not in (None, "auto"):
        warn(f"chat_template_content_format={given!r:.80} is not used: it must be auto, string or openai")
    return "auto"
