"""Plots a results file: `python -m benchmarks.gpu.plot FILE` plots it again."""

import json
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.report import list_values, select_fastest
from benchmarks.gpu.workers import Result
from benchmarks.gpu.workloads import WORKLOADS

COLORS = dict(
    zip(CONTENDERS, ("#0b63ce", "#56b4e9", "#a9c7dd", "#d55e00", "#009e73", "#e69f00"), strict=True)
)


def write_plot(results_path: Path) -> Path:
    """Writes a PNG file beside the results, with a panel for each workload and row count."""
    document = json.loads(results_path.read_text())
    results = document["results"]
    contenders, workloads, row_counts = (
        list_values(results, key) for key in ("contender", "workload", "rows")
    )
    size = (max(3 + 3 * len(row_counts), 10), 1.4 + 0.22 * (len(contenders) + 1) * len(workloads))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(workloads), len(row_counts), squeeze=False)
    for panels, workload in zip(grid, workloads, strict=True):
        for axes, row_count in zip(panels, row_counts, strict=True):
            _plot_bars(axes, contenders, select_fastest(results, workload, row_count))
        panels[0].set_ylabel(WORKLOADS[workload].title, rotation=0, ha="right", va="center")
    for axes, row_count in zip(grid[0], row_counts, strict=True):
        axes.set_title(f"{row_count} row{'s' * (row_count != 1)}", loc="left", fontweight="bold")
    handles = [Patch(color=COLORS[name], label=name) for name in contenders]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    settings = document["settings"]
    figure.supxlabel(
        f"Microseconds of device time per step, on {document['hardware']}: medians and quartiles.\n"
        f"{settings['width']:,} {settings['source']} bfloat16 logits per row. Each panel has its own scale.",
        fontsize=9,
    )
    plot_path = results_path.with_suffix(".png")
    figure.savefig(plot_path, dpi=130)
    return plot_path


def _plot_bars(axes: Axes, contenders: list[str], fastest: dict[str, Result]) -> None:
    longest = max((result["microseconds"]["upper_quartile"] for result in fastest.values()), default=1)
    for name, result in fastest.items():
        index = contenders.index(name)
        median, lower, upper = result["microseconds"].values()
        axes.barh(index, median, color=COLORS[name])
        axes.plot([lower, upper], [index, index], color="#222222", linewidth=1)
        axes.text(upper + 0.02 * longest, index, f"{median:,.1f}", va="center", fontsize=8)
    axes.set(xlim=(0, 1.25 * longest), ylim=(len(contenders) - 0.2, -0.8), xticks=[], yticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


if __name__ == "__main__":
    print(write_plot(Path(sys.argv[1])))
