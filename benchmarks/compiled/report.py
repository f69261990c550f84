"""Prints the counts, and where they come from."""

import re
from collections.abc import Sequence
from typing import Any

from benchmarks.compiled.counts import Counts
from benchmarks.compiled.hlo import Instruction
from benchmarks.compiled.measure import Case, Figures

COLUMNS = (
    *("Chip", "Program", "Workload", "Type", "Sampler"),
    *("Moved", "Temporary", "Launches", "Host waits", "Collectives", "On chip"),
)
_FORMATS = Figures(".2f", ".2f", "g", "g", ".2%", ".2f")

SMALL = 0.002
"""Of the logits. Instructions that move less are listed together."""


def print_line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*columns: str) -> None:
    print_line(*columns)
    print_line(*["---"] * len(columns))


def print_figures(case: Case, sampler: str, figures: Figures) -> None:
    print_line(*case, sampler, *cells(figures, _FORMATS))


def cells(figures: Sequence[float | None], formats: Sequence[Any]) -> list[str]:
    return [
        "" if value is None else format(value, spec) for value, spec in zip(figures, formats, strict=True)
    ]


def explain(counts: Counts, unit: int) -> None:
    """The instructions that ran, largest first, and a GPU's thunks in order. `unit` is the logits' bytes."""
    print(f"\n{'Moved':>8} {'On chip':>8} {'HBM bytes':>14} {'Times':>6}  Instruction (* is on chip)")
    moving = sorted((each for each in counts.executed if any(each.traffic)), key=lambda each: each.traffic)[
        ::-1
    ]
    small = [each.traffic for each in moving if sum(each.traffic) < SMALL * unit]
    for instruction, operands, times, (hbm, on_chip), _ in moving:
        if hbm + on_chip >= SMALL * unit:
            kind = instruction.quoted("custom_call_target") or instruction.opcode
            print(
                f"{hbm / unit:8.3f} {on_chip / unit:8.3f} {hbm:14,.0f} {times:6g}  {instruction.name}: "
                f"{kind}({_shapes(*operands)}) -> {_shapes(instruction)}  {_short(instruction.op_name)}"
            )
    hbm, on_chip = sum(each.hbm for each in small), sum(each.on_chip for each in small)
    print(f"{hbm / unit:8.3f} {on_chip / unit:8.3f} {hbm:14,.0f} {'':6}  {len(small)} smaller ones")
    if counts.thunks is not None:
        print(f"\n{'Times':>6} {'Waits':>6} {'Graph':>6}  Thunk")
        for thunk, op_name, times, waits in counts.thunks:
            print(
                f"{times:6g} {f'{waits:g}' if waits else '':>6} {'yes' if thunk.in_graph else '':>6}  "
                f"{thunk.kind} {thunk.instruction}  {_short(op_name)}"
            )
    print(flush=True)


def _shapes(*instructions: Instruction) -> str:
    """Without layouts, and without scalars, of which a fusion can take dozens."""
    found = re.findall(r"(\w+\[[\d,]+\])(\{[^}]*\})?", " ".join(each.shape for each in instructions))
    return ", ".join(shape + "*" * ("S(" in layout) for shape, layout in found)


def _short(op_name: str) -> str:
    op_name = re.sub(r"/cond/branch_(\d+)_fun", r".\1", op_name)
    return re.sub(r"^(jit\([^)]*\)/)+|while/|closed_call/", "", op_name)
