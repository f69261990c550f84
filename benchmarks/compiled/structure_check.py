"""Compiles sample, update and verify with the real TPU compiler, and checks their structure. Needs no TPU."""

from typing import NamedTuple

import jax_sampling as js
from benchmarks.compiled.calls import calls, logits_sharding
from benchmarks.compiled.chips import absent_devices
from benchmarks.compiled.report import print_head, print_line
from benchmarks.compiled.structure import Structure


class Case(NamedTuple):
    chip: str
    mesh: tuple[int, int]
    """The shards of the rows, and of the vocabulary."""

    rows: int
    width: int
    backend: str
    programs: tuple[str, ...]


SHORT = [
    Case("v5e", (1, 4), 8, 151_936, "auto", ("sample", "update")),
    Case("v6e", (1, 1), 8, 262_144, "auto", ("verify",)),
]
# A program takes most of a CPU-minute to compile, so these cover each choice, not each combination.
FULL = [
    Case("v5e", (1, 1), 256, 262_144, "auto", ("sample", "update")),
    Case("v6e", (2, 2), 256, 262_144, "auto", ("update", "verify")),
    Case("v5e", (4, 1), 64, 262_144, "pallas", ("sample", "update")),
    Case("v6e", (1, 1), 32, 32_000, "auto", ("sample", "update")),
    Case("v6e", (1, 1), 8, 262_144, "pallas", ("sample",)),
    *SHORT,
]
COLUMNS = "Chip", "Mesh", "Rows", "Width", "Backend", "Program", "Temporary MiB", "In logits", "Collectives"


def check(case: Case) -> list[str]:
    """Prints a line for each program, and returns the faults."""
    devices = absent_devices(case.chip)
    sharding = None if case.mesh == (1, 1) else logits_sharding(devices, case.mesh)
    sampler = js.Sampler(case.width, eos_token_ids=[2], backend=case.backend, logits_sharding=sharding)
    available, faults = calls(sampler, case.rows, devices[0]), []
    for name in case.programs:
        call = available[name]
        compiled = call.compile()
        structure = Structure.of(compiled.as_text())
        found = structure.faults(call.logits_rows, case.width, shards=case.mesh[1])
        if bool(structure.kernels) != (case.backend == "pallas" and name == "sample"):
            found.append(f"has {structure.kernels} Pallas kernels")
        faults += [f"{name} of {case[:5]} {fault}" for fault in found]

        temporary = compiled.memory_analysis().temp_size_in_bytes
        logits_bytes = call.logits_rows * case.width * 4
        print_line(
            case.chip,
            "{}x{}".format(*case.mesh),
            *case[2:5],
            name,
            f"{temporary / 2**20:.1f}",
            f"{temporary / logits_bytes * case.mesh[1]:.2f}",
            f"{structure.collective_bytes / logits_bytes:.2%}",
        )
    return faults


def structure_cases(short: bool, chips: list[str]) -> list[Case]:
    return [case for case in (SHORT if short else FULL) if case.chip in chips]


def check_structure(cases: list[Case]) -> list[str]:
    print_head(*COLUMNS)
    return [fault for case in cases for fault in check(case)]
