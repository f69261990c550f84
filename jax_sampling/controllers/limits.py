"""Limits on what a controller may do, and on the size of a grammar."""

import dataclasses

from jax_sampling._util import checks
from jax_sampling._util.advice import adviser


@dataclasses.dataclass(frozen=True, kw_only=True)
class ControllerLimits:
    """A controller that passes one of these ends its own sequence with `error`. Each can be raised."""

    max_call_seconds: float = 30.0
    """For one call of `start`, `step` or `finish`."""
    max_wait_seconds: float = 300.0
    """For an unbroken run of empty splices."""
    max_backtracked_tokens: int = 4_096
    """Tokens removed over a sequence's life."""
    max_branches: int = 256
    """Sequences that one child becomes through all of its forks."""

    def __post_init__(self) -> None:
        checks.real("max_call_seconds", self.max_call_seconds, 0, open_low=True)
        checks.real("max_wait_seconds", self.max_wait_seconds, 0, open_low=True)
        checks.integer("max_backtracked_tokens", self.max_backtracked_tokens, 0)
        checks.integer("max_branches", self.max_branches, 1)

    def enforce(self, name: str, amount: float) -> None:
        if amount > getattr(self, name):
            raise ValueError(self.overrun_message(name))

    def overrun_message(self, name: str) -> str:
        advice = adviser().raise_limit("ControllerLimits", name, "that")
        return f"it passed {name}={getattr(self, name):g}; {advice}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrammarLimits:
    """A grammar over one of these is refused. Each can be raised."""

    max_characters: int = 1_000_000
    """The length of a schema, pattern or grammar as text."""
    max_depth: int = 100
    """How deep a schema's objects and arrays nest, as a JSON document."""
    max_properties: int = 5_000
    """The properties that one object of a schema names. Compiling takes time in their number squared."""
    max_compile_seconds: float = 10.0
    """How long admission waits for llguidance, whatever the cause."""
    effort: int = 4
    """A factor on all of llguidance's default limits on the work and memory of its lexer and parser."""

    def __post_init__(self) -> None:
        for name in ("max_characters", "max_depth", "max_properties", "effort"):
            checks.integer(name, getattr(self, name), 1)
        checks.real("max_compile_seconds", self.max_compile_seconds, 0, open_low=True)

    def enforce(self, what: str, name: str, amount: int) -> None:
        if amount > (limit := getattr(self, name)):
            advice = adviser().raise_limit("GrammarLimits", name)
            raise ValueError(f"{what} is {amount}, over the limit of {limit}; {advice}")
