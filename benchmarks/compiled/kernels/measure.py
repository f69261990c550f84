"""The counts of a step that runs in kernels: what XLA does around them, and what they do themselves."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks.compiled.chips import CHIPS
from benchmarks.compiled.compiler import Compiled, compile_for, recorder_for, trace
from benchmarks.compiled.counts import Counts
from benchmarks.compiled.hlo import Module
from benchmarks.compiled.kernels.bundles import Share, shares
from benchmarks.compiled.kernels.dumps import Dumped, Dumps
from benchmarks.compiled.kernels.runs import Body, kernel_recorder
from benchmarks.compiled.kernels.traffic import with_gpu_traffic, with_tpu_traffic
from benchmarks.compiled.measure import batch_of
from benchmarks.compiled.programs import Step, library_step
from benchmarks.compiled.route import Route
from benchmarks.sampling.workloads import Shape, Source
from jax_sampling.ops.backends.pallas.gpu.simt.kernel import record_counts

BACKENDS = {"tpu": "pallas_tpu", "cuda": "pallas_gpu"}


class KernelCase(NamedTuple):
    chip: str
    program: str
    workload: str
    rows: int
    dtype: str = "bfloat16"


class KernelFigures(NamedTuple):
    """None where a figure does not apply. The first four are those of `Figures`."""

    moved: float | None = None
    temporary: float | None = None
    launches: float | None = None
    waits: float | None = None
    bundles: int | None = None
    barriers: int | None = None
    load_rounds: int | None = None
    """With `barriers`, the most in any row of the GPU's second kernel."""

    summarizing_registers: int | None = None
    """For each thread of the GPU's first kernel, where they limit how many loads are in flight."""

    sampling_registers: int | None = None
    spilled_bytes: int | None = None


class KernelResult(NamedTuple):
    counts: Counts
    logits_bytes: int
    shares: list[Share]
    figures: KernelFigures


class _Program(NamedTuple):
    compiled: Compiled
    dumped: Dumped
    route: Callable[[Step], Route]
    kernels: Callable[..., list[Body]]


class KernelMeter:
    """The compilers dump into `scratch`. With a `folder`, it leaves each compiled program's text there."""

    def __init__(self, scratch: Path, folder: Path | None = None, source: Source = "recorded") -> None:
        self.dumps, self.folder, self.source = Dumps(scratch), folder, source
        self._programs: dict[tuple[object, ...], _Program] = {}

    def measure(self, case: KernelCase) -> KernelResult:
        chip = CHIPS[case.chip]
        batch = batch_of(case.workload, Shape(case.rows, chip.width, case.dtype), self.source)
        step = library_step(case.program, batch, BACKENDS[chip.platform])
        compiled, dumped, route, record_kernels = self._program(case, step)
        with record_counts() as gpu_kernels:
            counts = Counts.of(Module.of(compiled.text), route(step), compiled.thunks)

        parts, figures = [], KernelFigures()
        if chip.platform == "tpu":
            (schedule,), (kernel,) = dumped.schedules, record_kernels(*jax.tree.leaves(step.arguments))
            counts, parts = with_tpu_traffic(counts, kernel), shares(schedule, kernel)
            figures = figures._replace(bundles=sum(each.bundles * each.runs for each in parts))
        else:
            counts = with_gpu_traffic(counts, gpu_kernels)
            summarizing, sampling = dumped.registers["summarize"], dumped.registers["sample"]
            figures = figures._replace(
                barriers=int(gpu_kernels[-1].barriers.max()),
                load_rounds=int(gpu_kernels[-1].load_rounds.max()),
                summarizing_registers=summarizing.count,
                sampling_registers=sampling.count,
                spilled_bytes=summarizing.spilled_bytes + sampling.spilled_bytes,
            )
        unit = batch.logits.nbytes
        figures = figures._replace(
            moved=counts.hbm_bytes / unit,
            temporary=compiled.temporary_bytes / unit,
            launches=counts.launches,
            waits=counts.waits,
        )
        return KernelResult(counts, unit, parts, figures)

    def _program(self, case: KernelCase, step: Step) -> _Program:
        key = case._replace(workload=step.variant)
        if key not in self._programs:
            compiled = compile_for(case.chip, step)
            kernels = kernel_recorder(trace(step.function(jax.devices()), step.arguments))
            self._programs[key] = _Program(
                compiled, self.dumps.take(), recorder_for(case.chip, step), kernels
            )
            if self.folder:
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / f"kernels-{'-'.join(map(str, filter(None, key)))}.txt").write_text(
                    compiled.text
                )
        return self._programs[key]
