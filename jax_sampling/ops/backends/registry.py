"""The back ends by name, and the choice of one for a step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax_sampling.ops.arrays.platforms import by_platform
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.cpu.backend import CpuBackend
from jax_sampling.ops.backends.interface import Backend
from jax_sampling.ops.backends.pallas.backend import GpuBackend, PallasBackend, TpuBackend
from jax_sampling.ops.backends.xla.backend import XlaBackend

BACKENDS: dict[str, type[Backend]] = {
    "cpu": CpuBackend,
    "accelerator": XlaBackend,
    "pallas": PallasBackend,
    "pallas_tpu": TpuBackend,
    "pallas_gpu": GpuBackend,
}
"""Beside these, "auto" is the first on a CPU and the second elsewhere."""


def prepare_backend(name: str) -> None:
    if name not in (names := ("auto", *BACKENDS)):
        raise ValueError(f"backend must be one of {', '.join(names)}, got {name!r}")
    _kind(name).prepare()


def check_backend(name: str, vocab: Vocab) -> None:
    prepare_backend(name)
    kind = _kind(name)
    if vocab.axes and not kind.takes_split_vocab:
        raise ValueError(
            f"backend {name!r} needs whole rows, but logits_sharding splits the vocabulary; use 'auto'"
        )
    if vocab.width > kind.max_width:
        raise ValueError(f"backend {name!r} needs a width of at most {kind.max_width}, got {vocab.width}")


def passes_check_vma(name: str) -> bool:
    return _kind(name).passes_check_vma


def on_backend[T](
    name: str,
    vocab: Vocab,
    row_axes: tuple[str, ...],
    step: Callable[..., T],
    *arrays: Any,
    in_step: bool = False,
    has_users_code: bool = False,
) -> T:
    """Runs `step(backend, *arrays)`. With "auto" the platform decides, when the program is lowered.

    A step that holds collectives must run `in_step` on all devices, so it cannot go a row at a time.
    One that `has_users_code` may depend on when it is traced, so no part of it waits for the lowering.
    """
    kind = _kind(name)
    if in_step or vocab.axes:
        return step((kind if kind.keeps_in_step else XlaBackend)(vocab, row_axes), *arrays)
    if name == "auto":
        return by_platform(
            partial(step, CpuBackend(vocab)), partial(step, kind(vocab)), *arrays, at_once=has_users_code
        )
    return step(kind(vocab), *arrays)


def _kind(name: str) -> type[Backend]:
    return XlaBackend if name == "auto" else BACKENDS[name]
