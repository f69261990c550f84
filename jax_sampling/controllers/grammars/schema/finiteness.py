"""Refuses a schema with a part that has no finite value, such as an object that requires itself."""

from collections.abc import Hashable, Iterator
from typing import Any

from jax_sampling.controllers.grammars import recursion
from jax_sampling.controllers.grammars.schema.parts import Schema, Targets, as_list


def check(parts: list[tuple[str, Schema]], targets: Targets) -> None:
    """`parts` has the path and content of every subschema in use."""
    endless = recursion.endless([way for _, part in parts for way in _ways(part, targets)])
    paths = [path for path, part in parts if id(part) in endless and "$ref" in part]
    if paths:
        raise ValueError(
            f"a value at {paths[-1]} would have to contain itself, so it could never end; "
            "make the recursion optional or nullable"
        )


def _ways(schema: Schema, targets: Targets) -> Iterator[recursion.Way]:
    def parts(keyword: str) -> list[Hashable]:
        return [id(part) for part in as_list(schema.get(keyword))]

    own = id(schema)
    for keyword in ("anyOf", "oneOf"):
        yield from (((own, keyword), [part]) for part in parts(keyword))
    for kind in as_list(schema.get("type")):
        needs: list[Hashable] = []
        if kind == "object":
            needs = [id(_value_of(schema, str(name))) for name in as_list(schema.get("required"))]
        elif kind == "array" and schema.get("minItems"):
            needs = (parts("prefixItems") or parts("items"))[:1]
        yield (own, "type"), needs
    target = id(targets.get(schema.get("$ref", "")))
    yield own, [target, *parts("allOf"), (own, "anyOf"), (own, "oneOf"), (own, "type")]


def _value_of(schema: Schema, name: str) -> Any:
    others = None if schema.get("patternProperties") else schema.get("additionalProperties")
    return schema.get("properties", {}).get(name, others)
