"""Compiles the step for TPUs and GPUs that are not there, and counts what it does on recorded logits.

Moved, Temporary and On chip are multiples of one device's logits. None of the figures is a timing.
"""

import argparse
import itertools
import os
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

# Before JAX is imported: without these, libtpu asks a cloud metadata service what it runs on.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
)

import jax

from benchmarks.compiled import bounds, report
from benchmarks.compiled.chips import CHIPS, DEVICES
from benchmarks.compiled.kernels.acceptance import check_acceptance
from benchmarks.compiled.kernels.command import count_kernels, kernel_cases
from benchmarks.compiled.measure import LIBRARY, PEER, Case, Meter
from benchmarks.compiled.programs import PROGRAMS, WORKLOADS
from benchmarks.compiled.structure_check import check_structure, structure_cases
from benchmarks.peers import released

CHOICES = Case(list(CHIPS), PROGRAMS, list(WORKLOADS), ("bfloat16", "float32"))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled", description=__doc__)
    for name, choices in CHOICES._asdict().items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices, help="all by default")
    parser.add_argument(
        "--logits",
        choices=("recorded", "synthetic"),
        default="recorded",
        help="a real model's, or those of check-device, which need no download",
    )
    parser.add_argument("--short", action="store_true", help="for CI: only cases with bounds, and no peer")
    parser.add_argument("--no-peer", action="store_true", help=f"leave out {PEER}")
    parser.add_argument("--explain", action="store_true", help="list the instructions and launches that run")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save the compiled programs' text")
    parser.add_argument(
        "--structure",
        action="store_true",
        help="in place of counting, check every branch of some TPU programs for what is ruinous",
    )
    parser.add_argument(
        "--acceptance",
        action="store_true",
        help="in place of counting, check that the compilers take the kernels in every form",
    )
    parser.add_argument("--kernels", action="store_true", help="count the Pallas kernels, not plain JAX")
    parser.add_argument(
        "--rows", nargs="+", type=int, help="with --kernels; 8, 32 and 128 on a TPU by default"
    )
    options = parser.parse_args()
    if options.rows and not options.kernels:
        parser.error("--rows needs --kernels")
    if options.structure and not structure_cases(options.short, options.chip):
        parser.error("--structure has no case for these chips; it checks TPU programs")
    options.has_tpu = any(CHIPS[chip].platform == "tpu" for chip in options.chip)
    if options.has_tpu and not find_spec("libtpu"):
        parser.error("compiling for a TPU needs libtpu; install 'jax[tpu]', or pass --chip h100")
    if options.acceptance or options.structure:
        return options
    if options.kernels:
        options.cases = kernel_cases(options)
        if not options.cases:
            parser.error("none of these cases is one that the kernels' counts cover")
        return options
    options.cases = [
        Case(chip, program, workload, dtype)
        for dtype, chip, program, workload in itertools.product(
            options.dtype, options.chip, options.program, options.workload
        )
        if not options.short or (chip, program, workload, dtype) in bounds.BOUNDS
    ]
    if not options.cases:
        parser.error("none of these cases has a bound, so --short leaves nothing to count")
    return options


def count(options: argparse.Namespace) -> list[str]:
    samplers = [LIBRARY] if options.short or options.no_peer else [LIBRARY, PEER]
    if PEER in samplers:
        try:
            print(f"Beside {PEER} {released.version(PEER)}.\n")
        except FileNotFoundError as error:
            sys.exit(f"{error}. Or pass --no-peer.")
    meter, faults = Meter(options.keep, options.logits), []
    report.print_head(*report.COLUMNS)
    for case, sampler in itertools.product(options.cases, samplers):
        if result := meter.measure(case, sampler):
            report.print_figures(case, sampler, result.figures)
            if options.explain:
                report.explain(result.counts, result.logits_bytes)
            if sampler == LIBRARY:
                faults += bounds.faults(case, result.figures)
    return faults


def main() -> None:
    options = parse()
    jax.config.update("jax_num_cpu_devices", DEVICES)
    libtpu = f", libtpu {version('libtpu')}" if options.has_tpu else ""
    logits = "" if options.acceptance or options.structure else f" The logits are {options.logits}."
    print(f"JAX {version('jax')}{libtpu}. Compiled, not run.{logits}\n")
    if options.acceptance:
        faults = check_acceptance(options.chip)
    elif options.structure:
        faults = check_structure(structure_cases(options.short, options.chip))
    else:
        faults = count_kernels(options) if options.kernels else count(options)
    if faults:
        sys.exit("\n".join(faults))
    print(f"\nNo faults for {', '.join(options.chip)}.")


if __name__ == "__main__":
    main()
