"""The grammar that a flag or a key of a batch line asks for. Its libraries are loaded only if one does."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from jax_sampling.params import SamplingParams, structured_outputs

if TYPE_CHECKING:
    from jax_sampling.controllers.grammars.grammar import Grammar

FLAG_KEYS = ("json_schema", "regex", "choice", "lark")
KEYS = (*FLAG_KEYS, "structured_outputs", "response_format")

_KEY_OF_VLLMS = {"json": "json_schema", "regex": "regex", "choice": "choice"}


@dataclasses.dataclass(frozen=True)
class Options:
    ignore: tuple[str, ...] = ()
    """The keywords to go without in every schema."""
    fast_forward: bool = True


def asked_for(values: Mapping[str, Any], options: Options) -> tuple[str, "Grammar"] | None:
    """The one key that asks for a grammar, and that grammar."""
    made = {key: _grammar(key, values[key], options) for key in KEYS if key in values}
    found = {key: grammar for key, grammar in made.items() if grammar is not None}
    if len(found) > 1:
        raise ValueError(f"give one grammar at most, got {' and '.join(found)}")
    return next(iter(found.items()), None)


def _grammar(key: str, value: Any, options: Options) -> "Grammar | None":
    from jax_sampling.controllers import Choice, JsonSchema, Lark, Regex
    from jax_sampling.controllers.grammars.response_format import from_response_format

    if key == "structured_outputs":
        return _of_structured_outputs(structured_outputs.checked(key, value), options)
    if key in ("regex", "choice"):
        return (Regex if key == "regex" else Choice)(value, fast_forward=options.fast_forward)
    make: Any = {"json_schema": JsonSchema, "lark": Lark, "response_format": from_response_format}[key]
    return make(value, ignore=options.ignore, fast_forward=options.fast_forward)


def _of_structured_outputs(
    form: structured_outputs.StructuredOutputsParams, options: Options
) -> "Grammar | None":
    """The engine would make it without the options, so it is left only the kinds that no key here reads."""
    for name, key in _KEY_OF_VLLMS.items():
        if (value := getattr(form, name)) is not None:
            return _grammar(key, value, options)
    if form.json_object:
        return _grammar("response_format", {"type": "json_object"}, options)
    name, instead = ("structural_tag", "response_format") if form.grammar is None else ("grammar", "lark")
    waived = [f"ignoring {word}" for word in options.ignore if word in str(getattr(form, name))]
    for lost in waived if options.fast_forward else ["--no-fast-forward"]:
        raise ValueError(f"{lost} does not reach structured_outputs.{name}; give it as {instead}")
    from jax_sampling.engine.requests.constraints import as_controller

    return cast("Grammar", as_controller(SamplingParams(structured_outputs=form), None)[1])
