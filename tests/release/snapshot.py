"""Describes the public names and the command line, one fact on each line.

At a release, run this in the repository's root, and keep the earlier releases' files:

    python -m tests.release.snapshot > tests/release/api/VERSION.txt

First add to `INTERNAL` any new member that has no underscore and yet is not documented.
Annotations and module paths are left out, since they may change.
"""

import contextlib
import dataclasses
import dis
import enum
import importlib
import inspect
import io
import json
import types
import typing
from unittest import mock

import typer

import jax_sampling as js
from jax_sampling.cli import main

MODULES = (
    "jax_sampling",
    "jax_sampling.automata",
    "jax_sampling.cli",
    "jax_sampling.controllers",
    "jax_sampling.engine",
    "jax_sampling.loops",
    "jax_sampling.ops",
    "jax_sampling.penalizers",
    "jax_sampling.rl",
    "jax_sampling.sampler",
    "jax_sampling_models",
)

# Users override these classes' methods, as they implement those of a Protocol.
SUBCLASSED = {"jax_sampling.Penalizer", "jax_sampling.controllers.Controller", "jax_sampling.engine.Drafter"}

# Only documented members are promised. `__init__` stands for the constructor and the list of fields.
INTERNAL = {
    "jax_sampling.Automaton": "__init__",
    "jax_sampling.ModelDrafter": "model use_probabilities",
    "jax_sampling.SamplerState": "__init__ attempts stopped stops settings chain progress with_progress",
    "jax_sampling.automata.Capacity": "enforce",
    "jax_sampling.controllers.ControllerLimits": "enforce overrun_message",
    "jax_sampling.controllers.ControllerRunner": "forced_tokens limits",
    "jax_sampling.controllers.GrammarLimits": "enforce",
    "jax_sampling.engine.DuplexTracker": "has_hook",
    "jax_sampling.engine.ParentRequest": "is_delta is_final_only params payload request_id seed",
    "jax_sampling.engine.Statistics": "snapshot",
    "jax_sampling.penalizers.Vocab": "axes first_id sum_shards max_shards min_shards join_shards",
    **{
        f"jax_sampling.penalizers.{type(penalizer).__name__}": (
            "class_name init_rows is_asked_for prompt_use read setup switched_on switches update_rows"
        )
        for penalizer in js.DEFAULT_PENALIZERS
    },
    "jax_sampling_models.Model": "__init__",
    "jax_sampling_models.RowCache": "__init__ layers",
    "jax_sampling_models.Tokenizer": "__init__",
    "jax_sampling_models.Transformer": "__init__ ends layers take",
}

SYNTAX = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__len__", "__contains__"}


def public_names():
    modules = map(importlib.import_module, MODULES)
    return {
        f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__
    }


