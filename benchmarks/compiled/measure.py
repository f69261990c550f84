"""Compiles each program once, records each workload's route, and counts."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.compiled.chips import CHIPS, DEVICES
from benchmarks.compiled.compiler import Compiled, compile_for, recorder_for
from benchmarks.compiled.counts import Counts
from benchmarks.compiled.hlo import Module
from benchmarks.compiled.peer import peer_step
from benchmarks.compiled.programs import WORKLOADS, Step, library_step
from benchmarks.compiled.route import Route
from benchmarks.sampling.workloads import Batch, Shape, Source

LIBRARY, PEER = "jax_sampling", "tpu-inference"
_STEPS = {LIBRARY: library_step, PEER: peer_step}


class Case(NamedTuple):
    chip: str
    program: str
    workload: str
    dtype: str = "bfloat16"


class Figures(NamedTuple):
    """Of one device. None where a figure does not apply."""

    moved: float | None = None
    """Bytes read from and written to HBM, as a multiple of the device's logits."""

    temporary: float | None = None
    """Temporary memory, as a multiple of the device's logits."""

    launches: float | None = None
    waits: float | None = None
    collectives: float | None = None
    """The bytes of the collectives' results, as a share of the whole rows' logits."""

    on_chip: float | None = None
    """Like `moved`, for a TPU's own memories."""


class Result(NamedTuple):
    counts: Counts
    logits_bytes: int
    """On one device."""

    figures: Figures


class Meter:
    """Keeps what workloads can share. With a `folder`, it leaves each compiled program's text there."""

    def __init__(self, folder: Path | None = None, source: Source = "recorded") -> None:
        self.folder, self.source = folder, source
        self._compiled: dict[tuple[str, ...], tuple[Compiled, Module]] = {}
        self._recorders: dict[tuple[object, ...], Callable[[Step], Route]] = {}

    def measure(self, case: Case, sampler: str = LIBRARY) -> Result | None:
        """None if the sampler lacks the feature."""
        chip = CHIPS[case.chip]
        batch = batch_of(case.workload, Shape(chip.rows, chip.width, case.dtype), self.source)
        if (step := _STEPS[sampler](case.program, batch)) is None:
            return None
        program = sampler, case.program, case.dtype, step.variant
        if (key := (case.chip, *program)) not in self._compiled:
            compiled = compile_for(case.chip, step)
            self._compiled[key] = compiled, Module.of(compiled.text)
            if self.folder:
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / f"{'-'.join(filter(None, key))}.txt").write_text(compiled.text)
        compiled, module = self._compiled[key]
        if (alike := (chip, *program)) not in self._recorders:
            self._recorders[alike] = recorder_for(case.chip, step)
        counts = Counts.of(module, self._recorders[alike](step), compiled.thunks)

        is_split = case.program == "split"
        own_bytes = batch.logits.nbytes // (DEVICES if is_split else 1)
        figures = Figures(
            moved=counts.hbm_bytes / own_bytes,
            temporary=compiled.temporary_bytes / own_bytes,
            launches=counts.launches,
            waits=counts.waits,
            collectives=counts.collective_bytes / batch.logits.nbytes if is_split else None,
            on_chip=counts.on_chip_bytes / own_bytes if chip.platform == "tpu" else None,
        )
        return Result(counts, own_bytes, figures)


@functools.lru_cache(maxsize=1)
def batch_of(name: str, shape: Shape, source: Source) -> Batch:
    """`source` is for the workloads that take a model's logits."""
    if (workload := WORKLOADS[name]).source == "recorded":
        workload = dataclasses.replace(workload, source=source)
    return Batch.of(workload, shape)
