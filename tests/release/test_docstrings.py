"""The API reference is made from docstrings, so all that it shows needs one."""

import dataclasses
import functools
import inspect
from typing import NamedTuple

import pytest

from tests.release import snapshot

pytestmark = pytest.mark.oldest

MAIN_NAMES = (
    *(f"jax_sampling.{name}" for name in ("sample", "Sampler", "SamplingParams", "Engine", "SlotPool")),
    *(f"jax_sampling.{name}" for name in ("decode_loop", "beam_search", "Automaton", "Penalizer")),
    "jax_sampling.controllers.Controller",
    "jax_sampling.rl.rollout",
    "jax_sampling.rl.trainer_logprobs",
    "jax_sampling_models.load",
)


def has_own_docstring(value):
    """`dataclass` and `NamedTuple` make one up from the signature, which does not count."""
    text = value.__doc__  # A class never inherits this.
    return bool(text and text.strip()) and not text.startswith(f"{getattr(value, '__name__', '')}(")


def undocumented_members(cls, internal=(), interfaces=()):
    """What overrides a method of the `interfaces` is described there, and only the library calls it."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        if name.startswith("_") or name in internal or owner.__module__ in ("builtins", "enum"):
            continue
        member = vars(owner)[name]
        is_override = any(name in vars(each) for each in owner.__mro__[1:] if each in interfaces)
        is_code = isinstance(member, property | functools.cached_property | classmethod | staticmethod)
        if (is_code or inspect.isfunction(member)) and not is_override and not has_own_docstring(member):
            yield name


def test_every_public_name_method_and_property_has_a_docstring():
    names, missing, seen = snapshot.public_names(), [], set()
    interfaces = [names[path] for path in snapshot.SUBCLASSED]
    for path, value in names.items():
        if id(value) in seen or not (callable(value) or inspect.ismodule(value)):
            continue
        seen.add(id(value))
        if not has_own_docstring(value):
            missing.append(path)
        if inspect.isclass(value):
            internal = snapshot.INTERNAL.get(path, "").split()
            missing += [f"{path}.{name}" for name in undocumented_members(value, internal, interfaces)]
    assert not missing, "\n".join(missing)


@pytest.mark.parametrize("path", MAIN_NAMES)
def test_the_main_names_have_an_example(path):
    assert ">>> " in snapshot.public_names()[path].__doc__


def test_a_docstring_that_is_inherited_or_made_up_does_not_count():
    class Base:
        """Described."""

        def run(self):
            """Described."""

    @dataclasses.dataclass
    class Child(Base):
        def run(self): ...

        @property
        def size(self): ...

        @classmethod
        def make(cls): ...

    class Pair(NamedTuple):
        first: int

    assert list(map(has_own_docstring, (Base, Child, Pair))) == [True, False, False]
    assert list(undocumented_members(Child)) == ["make", "run", "size"]
    assert list(undocumented_members(Child, ["size"], [Base])) == ["make"]
