"""The table of truncations, in the order that they apply.

A sampler's settings, the checks of their values, the keywords of `sample`, the command line's flags and the
rows that a shortcut may take all follow from it. A new truncation needs an entry here, its rule in
`ops/draw/truncation_rules.py`, and its field in `SamplingParams`.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jax_sampling._util import checks, suggestions
from jax_sampling.params.ranges import Range


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A number that shapes the draw."""

    name: str
    default: float
    range: Range
    help: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Truncation:
    name: str
    parameter: Parameter
    off: float
    """The value of the parameter at which every token is kept."""

    rule: str
    """A function of `ops/draw/truncation_rules.py`. It is named, so that the table loads without JAX."""

    can_drop_top: bool = False
    """Whether the rule can remove the highest logit."""

    chance: Parameter | None = None
    """The share of steps in which it applies, if not all. Its coin needs a `Stream` of its name."""

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The first one turns it on."""
        return (self.parameter,) if self.chance is None else (self.chance, self.parameter)

    def is_on(self, value: Any) -> Any:
        """For a value of the parameter, or an array of them."""
        return value > 0 if self.off == 0 else value < self.off

    def is_asked_for(self, params: Any) -> bool:
        value = getattr(params, self.parameters[0].name)
        return self.is_on(value) if self.chance is None else value > 0


def _truncation(name: str, allowed: Range, help: str, *, off: float, **options: Any) -> Truncation:
    """The usual kind: a parameter and a rule of the same name, and off by default."""
    parameter = Parameter(name, off, allowed, help)
    return Truncation(name=name, parameter=parameter, off=off, **{"rule": name, **options})


_SHARE, _MASS, _CUTOFF = Range(0, 1), Range(0, 1, open_low=True), Range(0, 1, open_high=True)

TEMPERATURE = Parameter("temperature", 1.0, Range(0), "Divides the logits. 0 is greedy.")

TRUNCATIONS = (
    _truncation("top_n_sigma", Range(0), "Keep logits within so many deviations of the top.", off=0.0),
    _truncation("min_p", _SHARE, "Keep tokens with this share of the top probability.", off=0.0),
    # Neighbours that share a rule run together.
    _truncation(
        "top_k",
        Range(-1, is_integer=True),
        "Keep the k likeliest tokens. 0 keeps all.",
        off=0,
        rule="top_k_top_p",
    ),
    _truncation("top_p", _MASS, "Keep the fewest tokens whose mass reaches p.", off=1.0, rule="top_k_top_p"),
    _truncation(
        "typical_p", _MASS, "Keep the most typical tokens, up to this mass.", off=1.0, can_drop_top=True
    ),
    _truncation("epsilon_cutoff", _CUTOFF, "Keep tokens with at least this probability.", off=0.0),
    _truncation("eta_cutoff", _CUTOFF, "The same, but lower where the entropy is high.", off=0.0),
    Truncation(
        name="xtc",
        parameter=Parameter("xtc_threshold", 0.1, _SHARE, "The probability that makes a top choice."),
        chance=Parameter("xtc_probability", 0.0, _SHARE, "How often XTC removes the top choices."),
        off=math.inf,
        rule="xtc",
        can_drop_top=True,
    ),
)

TRUNCATION_NAMES = tuple(truncation.name for truncation in TRUNCATIONS)


def parameters_of(names: Iterable[str]) -> tuple[Parameter, ...]:
    """The temperature, and then the parameters of these truncations."""
    chosen = (truncation for truncation in TRUNCATIONS if truncation.name in names)
    return (TEMPERATURE, *(parameter for truncation in chosen for parameter in truncation.parameters))


PARAMETERS = {parameter.name: parameter for parameter in parameters_of(TRUNCATION_NAMES)}


def checked_names(names: Any) -> tuple[str, ...]:
    """In the table's order, whatever order they came in.

    >>> checked_names(["top_p", "min_p"])
    ('min_p', 'top_p')
    """
    if names is None:
        raise TypeError("truncations must be a list of names, got None; () leaves them all out")
    names = checks.strings("truncations", names)
    for name in names:
        if name not in TRUNCATION_NAMES:
            error = suggestions.unknown("truncation", name, TRUNCATION_NAMES)
            raise ValueError(f"{error} (of {', '.join(TRUNCATION_NAMES)})")
    return tuple(name for name in TRUNCATION_NAMES if name in names)
