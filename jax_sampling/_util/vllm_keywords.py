"""Lets a function take vLLM's keywords: each is renamed, or is refused with what to do instead."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Unsupported(NamedTuple):
    advice: str
    harmless: tuple[Any, ...] = ()
    """The values, beside None, that ask for what happens here anyway."""

    def allows(self, value: Any) -> bool:
        if isinstance(value, list | tuple):  # As with one value for each prompt.
            return all(map(self.allows, value))
        return value is None or any(isinstance(value, type(each)) and value == each for each in self.harmless)


@dataclasses.dataclass(frozen=True)
class VllmKeywords:
    """One function's table, and a decorator that applies it.

    >>> VllmKeywords(renamed={"max_model_len": "max_length"}).translate({"max_model_len": 9, "overlap": True})
    {'overlap': True, 'max_length': 9}
    """

    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    unsupported: Mapping[str, Unsupported] = dataclasses.field(default_factory=dict)

    def translate(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """All that cannot be honoured are named in one error, so that a script is ported in one go."""
        refusals = [
            f"vLLM's {name}={value!r:.60} is not supported: {self.unsupported[name].advice}"
            for name, value in keywords.items()
            if name in self.unsupported and not self.unsupported[name].allows(value)
        ]
        if refusals:
            raise TypeError("\n".join(refusals))
        ours = {k: v for k, v in keywords.items() if k not in self.renamed and k not in self.unsupported}
        for theirs, name in self.renamed.items():
            if keywords.get(theirs) is None:
                continue
            if ours.get(name) is not None:
                raise TypeError(f"{name} and {theirs} are two names for one argument; give only one")
            ours[name] = keywords[theirs]
        return ours

    def __call__[**Arguments, Result](
        self, function: Callable[Arguments, Result]
    ) -> Callable[Arguments, Result]:
        names = frozenset((*self.renamed, *self.unsupported))

        @functools.wraps(function)
        def translated(*args: Any, **keywords: Any) -> Result:
            return function(*args, **(keywords if names.isdisjoint(keywords) else self.translate(keywords)))

        return translated
