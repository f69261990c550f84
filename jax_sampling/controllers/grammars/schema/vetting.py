"""Walks the subschemas in use, keeps what constrains, and refuses what would not be enforced."""

import re
from collections.abc import Collection
from typing import Any

from jax_sampling.controllers.grammars.schema import keys, keywords, numbers, patterns, string_formats
from jax_sampling.controllers.grammars.schema.parts import (
    Schema,
    Targets,
    as_list,
    conjoin,
    inside,
    is_number,
    may_be,
    require,
    unsupported,
    waiver,
)
from jax_sampling.controllers.grammars.schema.references import Document
from jax_sampling.controllers.limits import GrammarLimits

DEFINITION = "#/$defs/"


class Vetter:
    """Makes a vetted copy of a schema. Each target of a `$ref` is copied apart, under a new name.

    So a pointer holds whatever is restated on its way, and unused definitions are never looked at.
    """

    def __init__(self, root: Schema, ignore: Collection[str], limits: GrammarLimits) -> None:
        self._document, self._ignore, self._limits = Document(root), ignore, limits
        self._references = {id(root): "#"}
        self._unvetted: list[tuple[str, str, Any]] = [("#", "#", root)]
        self.targets: Targets = {}
        self.parts: list[tuple[str, Schema]] = []
        self.discriminators: dict[int, str] = {}
        self.unknown_formats: dict[str, str] = {}
        while self._unvetted:
            reference, path, schema = self._unvetted.pop()
            self.targets[reference] = self._schema(schema, path)

    def _schema(self, given: Any, path: str) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise ValueError(f"a schema must be an object or a boolean, got {given!r:.60} at {path}")
        stated = {keyword: value for keyword, value in given.items() if keyword not in self._ignore}
        kept = self._keywords(stated, path)
        if "$ref" in kept:
            kept["$ref"] = self._reference(given, path)
        numbers.restate(kept, path)
        self._restate_string(kept, path)
        if "required" not in self._ignore:
            _gather_required(kept, stated)
        keys.check_min_properties(kept, path)
        match stated.get("discriminator"):
            case {"propertyName": str(tag)}:
                self.discriminators[id(kept)] = tag
        self.parts.append((path, kept))
        if kept.pop("nullable", False) is True and kept:
            kept = {"anyOf": [kept, {"type": "null"}]}
            self.parts.append((path, kept))
        return kept

    def _keywords(self, stated: Schema, path: str) -> Schema:
        kept = {
            keyword: self._value(keyword, value, inside(path, keyword))
            for keyword, value in stated.items()
            if keyword in keywords.ENFORCED
        }
        for keyword, value in stated.items():
            if keyword in keywords.ENFORCED or _has_no_effect(keyword, stated):
                continue
            if keyword == "not" and _allows_anything(value):
                conjoin(kept, False)
            elif keyword in keywords.PYDANTIC_BOUNDS and is_number(value):
                bound = {keywords.PYDANTIC_BOUNDS[keyword]: value}
                if kept.keys().isdisjoint(bound):
                    kept |= bound
                else:
                    conjoin(kept, self._schema(bound, path))
            elif keyword in keywords.UNSUPPORTED or keyword in keywords.PYDANTIC_BOUNDS:
                raise unsupported(keyword, path)
            elif meant := keywords.near_miss(keyword, value):
                hint = f"did you mean {meant!r}? If not, {waiver(keyword)}"
                raise ValueError(f"at {path}, unknown keyword {keyword!r}; {hint}")
        return kept

    def _value(self, keyword: str, value: Any, path: str) -> Any:
        if keyword in ("properties", "required") and isinstance(value, dict | list):
            self._limits.enforce(f"the number of names at {path}", "max_properties", len(value))
        if keyword in keywords.SCHEMA_MAPS:
            if not isinstance(value, dict):
                raise ValueError(f"{path} must map names to schemas, got {value!r:.60}")
            return {name: self._schema(schema, inside(path, name)) for name, schema in value.items()}
        if keyword in keywords.SCHEMAS and isinstance(value, list):
            return [self._schema(schema, inside(path, index)) for index, schema in enumerate(value)]
        if keyword in ("allOf", "anyOf", "oneOf", "prefixItems"):
            raise ValueError(f"{path} must be a list of schemas, got {value!r:.60}")
        if keyword in keywords.SCHEMAS or keyword == "propertyNames":
            return self._schema(value, path)
        return value

    def _reference(self, given: Schema, path: str) -> str:
        target_path, target = self._document.target(given, path)
        if id(target) not in self._references:
            label = re.sub(r"\W", "_", target_path.rpartition("/")[2][:40], flags=re.ASCII)
            self._references[id(target)] = f"{DEFINITION}{label}.{len(self._references)}"
            self._unvetted.append((self._references[id(target)], target_path, target))
        return self._references[id(target)]

    def _restate_string(self, schema: Schema, path: str) -> None:
        if may_be(schema, "string") and isinstance(pattern := schema.get("pattern"), str):
            if (restated := patterns.without_look_around(pattern)) is None:
                raise unsupported("pattern", path, f"has look-around that is not supported: {pattern!r:.100}")
            del schema["pattern"]
            for each in restated:
                require(schema, "pattern", each)
        if isinstance(name := schema.get("format"), str):
            del schema["format"]
            if not string_formats.is_known(name):
                self.unknown_formats.setdefault(name, path)
            elif may_be(schema, "string"):
                string_formats.enforce(schema, name)


def _has_no_effect(keyword: str, schema: Schema) -> bool:
    match keyword:
        case "uniqueItems":
            return schema[keyword] is False or not may_be(schema, "array") or schema.get("maxItems") in (0, 1)
        case "if":
            return "then" not in schema and "else" not in schema
        case "then" | "else":
            return "if" not in schema
        case "minContains" | "maxContains":
            return "contains" not in schema
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return schema[keyword] == {}
        case "unevaluatedItems" | "unevaluatedProperties":
            return schema[keyword] is True
    return False


def _allows_anything(schema: Any) -> bool:
    """Zod's converters write `undefined` as the opposite of one of these."""
    return schema is True or schema in ({}, {"$ref": "#/definitions/OpenAiAnyType"})


def _gather_required(kept: Schema, stated: Schema) -> None:
    """In draft 3, a property says for itself that it is required."""
    if isinstance(kept.get("required"), bool):
        del kept["required"]
    properties = stated.get("properties", {}).items()
    if names := [
        name for name, part in properties if isinstance(part, dict) and part.get("required") is True
    ]:
        kept["required"] = [*as_list(kept.get("required")), *names]
