"""Refusals that a front end has to tell from the others."""

from typing import Self

from jax_sampling._util.advice import adviser


class EngineLimitError(ValueError):
    """A request is over one of the engine's settings."""

    setting: str
    """The name of the `Engine` argument that would let it in."""

    @classmethod
    def of(cls, what: str, size: int, limit: int, setting: str) -> Self:
        # Not in `__init__`, since pickle calls that with the message alone.
        advice = adviser().raise_limit("Engine", setting)
        error = cls(f"{what} is {size}, over the limit of {limit}; {advice}")
        error.setting = setting
        return error


class ChatTemplateError(ValueError):
    """The model has no chat template, or its template refuses the messages."""
