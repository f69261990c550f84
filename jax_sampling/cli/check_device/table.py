"""The results as text for a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]

_COLUMNS = (
    "Case",
    "Logits",
    "Back end",
    "Check",
    "Rounding",
    "us",
    "Quartiles",
    "Launches",
    "Reads",
    "Read us",
    "Sort us",
)
_TEXT_COLUMNS = 4
_LEGEND = """
Rounding: draws that differ from the CPU's where the float64 reference shows that rounding decides.
us: the median microseconds a step. Reads: that time in reads of the logits. Sort: a sampler that sorts."""
_CLOCK_LEGENDS = {
    "device": "Launches: a step's kernels and copies. us runs from the first's start to the last's end.",
    "host": "*: hardly slower than an empty call, so the device itself may be faster. Raise --rows to see.",
}


def heading(results: Record) -> str:
    settings = results["settings"]
    lines = [
        f"{results['hardware']} ({results['platform']}), JAX {results['versions']['jax']}, "
        f"{settings['rows']} rows of {settings['width']:,}"
    ]
    for name, plan in results["backends"].items():
        if plan["reason"]:
            lines.append(f"{name} is {'not timed' if plan['checked'] else 'skipped'}: {plan['reason']}")
    return "\n".join(lines)


def body(cases: Sequence[Record]) -> str:
    rows = [_COLUMNS, *(_row(case, name) for case in cases for name in case["checks"])]
    clocks = {timing["clock"] for case in cases for timing in case.get("timings", {}).values()}
    if "device" not in clocks:
        index = _COLUMNS.index("Launches")
        rows = [row[:index] + row[index + 1 :] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if index < _TEXT_COLUMNS else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
    return "\n".join(["", *lines, _LEGEND, *(_CLOCK_LEGENDS[clock] for clock in sorted(clocks))])


def _row(case: Record, backend: str) -> tuple[str, ...]:
    check, timings = case["checks"][backend], case.get("timings", {})
    if "error" in check:
        verdict = "CRASHED"
    else:
        verdict = f"{check['mismatches']} WRONG" if check["mismatches"] else f"{check['draws']} ok"
    times = [""] * 6
    if own := timings.get(backend):
        spread = own["microseconds"]
        times = [
            "*" * own["limited_by_dispatch"] + _number(spread["median"]),
            f"{_number(spread['lower_quartile'])}-{_number(spread['upper_quartile'])}",
            f"{own['launches']:g}" if "launches" in own else "",
            _number(own["reads"]["median"]),
            *(_number(timings[name]["microseconds"]["median"]) for name in ("read", "sort")),
        ]
    return case["name"], case["dtype"], backend, verdict, str(check.get("decided_by_rounding", "")), *times


def _number(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def failures(cases: Sequence[Record]) -> list[str]:
    """A line for each thing that failed, with the first case in which it did."""
    found: dict[str, list[str]] = {}
    for case in cases:
        for culprit, problem in _problems(case):
            found.setdefault(culprit, []).append(f"{case['name']} ({case['dtype']}): {problem}")
    return [
        f"{culprit} failed {len(own)} of {len(cases)} cases, first {own[0]}" for culprit, own in found.items()
    ]


def _problems(case: Record) -> Iterator[tuple[str, str]]:
    parts = {f"back end {name!r}": check for name, check in case["checks"].items()}
    parts |= {"the CPU's own run": case["on_cpu"], "timing": case.get("timing_failure", {})}
    for culprit, part in parts.items():
        if "error" in part:
            yield culprit, f"{part['error']:.300}"
        elif part.get("mismatches"):
            yield culprit, part["examples"][0]
