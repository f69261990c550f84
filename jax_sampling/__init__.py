"""Exact, fast token sampling for JAX. The names in the API reference are public, and no others."""

import importlib
from typing import TYPE_CHECKING, Any

from jax_sampling.params import OutputKind, SamplingParams, StructuredOutputsParams
from jax_sampling.params.limits import Limits

if TYPE_CHECKING:
    from jax_sampling import controllers, engine, ops, penalizers, rl
    from jax_sampling.automata import Automaton
    from jax_sampling.engine import (
        AsyncEngine,
        CompletionOutput,
        Engine,
        ModelDrafter,
        NgramDrafter,
        RequestOutput,
    )
    from jax_sampling.loops import beam_search, decode_loop
    from jax_sampling.ops.draw.noise import make_seeds
    from jax_sampling.ops.stateless import sample
    from jax_sampling.penalizers import DEFAULT_PENALIZERS, Penalizer
    from jax_sampling.sampler import Sampler, SamplerOutput, SamplerState, Status
    from jax_sampling.sampler.pool import SlotPool
    from jax_sampling.sampler.seeds import seeds_to_ints

__all__ = [
    "DEFAULT_PENALIZERS",
    "AsyncEngine",
    "Automaton",
    "CompletionOutput",
    "Engine",
    "Limits",
    "ModelDrafter",
    "NgramDrafter",
    "OutputKind",
    "Penalizer",
    "RequestOutput",
    "Sampler",
    "SamplerOutput",
    "SamplerState",
    "SamplingParams",
    "SlotPool",
    "Status",
    "StructuredOutputsParams",
    "beam_search",
    "controllers",
    "decode_loop",
    "engine",
    "make_seeds",
    "ops",
    "penalizers",
    "rl",
    "sample",
    "seeds_to_ints",
]

# Loaded on first use, so that the device half never loads the host loop, and `--help` never loads JAX.
_HOMES = {
    "automata": ("Automaton",),
    "engine": ("AsyncEngine", "CompletionOutput", "Engine", "ModelDrafter", "NgramDrafter", "RequestOutput"),
    "loops": ("beam_search", "decode_loop"),
    "ops.draw.noise": ("make_seeds",),
    "ops.stateless": ("sample",),
    "penalizers": ("DEFAULT_PENALIZERS", "Penalizer"),
    "sampler": ("Sampler", "SamplerOutput", "SamplerState", "Status"),
    "sampler.pool": ("SlotPool",),
    "sampler.seeds": ("seeds_to_ints",),
}


def _load(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names), None)
    module = importlib.import_module(f"{__name__}.{home or name}")
    globals()[name] = getattr(module, name) if home else module
    return globals()[name]


if not TYPE_CHECKING:  # Type checkers should go on catching misspelt names.
    __getattr__ = _load


def __dir__() -> list[str]:
    return list(__all__)
