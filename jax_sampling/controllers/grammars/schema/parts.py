"""What the modules here share: ways to read and add to a subschema, and to say where it is."""

from typing import Any, TypeGuard

from jax_sampling._util.advice import adviser

type Schema = dict[str, Any]
type Targets = dict[str, Any]
"""The vetted subschema that each `$ref` points to."""

_LONGEST_PATH = 160


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def inside(path: str, name: object) -> str:
    """The path of a child, fit for a terminal: escaped, and without its middle if it is long."""
    step = str(name)[:_LONGEST_PATH]
    path = f"{path}/{step if step.isprintable() else printable(step)}"
    return path if len(path) <= _LONGEST_PATH else f"{path[:60]}...{path[63 - _LONGEST_PATH :]}"


def unsupported(keyword: str, path: str, why: str = "is not supported") -> ValueError:
    return ValueError(f"the keyword {keyword!r} at {path} {why}; {waiver(keyword)}")


def waiver(keyword: str) -> str:
    return f"to go without it, {adviser().waive_keyword(keyword)}"


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def may_be(schema: Schema, *kinds: str) -> bool:
    return "type" not in schema or any(kind in kinds for kind in as_list(schema["type"]))


def require(schema: Schema, keyword: str, value: Any) -> None:
    """Adds a constraint, beside any that the keyword already states."""
    if keyword in schema:
        conjoin(schema, {keyword: value})
    else:
        schema[keyword] = value


def conjoin(schema: Schema, part: Any) -> None:
    schema["allOf"] = [*as_list(schema.get("allOf")), part]
