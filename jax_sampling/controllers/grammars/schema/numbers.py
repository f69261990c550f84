"""Restates bounds and counts for llguidance, which holds them in 64 bits and rounds in silence.

A bound only ever moves inward, so what is written is valid under the bound as it was given.
"""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from jax_sampling.controllers.grammars.schema import keywords
from jax_sampling.controllers.grammars.schema.parts import (
    Schema,
    as_list,
    inside,
    is_number,
    may_be,
    unsupported,
)

_LARGEST_EXACT_INTEGER = 2**53
_LARGEST_INTEGER = 2**63 - 1
_LARGEST_NUMBER = 9 * 10**18
_LARGEST_OPEN_ENDED = 10**17
_LARGEST_COUNT = 2**31 - 1
_SIDES = (("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1))

FORMAT_RANGES: dict[str, tuple[int, int] | None] = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **dict.fromkeys(["float", "double"]),
}
"""OpenAPI's formats of numbers."""


def restate(schema: Schema, path: str) -> None:
    for keyword, value in schema.items():
        if keyword in keywords.LITERALS or keyword in keywords.BOUNDS or keyword == "multipleOf":
            _check(value, inside(path, keyword), exact=keyword not in keywords.BOUNDS)
        elif keyword in keywords.COUNTS and is_number(value) and value % 1 == 0:
            schema[keyword] = min(int(value), _LARGEST_COUNT) if keyword.startswith("max") else int(value)
    if not may_be(schema, "integer", "number"):
        return
    for included, excluded, _ in _SIDES:  # In draft 4 and OpenAPI, a flag says that the bound is excluded.
        if isinstance(schema.get(excluded), bool) and schema.pop(excluded) and included in schema:
            schema[excluded] = schema.pop(included)
    if not may_be(schema, "number"):  # llguidance would clip these to 64 bits, or overflow its stack.
        for value in filter(is_number, [schema.get("const"), *as_list(schema.get("enum"))]):
            _check(int(value), path, exact=abs(value) >= _LARGEST_INTEGER)
    _bound_by_format(schema)
    _fit_large_bounds(schema, path)


def _check(value: Any, path: str, *, exact: bool) -> None:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _check(part, path, exact=exact)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"numbers must be finite, got {value} at {path}")
    elif exact and isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER:
        raise ValueError(
            f"integers must be within 2**53 of 0 to be enforced exactly, got {value!r:.60} at {path}"
        )


def _bound_by_format(schema: Schema) -> None:
    if "type" not in schema or may_be(schema, "string") or str(schema.get("format")) not in FORMAT_RANGES:
        return
    if ends := FORMAT_RANGES[schema.pop("format")]:
        for keyword, end, tighter in zip(("minimum", "maximum"), ends, (max, min), strict=True):
            if is_number(bound := schema.get(keyword, end)):
                schema[keyword] = tighter(bound, end)


def _fit_large_bounds(schema: Schema, path: str) -> None:
    is_whole = not may_be(schema, "number")
    largest = _LARGEST_INTEGER if is_whole else _LARGEST_NUMBER
    for included, excluded, outward in _SIDES:
        for keyword in (included, excluded):
            bound = schema.get(keyword)
            if not is_number(bound) or abs(bound) < _LARGEST_EXACT_INTEGER:
                continue
            reach = int(bound) * outward - (keyword == excluded)
            if reach <= -largest:
                raise unsupported(keyword, path, f"allows only numbers beyond {largest} in size")
            del schema[keyword]
            reach = min(reach, largest)
            # llguidance rounds the largest integer up, and then clips it back to what it was.
            fitted = reach if outward * reach == _LARGEST_INTEGER else _float_at_most(reach, is_whole)
            if is_number(other := schema.get(included, outward * fitted)):
                schema[included] = outward * min(fitted, outward * other)
            if reach < -_LARGEST_OPEN_ENDED:
                opposite = "minimum" if outward > 0 else "maximum"
                schema.setdefault(opposite, -outward * _float_at_most(largest, is_whole))


def _float_at_most(limit: int, is_whole: bool) -> int:
    """llguidance reads an integer's bound exactly, and a number's by its shortest digits."""
    value = float(limit)
    while value > limit or (not is_whole and Decimal(repr(value)) > limit):
        value = math.nextafter(value, -math.inf)
    return int(value)


def narrow_ranges(parts: Sequence[Schema]) -> None:
    """Moves an excluded whole number inward by a hair, since llguidance allows it in a range under 1 wide.

    The range's other end may come from any part, through `allOf` or `$ref`.
    """
    for (included, excluded, outward), (*opposites, _) in zip(_SIDES, reversed(_SIDES), strict=True):
        ends = [end for part in parts for end in map(part.get, opposites) if is_number(end) and end % 1]
        beside = math.ceil if outward > 0 else math.floor
        nearest = {beside(end): end for end in sorted(ends, reverse=outward < 0)}
        for part in parts:
            bound = part.get(excluded)
            if is_number(bound) and bound in nearest and may_be(part, "number"):
                end = nearest[int(bound)]
                inward = math.nextafter(bound, end) if bound else end * 1e-15
                if is_number(other := part.get(included, inward)):
                    part[included] = outward * min(outward * inward, outward * other)
