"""Renders a conversation with the options that transformers and vLLM take."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax_sampling_models.chat import options
from jax_sampling_models.chat.continuation import render_open
from jax_sampling_models.chat.control_tokens import Quotation
from jax_sampling_models.chat.messages import Message, normalize
from jax_sampling_models.chat.notices import warn
from jax_sampling_models.chat.omissions import warn_of_omissions
from jax_sampling_models.chat.sources import TemplateSources
from jax_sampling_models.chat.template import Template
from jax_sampling_models.files import Checkpoint


class ChatRenderer:
    """`added_tokens` maps the text of each added token to whether it is special."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Mapping[str, Any],
        named_tokens: Mapping[str, str],
        added_tokens: Mapping[str, bool],
    ) -> None:
        self._sources = TemplateSources(checkpoint, settings)
        self._defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **named_tokens}
        self._added_tokens = added_tokens
        self._sanitizes = settings.get("sanitize_control_tokens")
        self._listed_control_tokens = settings.get("chat_control_tokens")

    def render(self, messages: Sequence[Mapping[str, Any]], keywords: Mapping[str, Any]) -> str:
        keywords = options.flatten(keywords)
        has_tools = keywords.get("tools") is not None
        template = self._sources.choose(keywords.get("chat_template"), has_tools=has_tools)
        conversation = normalize(messages, template, options.content_format(keywords))
        options.warn_of_unread(keywords, template)
        variables = {**self._defaults, **keywords}
        text, open_field = _render_as_asked(template, conversation, variables, keywords)
        warn_of_omissions(template, conversation, variables)
        sanitizes = keywords.get("sanitize_control_tokens")
        if not (self._sanitizes if sanitizes is None else sanitizes):
            return text
        quotation = Quotation(self._control_tokens(template), [conversation, keywords])
        conversation, keywords = quotation.mark([conversation, keywords])
        return quotation.resolve(_render(template, conversation, self._defaults | keywords, open_field), text)

    def _control_tokens(self, template: Template) -> list[str]:
        """The special tokens, and the added ones that the checkpoint lists or else its template spells."""
        listed = self._listed_control_tokens
        return [
            text
            for text, is_special in self._added_tokens.items()
            if is_special or (text.strip() and template.spells(text) if listed is None else text in listed)
        ]


def _render_as_asked(
    template: Template, messages: list[Message], variables: Mapping[str, Any], keywords: Mapping[str, Any]
) -> tuple[str, str | None]:
    """The text, and the field of the last message that it ends in, if any."""
    if field := keywords.get("continue_final_message"):
        field = field if isinstance(field, str) else "content"
        if (text := render_open(template, messages, variables, field)) is not None:
            if keywords.get("add_generation_prompt"):
                warn("add_generation_prompt has no effect, since continue_final_message is set")
            return text, field
        warn(f"continue_final_message has no effect: the last message shows no {field!r:.80} text")
    return _render(template, messages, variables, None), None


def _render(
    template: Template, messages: list[Message], variables: Mapping[str, Any], field: str | None
) -> str:
    text = None if field is None else render_open(template, messages, variables, field)
    return template.render({**variables, "messages": messages}) if text is None else text