def command_line():
    """The Typer group that `main` runs, wherever it is defined."""
    with (
        mock.patch("typer.main.get_command", wraps=typer.main.get_command) as get_command,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        main(["--help"])
    return typer.main.get_command(*get_command.call_args.args)


def describe_names(names, *, promised_only=False):
    """`{(path, kind): detail}`. A snapshot holds only what is promised, and is compared with everything."""
    facts = {}
    for path, value in names.items():
        aliases = [other for other in names if names[other] is value]
        if promised_only and path != aliases[0]:
            facts[path, "is"] = aliases[0]
            continue
        if not promised_only:
            facts[path, "is"] = " ".join(aliases)
        if inspect.ismodule(value):
            facts[path, "module"] = ""
        elif inspect.isclass(value):
            facts |= _class(path, value, names, promised_only)
        elif callable(value):
            facts[path, _awaited(value) + "function"] = _signature(value)
        elif isinstance(value, tuple):
            facts[path, "items"] = " ".join(map(_literal, value))
        else:
            facts[path, "value"] = _literal(value)
    return facts


def _class(path, cls, names, promised_only):
    internal = INTERNAL.get(path, "").split() if promised_only else []
    bases = [base for base in cls.__mro__[1:] if base is not object]
    public = [
        base for base in bases if base.__module__ == "builtins" or any(base is v for v in names.values())
    ]
    facts = {(path, "class"): " ".join(base.__name__ for base in public)}
    if issubclass(cls, enum.Enum):
        return facts | {(f"{path}.{name}", "value"): _literal(v) for name, v in cls.__members__.items()}

    is_protocol = typing.Protocol in cls.__bases__
    is_overridden = is_protocol or path in SUBCLASSED
    members = [name for name in _members(cls) if name not in internal]
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    if is_overridden:
        abstract = members if is_protocol else sorted(getattr(cls, "__abstractmethods__", ()))
        facts[path, "requires"] = " ".join(abstract)
    if not is_protocol and "__init__" not in internal:
        with contextlib.suppress(ValueError):  # An exception that adds no constructor has no signature.
            facts[path, "constructor"] = _signature(cls, leave_out=set(fields) & set(internal))
        if public_fields := [name for name in fields if name in members]:
            facts[path, "fields"] = " ".join(public_fields)
        if hasattr(cls, "_fields"):
            facts[path, "tuple"] = " ".join(cls._fields)

    if promised_only and (path, "fields") in facts:
        members = [name for name in members if name not in fields]  # They are listed already.
    attributes = []
    for name in members:
        member, stored = getattr(cls, name, None), inspect.getattr_static(cls, name, None)
        if name in fields or name in SYNTAX or not callable(member):
            attributes.append(name)
            if is_overridden and name in vars(cls) and not hasattr(stored, "__get__"):
                facts[f"{path}.{name}", "value"] = _literal(member)
        elif isinstance(stored, classmethod | staticmethod):
            facts[f"{path}.{name}", _awaited(member) + "classmethod"] = _signature(member)
        else:
            kind = _awaited(member) + ("hook" if is_overridden else "method")
            facts[f"{path}.{name}", kind] = _signature(types.MethodType(member, cls))
    if attributes:
        facts[path, "attributes"] = " ".join(attributes)
    return facts


def _members(cls):
    names = set()
    for base in cls.__mro__:
        if base.__module__ == "builtins":
            continue
        names |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(init := vars(base).get("__init__")):
            # Attributes that a constructor sets cannot be seen on the class.
            steps = dis.get_instructions(inspect.unwrap(init))
            names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return sorted(name for name in names if not name.startswith("_") or name in SYNTAX)


def _awaited(function):
    return "async-" if inspect.iscoroutinefunction(function) else ""


class _Source(str):
    __repr__ = str.__str__


def _signature(function, leave_out=()):
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {f.name: f.default_factory for f in fields if f.default_factory is not dataclasses.MISSING}
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in leave_out:
            default = factories[name]() if name in factories else parameter.default
            default = default if default is parameter.empty else _Source(_literal(default))
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def _literal(value):
    """An expression for a value, without module paths or the repr of a subclass."""
    if isinstance(value, enum.Enum):
        value = value.value
    for plain in (bool, int, float, str):
        if isinstance(value, plain):
            return repr(plain(value))
    # These two are pinned under their own names, where they may grow.
    if isinstance(value, tuple) and value == js.DEFAULT_PENALIZERS:
        return "DEFAULT_PENALIZERS"
    with contextlib.suppress(TypeError):
        if dataclasses.is_dataclass(value) and value == type(value)():
            return f"{type(value).__name__}()"
    # A repr in angle brackets holds a module path or an address, and could not be parsed.
    text = repr(value)
    return repr(f"<{type(value).__name__}>") if text.startswith("<") else text


def describe_commands(group):
    """A fact for each spelling of each flag, and for each argument by its position."""
    facts = {}
    for name, command in group.commands.items():
        # Since Python 3.14, Typer's wrapper does not copy annotations that were assigned to a function.
        hints = typing.get_type_hints(command.callback.__wrapped__)
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        required = []
        for parameter in command.params:
            spellings = [*parameter.opts, *parameter.secondary_opts]
            if parameter in arguments:
                spellings = [str(arguments.index(parameter) + 1)]
            for spelling in spellings:
                detail = _flag(parameter, hints[parameter.name])
                if detail["type"] == "bool":
                    detail["sets"] = spelling not in parameter.secondary_opts
                if others := [other for other in spellings if other != spelling]:
                    detail["with"] = others
                facts[f"{name}:{spelling}", "flag"] = json.dumps(detail, default=str)
            required += spellings[:1] * parameter.required
        facts[name, "requires"] = " ".join(required)
    return facts


def _flag(parameter, hint):
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        (hint,) = set(typing.get_args(hint)) - {types.NoneType}
    if typing.get_origin(hint) is list:
        (hint,) = typing.get_args(hint)
    choices = None
    if typing.get_origin(hint) is typing.Literal:
        choices = list(typing.get_args(hint))
    elif isinstance(hint, enum.EnumType):
        choices = [member.value for member in hint]
    detail = {
        "type": (type(choices[0]) if choices else hint).__name__,
        "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
        "repeats": parameter.multiple or None,
        "choices": choices,
        "min": getattr(parameter, "min", None),
        "max": getattr(parameter, "max", None),
        "default": parameter.default,
    }
    return {key: value for key, value in detail.items() if value is not None}


def describe(*, promised_only=False):
    return describe_names(public_names(), promised_only=promised_only) | describe_commands(command_line())


def dumps(facts):
    return "".join(f"{path} {kind} {detail}".rstrip() + "\n" for (path, kind), detail in facts.items())


def loads(text):
    rows = (f"{line} ".split(" ", 2) for line in text.splitlines())
    return {(path, kind): detail.strip() for path, kind, detail in rows}


if __name__ == "__main__":
    print(dumps(describe(promised_only=True)), end="")
