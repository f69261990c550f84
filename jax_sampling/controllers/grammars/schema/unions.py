"""Turns a `oneOf` of disjoint branches into an `anyOf`, since llguidance sees nothing behind a `$ref`."""

from collections.abc import Hashable
from typing import Any

from jax_sampling.controllers.grammars.schema.parts import Schema, Targets, as_list, conjoin


def restate(schema: Schema, discriminator: str | None, targets: Targets) -> None:
    """Leaves the `oneOf` as it is unless its branches differ in type, or in the value of one key."""
    branches = [_members(branch, targets) for branch in as_list(schema["oneOf"])]
    if not branches or not all(branches):
        return
    objects = [member for members in branches for member in members if "object" in as_list(member["type"])]
    required = [{*map(str, as_list(member.get("required")))} for member in objects]
    shared = sorted(set.intersection(*required)) if required else []
    for tag in [*as_list(discriminator), None, *shared]:
        if _are_disjoint(branches, tag, targets):
            for member in objects:  # A tag with a default is optional, but nothing else tells them apart.
                if tag is not None and tag not in (names := as_list(member.get("required"))):
                    member["required"] = [*names, tag]
            if "anyOf" in schema:
                conjoin(schema, {"anyOf": schema.pop("oneOf")})
            else:  # In the same place, which decides the order of the properties.
                for keyword in list(schema):
                    schema["anyOf" if keyword == "oneOf" else keyword] = schema.pop(keyword)
            return


def _members(branch: Any, targets: Targets) -> list[Schema]:
    """Subschemas with a `type`, one of which each value of the branch matches. Empty if that is unknown."""
    members, seen, unvisited = [], set(), [branch]
    while unvisited:
        part = unvisited.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        match part:
            case {"type": _}:
                members.append(part)
            case {"$ref": reference}:
                unvisited.append(targets[reference])
            case {"anyOf": list(inner)} | {"oneOf": list(inner)} | {"allOf": [_] as inner}:
                unvisited += inner
            case _:
                return []
    return members


def _are_disjoint(branches: list[list[Schema]], tag: str | None, targets: Targets) -> bool:
    taken: set[Hashable] = set()
    for members in branches:
        marks: set[Hashable] = set()
        for member in members:
            for kind in map(str, as_list(member["type"])):
                if kind != "object" or tag is None:
                    marks.add("number" if kind == "integer" else kind)
                elif values := _values(member.get("properties", {}).get(tag), targets):
                    marks.update((tag, value) for value in values)
                else:
                    return False
        if not taken.isdisjoint(marks):
            return False
        taken |= marks
    return True


def _values(schema: Any, targets: Targets) -> list[Any]:
    if isinstance(schema, dict) and schema.keys().isdisjoint({"const", "enum"}):
        schema = targets.get(schema.get("$ref", ""))
    match schema:
        case {"const": value} if not isinstance(value, dict | list):
            return [value]
        case {"enum": list(values)} if not any(isinstance(value, dict | list) for value in values):
            return values
    return []
