"""The bytes that the kernels move, which depend on the data."""

import dataclasses
from collections.abc import Callable

from benchmarks.compiled.counts import Counts, Executed
from benchmarks.compiled.kernels.runs import Body
from benchmarks.compiled.traffic import Traffic
from jax_sampling.ops.backends.pallas.gpu.simt.interpreter import CtaCounts


def with_gpu_traffic(counts: Counts, kernels: list[CtaCounts]) -> Counts:
    """Replaces each kernel's traffic, which was one read of all of its operands."""
    remaining = iter(kernels)
    return _replace_traffic(
        counts, "mosaic_gpu", lambda _: Traffic(int(next(remaining).global_bytes.sum()), 0)
    )


def with_tpu_traffic(counts: Counts, kernel: Body) -> Counts:
    def subtract_unread(call: Executed) -> Traffic:
        return Traffic(*(a - b for a, b in zip(call.traffic, _unread_counts(call, kernel), strict=True)))

    return _replace_traffic(counts, "tpu_custom_call", subtract_unread)


def _replace_traffic(counts: Counts, target: str, compute_traffic: Callable[[Executed], Traffic]) -> Counts:
    executed = [
        each._replace(traffic=compute_traffic(each))
        if each.instruction.quoted("custom_call_target").startswith(target)
        else each
        for each in counts.executed
    ]
    return dataclasses.replace(counts, executed=executed)


def _unread_counts(call: Executed, kernel: Body) -> Traffic:
    """A TPU copies in every chunk of its operands, but of the counts only the first and the wanted ones."""
    (tables,) = (each.arrays[0] for each in call.operands if each.shape.startswith("u16"))
    (wanted,) = (each.runs for each in kernel.inner if each.name == "with_counts")
    unread = max(1 - (wanted + 1) / kernel.runs, 0) * tables.stored_size * tables.bits / 8
    return Traffic(0, unread) if tables.on_chip else Traffic(unread, 0)
