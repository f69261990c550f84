"""Plots from a results file: `python -m benchmarks.sampling.plots FILE` draws them again."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from benchmarks.sampling.library import FLOOR, LIBRARY
from benchmarks.sampling.workloads import WORKLOADS

type Json = dict[str, Any]

HEADLINE = ("greedy", "temperature", "top_k", "top_p", "penalties", "mixed")
COLORS = {
    FLOOR: "#777777",
    LIBRARY: "#0b63ce",
    "tpu-inference": "#e69f00",
    "Tunix": "#cc79a7",
    "transformers": "#8c7b5a",
    "vLLM": "#d55e00",
    "llama.cpp": "#009e73",
}
OTHER_COLOR = "#56b4e9"


def draw(path: Path) -> list[Path]:
    """Writes a PNG file beside the results for each section of theirs that has a plot."""
    results, written = json.loads(path.read_text()), []
    for section, plot in {"peers": _headline, "sweep": _sweep}.items():
        if section in results["sections"]:
            written.append(path.with_name(f"{path.stem}-{section}.png"))
            plot(results["sections"][section], results).savefig(written[-1], dpi=130)
    return written


def _headline(cells: list[Json], results: Json) -> Figure:
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    shown = [cell for cell in cells if cell["workload"] in HEADLINE]
    for axes, workload in zip(figure.subplots(2, 3, sharey=True).flat, HEADLINE, strict=True):
        _bars(axes, [cell for cell in shown if cell["workload"] == workload])
        axes.set_title(WORKLOADS[workload].title, loc="left", fontsize=11, fontweight="bold")
    figure.axes[0].invert_yaxis()
    figure.suptitle("Milliseconds for one sampling step (each panel has its own scale)", fontsize=14)
    size = "{rows} rows of {width:,} {dtype} logits".format(**cells[0]["shape"])
    figure.supxlabel(f"{size} from a real model, on {_machine(results)}. Medians and quartiles.", fontsize=9)
    return figure


def _bars(axes: Axes, cells: list[Json]) -> None:
    cells = [cell for cell in cells if cell["contender"] != FLOOR]
    longest = max(cell["milliseconds"]["upper_quartile"] for cell in cells if cell["milliseconds"])
    for place, cell in enumerate(cells):
        if not cell["milliseconds"]:
            axes.text(
                0.02 * longest, place, cell["note"], va="center", fontsize=8, color="#777777", style="italic"
            )
            continue
        median, low, high = cell["milliseconds"].values()
        axes.barh(place, median, color=COLORS.get(cell["contender"], OTHER_COLOR))
        axes.plot([low, high], [place, place], color="#222222", linewidth=1)
        label = _number(median) + (f" ({cell['note']})" if cell["note"] else "")
        weight = "bold" if cell["contender"] == LIBRARY else "normal"
        axes.text(high + 0.02 * longest, place, label, va="center", fontsize=9, fontweight=weight)
    axes.set_yticks(range(len(cells)), [cell["contender"] for cell in cells])
    axes.set(xlim=(0, 1.2 * longest), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _sweep(cells: list[Json], results: Json) -> Figure:
    config = results["config"]
    lines = [(workload, dtype) for workload in config["sweep_workloads"] for dtype in config["sweep_dtypes"]]
    figure = Figure(figsize=(11, 3.6 * len(lines) + 0.6), layout="constrained")
    for pair, (workload, dtype) in zip(figure.subplots(len(lines), 2, squeeze=False), lines, strict=True):
        for axes, (varied, fixed) in zip(pair, [("rows", "width"), ("width", "rows")], strict=True):
            shapes = [
                {varied: size, fixed: config[fixed], "dtype": dtype}
                for size in config[f"sweep_{varied.rstrip('s')}s"]
            ]
            _curves(
                axes,
                [cell for cell in cells if cell["workload"] == workload and cell["shape"] in shapes],
                varied,
            )
            axes.set_title(
                f"{WORKLOADS[workload].title}; {dtype}; {fixed} {config[fixed]:,}", loc="left", fontsize=11
            )
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=8, frameon=False
    )
    figure.supxlabel(
        f"On {_machine(results)}. Medians and quartiles. A missing line could not run.", fontsize=9
    )
    return figure


def _curves(axes: Axes, cells: list[Json], varied: str) -> None:
    timed = sorted((cell for cell in cells if cell["milliseconds"]), key=lambda cell: cell["shape"][varied])
    for contender in dict.fromkeys(cell["contender"] for cell in timed):
        own = [cell for cell in timed if cell["contender"] == contender]
        sizes = [cell["shape"][varied] for cell in own]
        medians, lows, highs = zip(*(cell["milliseconds"].values() for cell in own), strict=True)
        color, width = COLORS.get(contender, OTHER_COLOR), 2.5 if contender == LIBRARY else 1.3
        axes.plot(
            sizes,
            medians,
            "--" if contender == FLOOR else ".-",
            color=color,
            linewidth=width,
            label=contender,
        )
        axes.fill_between(sizes, lows, highs, color=color, alpha=0.2, linewidth=0)
    axes.set(xscale="log", yscale="log", xlabel=varied, ylabel="ms a step")
    sizes = sorted({cell["shape"][varied] for cell in timed})
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _machine(results: Json) -> str:
    return f"{results['hardware']}, JAX {results['versions']['jax']}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


if __name__ == "__main__":
    print(*draw(Path(sys.argv[1])), sep="\n")
