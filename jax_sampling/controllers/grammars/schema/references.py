"""Finds what a `$ref` points to, within the schema's own document."""

from typing import Any
from urllib.parse import unquote, urljoin

from jax_sampling.controllers.grammars.schema import keywords
from jax_sampling.controllers.grammars.schema.parts import Schema, inside

_NAMED_PARTS = keywords.SCHEMA_MAPS | keywords.DEFINITIONS
_PLAIN_DATA = keywords.LITERALS | {"default", "examples", "example"}


class Document:
    """A schema as it was given, with the names that `$id` and `$anchor` give to its parts."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._bases: dict[int, str] = {}
        self._named: dict[tuple[str, str], tuple[str, Any]] = {}
        is_old = any(draft in str(root.get("$schema")) for draft in ("draft-03", "draft-04"))
        self._id_keyword = "id" if is_old else "$id"
        unvisited: list[tuple[Any, str, str, bool]] = [(root, "#", "", False)]
        while unvisited:
            part, path, base, holds_names = unvisited.pop()
            is_schema = isinstance(part, dict) and not holds_names
            if is_schema:
                base = self._register(part, path, base)
            unvisited += [
                (child, inside(path, key), base, is_schema and key in _NAMED_PARTS)
                for key, child in (part.items() if isinstance(part, dict) else enumerate(part))
                if isinstance(child, dict | list) and not (is_schema and key in _PLAIN_DATA)
            ]

    def _register(self, schema: Schema, path: str, base: str) -> str:
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        if isinstance(name := schema.get(self._id_keyword, schema.get("$id")), str):
            base, anchor = _split(base, name)
            anchors.append(anchor)
        for anchor in ["", *(anchor for anchor in anchors if isinstance(anchor, str))]:
            self._named.setdefault((base, anchor), (path, schema))
        self._bases[id(schema)] = base
        return base

    def target(self, schema: Schema, path: str) -> tuple[str, Any]:
        """The path and the part that this subschema's `$ref` points to."""
        reference = schema["$ref"]
        if not isinstance(reference, str):
            raise ValueError(f"$ref must be a string, got {reference!r:.60} at {path}")
        base, fragment = _split(self._bases.get(id(schema), self._bases[id(self._root)]), reference)
        if (base, "") not in self._named:
            raise ValueError(
                f"the $ref {reference!r:.100} at {path} leads to another document, and nothing is fetched; "
                "copy that schema into $defs"
            )
        if fragment.startswith("/"):
            found = _follow(*self._named[base, ""], fragment)
            if found is None and reference.startswith("#"):  # Many authors use an id as a mere label.
                found = _follow("#", self._root, fragment)
        else:
            found = self._named.get((base, fragment))
        if found is None:
            raise ValueError(f"the $ref {reference!r:.100} at {path} points to nothing")
        return found


def _split(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    try:
        return urljoin(base, address), unquote(fragment)
    except ValueError:  # Not a URL, but still a name.
        return address, unquote(fragment)


def _follow(path: str, part: Any, pointer: str) -> tuple[str, Any] | None:
    for step in pointer.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        if isinstance(part, dict) and name in part:
            part = part[name]
        elif isinstance(part, list) and name.isdecimal() and int(name[:20]) < len(part):
            part = part[int(name[:20])]
        else:
            return None
        path = inside(path, name)
    return path, part
