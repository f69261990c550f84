"""Keeps together the keywords whose meaning depends on each other.

llguidance reads a schema in runs, which `allOf`, `anyOf`, `oneOf`, `$ref`, `const` and `enum` divide. An
`additionalProperties` does not see the patterns of another run, nor an `additionalItems` its `items`.
"""

from collections.abc import Collection

from jax_sampling.controllers.grammars.schema.parts import Schema, conjoin

_ORDERING_KEYS = ("properties", "additionalProperties")
"""The first of these decides where the named keys come among those of other subschemas."""


def gather(schema: Schema) -> None:
    # Beside either form of draft 7's tuples, llguidance would pass over `prefixItems`.
    if not isinstance(schema.get("items"), list):
        schema.pop("additionalItems", None)  # It has no effect without a list of items.
    elif "prefixItems" in schema:
        conjoin(schema, {"prefixItems": schema.pop("prefixItems")})
    _move(schema, ["additionalItems"], to=["items"])
    _move(schema, [*_ORDERING_KEYS, "patternProperties"], to=_ORDERING_KEYS)


def _move(schema: Schema, moved: Collection[str], to: Collection[str]) -> None:
    """Puts the `moved` keywords beside the first that is one of `to`."""
    places = {keyword: place for place, keyword in enumerate(schema)}
    if targets := [places[keyword] for keyword in to if keyword in places]:
        for keyword in sorted(schema, key=lambda each: min(targets) if each in moved else places[each]):
            schema[keyword] = schema.pop(keyword)
