"""Other projects' samplers as timed steps. Each module here has a `version()` and a `step(batch)`.

Where a peer could be run in several ways, it gets the one that suits it best: padding columns are cut off for
it beforehand, and it need not have a seed for each row.
"""

import importlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

from benchmarks.sampling.workloads import Batch
from jax_sampling._util.timing import Step

MODULES = {
    "tpu-inference": "tpu_inference_step",
    "Tunix": "tunix_step",
    "transformers": "transformers_step",
    "vLLM": "vllm_step",
    "llama.cpp": "llama_cpp_step",
}


class CannotRun(Exception):
    """The peer is not installed, or lacks what the batch asks for."""


class Peer(NamedTuple):
    version: str
    step: Callable[[Batch], Step]


def load_peers(names: Iterable[str]) -> dict[str, Peer]:
    return {name: _load(name) for name in names}


def _load(name: str) -> Peer:
    if name not in MODULES:
        raise ValueError(f"each of peers must be one of {', '.join(MODULES)}, got {name!r}")
    try:
        module = importlib.import_module(f"{__name__}.{MODULES[name]}")
        return Peer(module.version(), module.step)
    except (ImportError, OSError) as error:
        # The error itself names paths, so it stays out of the results.
        print(f"{name} cannot run: {error}")
        reason = (
            "not installed" if isinstance(error, ModuleNotFoundError | FileNotFoundError) else "does not load"
        )

    def refuse(batch: Batch) -> NoReturn:
        raise CannotRun(reason)

    return Peer(reason, refuse)
