"""From flags and batch lines to requests. Nothing here needs a model, so mistakes are found early."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jax_sampling._util import chat_messages, checks, suggestions, text_files
from jax_sampling.cli import chat_keys, grammars
from jax_sampling.cli.call_reader import CallReader
from jax_sampling.cli.options import GrammarOptions, SamplingOptions
from jax_sampling.params import FIELD_NAMES, SamplingParams, sources

if TYPE_CHECKING:
    from jax_sampling.controllers.grammars.grammar import Grammar

_LABEL_KEYS = ("id", "metadata")
_LINE_KEYS = (
    "prompt",
    "messages",
    "preset",
    "json_schema_ignore",
    *_LABEL_KEYS,
    *grammars.FLAG_KEYS,
    *chat_keys.NAMES,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    """What the flags and a line ask for, before any model has seen it."""

    prompt: str | tuple[int, ...] | None = None
    messages: list[dict[str, Any]] | None = None
    is_raw: bool = False
    """Whether the prompt skips the chat template even without --raw."""
    template_arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fields: Mapping[str, Any]
    """The sampling parameters that were given. The model's defaults go under them."""
    grammar: "Grammar | None" = None
    call_reader: CallReader | None = None
    grammar_options: grammars.Options = dataclasses.field(default_factory=grammars.Options)
    """What the flags ask of every grammar, a line's own too."""
    labels: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """A line's `id` and `metadata`, which are copied to its result."""


def from_flags(sampling: SamplingOptions, options: GrammarOptions) -> ParsedRequest:
    """What the flags ask of every prompt."""
    values = sources.given({key: getattr(options, key) for key in grammars.FLAG_KEYS}, "the flags")
    texts = {key: _read(value) if isinstance(value, Path) else value for key, value in values.items()}
    ignored = checks.strings("--json-schema-ignore", options.json_schema_ignore)
    shared, fields = grammars.Options(ignored, options.fast_forward), checked_fields(sampling.fields())
    _, grammar = grammars.asked_for(texts | fields, shared) or (None, None)  # A preset may have one too.
    if grammar is not None:
        grammar.validate()
    return ParsedRequest(fields=_without_grammar(fields), grammar=grammar, grammar_options=shared)


def from_line(line: Any, flags: ParsedRequest) -> ParsedRequest:
    """One line of a batch, over what the flags ask."""
    if not isinstance(line, dict):
        raise TypeError(f'a line must be an object such as {{"prompt": "Hello"}}, got {json.dumps(line):.60}')
    for key in line:
        if key not in _LINE_KEYS and key not in FIELD_NAMES:
            error = suggestions.unknown("key", key, (*_LINE_KEYS, *FIELD_NAMES))
            raise ValueError(f"{error} (data of your own goes under 'metadata')")
    values = {key: value for key, value in sources.given(line, "a line").items() if key not in _LABEL_KEYS}
    if ("prompt" in values) == ("messages" in values):
        raise ValueError("a line must have either 'prompt' or 'messages'")
    prompt, messages = values.pop("prompt", None), values.pop("messages", None)
    labels = _checked_labels({key: line[key] for key in _LABEL_KEYS if key in line})
    preset = values.pop("preset", None)
    # A data file does not get to name files, so only the shipped presets can be asked for.
    if preset is not None and preset not in (names := sources.preset_names()):
        raise ValueError(f"{suggestions.unknown('preset', preset, names)} (of {', '.join(names)})")
    own_fields = {key: value for key, value in values.items() if key in FIELD_NAMES}
    request = dataclasses.replace(
        flags,
        prompt=None if prompt is None else checked_prompt(prompt),
        messages=None if messages is None else chat_messages.from_json(messages),
        fields=checked_fields(
            {**flags.fields, **(sources.preset_fields(preset) if preset else {}), **own_fields}
        ),
        labels=labels,
    )
    return with_constraints(request, values)


def with_constraints(request: ParsedRequest, values: Mapping[str, Any]) -> ParsedRequest:
    """Applies a line's grammar, tools and arguments for the template. Its grammar replaces the flags'."""
    ignored = (*request.grammar_options.ignore, *_waivers(values))
    options = dataclasses.replace(request.grammar_options, ignore=ignored)
    of_flags = None if "response_format" in values else request.grammar  # The type "text" turns it off.
    key, grammar = grammars.asked_for(values, options) or (None, of_flags)

    reader = None
    if tools := chat_keys.tool_grammar(values, **dataclasses.asdict(options)):
        budget = SamplingParams.from_dict(request.fields).thinking_token_budget
        reader = CallReader(tools, has_thinking_budget=budget is not None)
        choice = values.get("tool_choice", "auto")
        if choice == "none":
            grammar = grammar or tools
        elif key is None or (key == "response_format" and choice != "auto"):
            grammar = tools  # Where a call is forced, there is no text for a response_format to shape.
        else:
            raise ValueError(f'{key} cannot go with tools; leave one out, or set tool_choice to "none"')
    return dataclasses.replace(
        request,
        fields=_without_grammar(request.fields),
        grammar=grammar,
        call_reader=reader,
        template_arguments=chat_keys.template_arguments(values),
    )


def _without_grammar(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in grammars.KEYS}


def _waivers(values: Mapping[str, Any]) -> tuple[str, ...]:
    ignored = checks.strings("json_schema_ignore", values.get("json_schema_ignore"))
    if ignored and not values.keys() & {
        "tools",
        "response_format",
        "structured_outputs",
        "json_schema",
        "lark",
    }:
        raise ValueError(
            "json_schema_ignore needs tools, a response_format, structured_outputs, a json_schema or a lark "
            "on the same line"
        )
    return ignored


def _checked_labels(labels: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(labels, allow_nan=False)
    except ValueError:
        raise ValueError("id and metadata must be strict JSON, without NaN or Infinity") from None
    return labels


def checked_prompt(prompt: Any) -> str | tuple[int, ...]:
    if not isinstance(prompt, str | list):
        raise TypeError(f"prompt must be text or a list of token ids, got {prompt!r:.60}")
    if not prompt:
        raise ValueError("the prompt is empty")
    return prompt if isinstance(prompt, str) else checks.token_ids("prompt", sources.whole_numbers(prompt))


def checked_fields(fields: dict[str, Any]) -> dict[str, Any]:
    if "output_kind" in fields:
        raise ValueError("output_kind cannot be set on the command line")
    SamplingParams.from_dict(fields)
    return fields


def _read(path: Path) -> str:
    try:
        return text_files.decode(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
