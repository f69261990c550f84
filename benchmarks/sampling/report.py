"""Findings and cells as lines of a table, printed as they come, and as JSON."""

from typing import Any

from benchmarks.sampling.comparison import Cell
from benchmarks.sampling.findings import Finding
from benchmarks.sampling.library import FLOOR
from benchmarks.sampling.workloads import WORKLOADS
from jax_sampling._util.timing import Spread


def finding_line(finding: Finding) -> str:
    verdict = (
        "" if finding.target is None else f"{'MISSES' if finding.missed else 'within'} {finding.target:g}"
    )
    figure = f"{_spread(finding.value):<24} {finding.unit:<15}"
    return f"  {finding.name:<58} {figure} {verdict:<12} {finding.note}".rstrip()


def cell_lines(cells: list[Cell]) -> str:
    """The contenders on one batch."""
    rows, width, dtype = cells[0].shape
    timed = [cell for cell in cells if cell.milliseconds and cell.contender != FLOOR]
    winner = min(timed, key=lambda cell: cell.milliseconds.median, default=None)
    lines = [
        f"  {WORKLOADS[cells[0].workload].title}: {rows} x {width:,} {dtype}",
        f"    {'':<22} {'ms':<24} {'floors':>8} {'compile s':>10} {'peak MiB':>9}",
    ]
    for cell in cells:
        figures = f"not run: {cell.note}"
        if cell.milliseconds and cell.floors:
            peak = "" if cell.peak_bytes is None else f"{cell.peak_bytes / 2**20:.1f}"
            notes = "; ".join(filter(None, ["FASTEST" if cell is winner else "", cell.note]))
            figures = f"{_spread(cell.milliseconds):<24} {cell.floors.median:8.1f}"
            figures += f" {cell.compile_seconds:10.1f} {peak:>9}  {notes}"
        lines.append(f"    {cell.contender:<22} {figures}".rstrip())
    return "\n".join(lines)


def as_json(record: Finding | Cell) -> dict[str, Any]:
    """Named tuples keep their names."""
    return {
        name: value._asdict() if isinstance(value, tuple) else value for name, value in vars(record).items()
    }


def _spread(spread: Spread) -> str:
    median, low, high = (f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}" for value in spread)
    return median if low == high else f"{median} ({low} to {high})"
