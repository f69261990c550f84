"""The results as a table, with each contender's fastest valid variant."""

from collections.abc import Iterable, Sequence

from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.workers import Result

LEGEND = """\
Median microseconds of device time, [launches], and the ratio to the fastest peer's time.
-: the contender has no sampler for the workload."""


def get_median(result: Result) -> float:
    return result["microseconds"]["median"]


def is_valid(result: Result) -> bool:
    return result.get("invalid_tokens") == 0


def is_peer(contender: str) -> bool:
    return CONTENDERS[contender].distribution is not None


def list_values(results: Iterable[Result], key: str) -> list:
    return list(dict.fromkeys(result[key] for result in results))


def select_fastest(results: Iterable[Result], workload: str, row_count: int) -> dict[str, Result]:
    """By contender."""
    matching = [result for result in results if (result["workload"], result["rows"]) == (workload, row_count)]
    slowest_first = sorted(filter(is_valid, matching), key=get_median, reverse=True)
    return {result["contender"]: result for result in slowest_first}


def add_peer_ratios(results: Sequence[Result]) -> None:
    for result in filter(is_valid, results):
        fastest = select_fastest(results, result["workload"], result["rows"])
        if peer_medians := [get_median(fastest[name]) for name in fastest if is_peer(name)]:
            result["ratio_to_fastest_peer"] = get_median(result) / min(peer_medians)


def format_table(results: Sequence[Result]) -> str:
    contenders = list_values(results, "contender")
    lines = [["Workload", "Rows", *contenders]]
    for row_count in list_values(results, "rows"):
        for workload in list_values(results, "workload"):
            fastest = select_fastest(results, workload, row_count)
            failed = {
                result["contender"]
                for result in filter(_describe_failure, results)
                if (result["workload"], result["rows"]) == (workload, row_count)
            }
            cells = dict.fromkeys(failed, "FAILED") | {name: _format_cell(fastest[name]) for name in fastest}
            lines.append([workload, str(row_count), *(cells.get(name, "-") for name in contenders)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)
    return "\n".join([*table, "", LEGEND])


def _format_cell(result: Result) -> str:
    cell = f"{get_median(result):.1f} [{result['launches']:g}]"
    ratio = result.get("ratio_to_fastest_peer")
    return cell if ratio is None or is_peer(result["contender"]) else f"{cell} {ratio:.2f}x"


def list_failures(results: Iterable[Result]) -> list[str]:
    """A line for each distinct failure of a contender, with the first result that has it."""
    lines: dict[tuple[str, str], str] = {}
    for result in results:
        if failure := _describe_failure(result):
            where = ", ".join(
                filter(None, [result["workload"], f"{result['rows']} rows", result.get("variant")])
            )
            lines.setdefault((result["contender"], failure), f"{result['contender']} ({where}): {failure}")
    return list(lines.values())


def _describe_failure(result: Result) -> str | None:
    if result.get("invalid_tokens"):
        return f"{result['invalid_tokens']} tokens are outside the support"
    return result.get("error")
