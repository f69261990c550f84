"""Finds what would break a program that was written against a snapshot. Additions break nothing."""

import ast
import json
import math
from typing import Any, NamedTuple

REQUIRED = object()


def breaks(released, current):
    """One message for each break, from two results of `snapshot.describe`."""
    found = []
    for (path, kind), old in released.items():
        new = current.get((path, kind))
        reasons = ["is gone"] if new is None else RULES[kind.removeprefix("async-")](old, new)
        found += [f"{path} ({kind}): {reason}" for reason in reasons]
    return found


class Parameter(NamedTuple):
    position: int | None
    by_keyword: bool
    default: Any


def _value(source):
    try:
        return ast.literal_eval(source)
    except (ValueError, SyntaxError):
        return ("expression", source)


def _parse(signature):
    """The named parameters, and which of `*args` and `**kwargs` there are."""
    node = ast.parse(f"def f{signature}: pass").body[0].args
    positional = [*node.posonlyargs, *node.args]
    defaults = [*[None] * (len(positional) - len(node.defaults)), *node.defaults, *node.kw_defaults]
    parameters = {
        argument.arg: Parameter(
            position=index if argument in positional else None,
            by_keyword=argument not in node.posonlyargs,
            default=REQUIRED if default is None else _value(ast.unparse(default)),
        )
        for index, (argument, default) in enumerate(zip(positional + node.kwonlyargs, defaults, strict=True))
    }
    return parameters, {name for name, there in (("*args", node.vararg), ("**kwargs", node.kwarg)) if there}


def _callable(old, new):
    (before, rest_before), (after, rest_after) = _parse(old), _parse(new)
    yield from (f"lost {rest}" for rest in sorted(rest_before - rest_after))
    for name, was in before.items():
        if (now := after.get(name)) is None:
            yield f"lost {name}"
            continue
        if was.position is not None and now.position != was.position:
            yield f"{name} is no longer at position {was.position}"
        if was.by_keyword and not now.by_keyword:
            yield f"{name} is no longer a keyword"
        if was.default is not REQUIRED and now.default != was.default:
            yield f"the default of {name} is no longer {was.default!r}"
    for name, now in after.items():
        if name not in before and now.default is REQUIRED:
            yield f"newly requires {name}"
        was_positional = name in before and before[name].position is not None
        if "*args" in rest_before and now.position is not None and not was_positional:
            yield f"{name} takes the first of *args"


def _hook(old, new):
    """The library is the caller here, and a user's override would not take a new argument."""
    yield from _callable(old, new)
    yield from (f"overrides lack {name}" for name in _parse(new)[0] if name not in _parse(old)[0])


def _equal(old, new):
    if _value(old) != _value(new):
        yield f"was {old}, is {new}"


def _none_lost(old, new):
    yield from (f"lost {name}" for name in old.split() if name not in new.split())


def _none_added(old, new):
    yield from (f"newly requires {name}" for name in new.split() if name not in old.split())


def _in_order(old, new):
    yield from _none_lost(old, new)
    if [n for n in new.split() if n in old.split()] != [n for n in old.split() if n in new.split()]:
        yield "the order changed"


def _flag(old, new):
    was, now = json.loads(old), json.loads(new)
    for key in ("type", "values", "repeats", "sets", "default"):
        if was.get(key) != now.get(key):
            yield f"{key} was {was.get(key)}, is {now.get(key)}"
    if "choices" in now and not ("choices" in was and set(was["choices"]) <= set(now["choices"])):
        yield "has fewer choices"
    if now.get("min", -math.inf) > was.get("min", -math.inf):
        yield "has a higher minimum"
    if now.get("max", math.inf) < was.get("max", math.inf):
        yield "has a lower maximum"
    yield from (f"parted from {other}" for other in was.get("with", ()) if other not in now.get("with", ()))


RULES = {
    **dict.fromkeys(("function", "constructor", "method", "classmethod"), _callable),
    **dict.fromkeys(("module", "is", "class", "attributes"), _none_lost),
    **dict.fromkeys(("fields", "items"), _in_order),
    "hook": _hook,
    "requires": _none_added,
    "value": _equal,
    "tuple": _equal,  # Even a last field with a default breaks unpacking.
    "flag": _flag,
}
