"""StructuredOutputsParams: a request's grammar as plain data, which the engine turns into a controller."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax_sampling._util import checks, reprs, suggestions
from jax_sampling.params import vllm_options


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r:.100}")
    return value


def _file_text(name: str, value: Any) -> str:
    """`open(path).read()` keeps the byte order mark that some editors save."""
    return _text(name, value).removeprefix("\ufeff")


def _document(name: str, value: Any) -> str | dict[str, Any]:
    if hasattr(value, "model_json_schema"):
        return dict(value.model_json_schema())
    if isinstance(value, str):
        return _file_text(name, value)
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict or JSON text, got {value!r:.100}")
    try:
        return copy.deepcopy(dict(value))
    except RecursionError:
        raise ValueError(f"{name} nests too deep") from None


def _choices(name: str, value: Any) -> tuple[str, ...]:
    if not (choices := checks.strings(name, checks.items(name, value, "strings"))):
        raise ValueError(f"{name} must hold at least one string, got none")
    return choices


def _switch(name: str, value: Any) -> bool | None:
    return checks.boolean(name, value) or None


_CHECKS = {
    "json": _document,
    "regex": _text,
    "choice": _choices,
    "grammar": _file_text,
    "json_object": _switch,
    "structural_tag": _document,
}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class StructuredOutputsParams:
    """The form that an output must have, under vLLM's names. Give exactly one.

    >>> StructuredOutputsParams(choice=["yes", "no"])
    StructuredOutputsParams(choice=('yes', 'no'))
    """

    json: Mapping[str, Any] | str | type | None = None
    """A JSON Schema, as a dict, JSON text or a Pydantic class."""
    regex: str | None = None
    """A regular expression that the whole output must match."""
    choice: Sequence[str] | None = None
    """Texts, of which the output must be one."""
    grammar: str | None = None
    """In GBNF (`root ::= ...`) or Lark (`start: ...`)."""
    json_object: bool | None = None
    """Any JSON object."""
    structural_tag: Mapping[str, Any] | str | None = None
    """A `response_format` of the type `structural_tag`, as a dict or JSON text."""

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(f"structured_outputs.{name}", value))
        if len(given := [name for name in _CHECKS if getattr(self, name) is not None]) != 1:
            raise ValueError(
                f"structured_outputs must have exactly one of {', '.join(_CHECKS)}, "
                f"got {' and '.join(given) or 'none'}"
            )

    def __repr__(self) -> str:
        return reprs.changed_fields(self)


StructuredOutputsParams.__init__ = vllm_options.STRUCTURED_OUTPUTS(StructuredOutputsParams.__init__)  # type: ignore[method-assign]


def checked(name: str, value: Any) -> StructuredOutputsParams:
    """From one of ours, a dict of its fields, or vLLM's own object."""
    if isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        if not all(hasattr(value, field) for field in ("json", "regex", "choice", "__dict__")):
            raise TypeError(f"{name} must be StructuredOutputsParams or a dict, got {value!r:.100}")
        # In vLLM's object, False is what an option holds if it was not given.
        value = {key: item for key, item in vars(value).items() if key[0] != "_" and item is not False}
    known = (*_CHECKS, *vllm_options.STRUCTURED_OUTPUTS.unsupported)
    given = {key: item for key, item in value.items() if item is not None}
    for key in given:
        if key not in known:
            raise suggestions.unknown(f"key of {name}", key, known)
    return StructuredOutputsParams(**given)
