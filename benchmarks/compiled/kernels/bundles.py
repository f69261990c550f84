"""Reads the TPU compiler's final schedule of a kernel. A bundle is what the chip issues in one cycle."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.compiled.follow import LostRoute
from benchmarks.compiled.kernels.runs import Body

SMALL_BRANCH = 256
"""Pallas's own branches, which start and await its copies, are shorter. They count as always taken."""

_BUNDLE = re.compile(r" *(?:0x[0-9a-f]+|0) +(\w\w)?: +(>*)(.*)")
_JUMP = re.compile(r"sbr\.rel .*target = \$region(\d+)")


class _Bundle(NamedTuple):
    label: str | None
    depth: int
    """The number of loops around it."""

    text: str


@dataclasses.dataclass
class Span:
    """A loop, or a long branch in the loop over the grid."""

    is_loop: bool
    start: int
    stop: int
    inner: list["Span"] = dataclasses.field(default_factory=list)

    @property
    def own_bundles(self) -> int:
        return self.stop - self.start - sum(each.stop - each.start for each in self.inner)


class Share(NamedTuple):
    name: str
    bundles: int
    runs: int


def shares(schedule: str, kernel: Body) -> list[Share]:
    """The bundles of each part of the kernel, and how often they are issued."""
    bundles = [
        _Bundle(each[1], len(each[2]), each[3]) for each in map(_BUNDLE.match, schedule.splitlines()) if each
    ]
    whole = Span(False, 0, len(bundles))
    for span in sorted([*_loops(bundles), *_branches(bundles)], key=lambda each: (each.start, -each.stop)):
        _nest(span, whole)
    if len(whole.inner) != 1:
        raise LostRoute(
            f"the kernel {kernel.name} has {len(whole.inner)} outer loops, not the one over its grid"
        )
    return [Share("set-up", whole.own_bundles, 1), *_paired(whole.inner[0], kernel, kernel.name)]


def _loops(bundles: list[_Bundle]) -> Iterator[Span]:
    for start, first in enumerate(bundles):
        if first.label != "LB":
            continue
        stop = start + 1
        for index, each in enumerate(bundles[stop:], stop):
            if each.label and each.depth < first.depth + (each.label == "LB"):
                break
            stop = index + 1 if each.depth >= first.depth else stop
        yield Span(True, start, stop)


def _branches(bundles: list[_Bundle]) -> Iterator[Span]:
    """The kernel's outermost. Pallas puts one more around them, and those inside only skip empty loops."""
    _, *inside = _long_jumps(bundles)
    stop = 0
    for span in inside:
        if span.start >= stop:
            stop = span.stop
            yield span


def _long_jumps(bundles: list[_Bundle]) -> Iterator[Span]:
    labelled = [(at, each.text) for at, each in enumerate(bundles) if each.label]
    for start, each in enumerate(bundles):
        if each.depth == 1 and (jump := _JUMP.search(each.text)):
            ends = (at for at, text in labelled if at > start and re.search(rf"\bregion {jump[1]}\b", text))
            if (stop := next(ends, start)) - start > SMALL_BRANCH:
                yield Span(False, start + 1, stop)


def _nest(span: Span, outer: Span) -> None:
    if outer.inner and span.start < outer.inner[-1].stop:
        _nest(span, outer.inner[-1])
    else:
        outer.inner.append(span)


def _paired(span: Span, body: Body, name: str) -> Iterator[Share]:
    inner = list(_not_unrolled(body))
    if [each.is_loop for each in span.inner] != [each.kind == "while" for each in inner]:
        raise LostRoute(f"the schedule's loops and branches in {name} are not those of the recording")
    yield Share(name, span.own_bundles, body.runs)
    for own_span, own_body in zip(span.inner, inner, strict=True):
        yield from _paired(own_span, own_body, f"{name}/{own_body.name or own_body.kind}")


def _not_unrolled(body: Body) -> Iterator[Body]:
    for each in body.inner:
        yield from _not_unrolled(each) if each.kind == "scan" else [each]
