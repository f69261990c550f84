"""`--kernels`: which cases it counts, and its table."""

import argparse
import itertools
import tempfile
from pathlib import Path

from benchmarks.compiled import bounds, report
from benchmarks.compiled.chips import CHIPS
from benchmarks.compiled.kernels.measure import KernelCase, KernelMeter

TPU_ROWS = 8, 32, 128
NOT_COUNTED = "rejection", "split", "one_rare_row"
"""These programs run no kernel, and the kernels' sampler cannot take this workload."""

COLUMNS = (
    *("Chip", "Program", "Workload", "Rows", "Type"),
    *(
        "Moved",
        "Temporary",
        "Launches",
        "Host waits",
        "Bundles",
        "Barriers",
        "Load rounds",
        "Registers, summarizing",
        "sampling",
        "Spilled bytes",
    ),
)
_FORMATS = ".2f", ".2f", "g", "g", ",", *["d"] * 5


def kernel_cases(options: argparse.Namespace) -> list[KernelCase]:
    cases = (
        KernelCase(chip, program, workload, rows, dtype)
        for dtype, chip, program in itertools.product(options.dtype, options.chip, options.program)
        for rows in options.rows or (TPU_ROWS if CHIPS[chip].platform == "tpu" else [CHIPS[chip].rows])
        for workload in options.workload
        if program not in NOT_COUNTED and workload not in NOT_COUNTED
        # A TPU's compiler rebuilds the branch for a token's rank without the name by which it is followed.
        if (CHIPS[chip].platform, program) != ("tpu", "logprobs")
    )
    return [case for case in cases if not options.short or case in bounds.KERNEL_BOUNDS]


def count_kernels(options: argparse.Namespace) -> list[str]:
    report.print_head(*COLUMNS)
    with tempfile.TemporaryDirectory() as scratch:
        meter, faults = KernelMeter(Path(scratch), options.keep, options.logits), []
        for case in options.cases:
            result = meter.measure(case)
            report.print_line(*case, *report.cells(result.figures, _FORMATS))
            if options.explain:
                for name, bundles, runs in result.shares:
                    print(f"{bundles * runs:12,} bundles: {bundles:5,} x {runs:<6,} {name}")
                report.explain(result.counts, result.logits_bytes)
            faults += bounds.faults(case, result.figures)
    return faults
