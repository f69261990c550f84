"""Follows a recorded route through a compiled program, to find how often each instruction runs."""

from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from benchmarks.compiled.hlo import Computation, Instruction, Module, fixed_turns
from benchmarks.compiled.route import Route, site_of


class LostRoute(Exception):
    """The compiled control flow is not that of the recording, so any count would be a guess."""


class Run(NamedTuple):
    instruction: Instruction
    computation: Computation
    times: Fraction
    tests: Fraction
    """How often it chooses a branch, or tests whether to go on with a loop."""


def follow(module: Module, route: Route) -> list[Run]:
    """The instructions that run, outside fusions, in the order of the program."""
    entries: dict[int, Fraction] = defaultdict(Fraction)

    def recorded(instruction: Instruction, arms: int, times: Fraction) -> list[Fraction]:
        """How often each arm runs. Copies that the compiler made of a site share its counts."""
        site = site_of(instruction.op_name)
        if site not in route or len(route[site].runs) != arms or not route[site].entries:
            raise LostRoute(f"no recording fits {instruction.name} ({instruction.op_name or 'no op_name'})")
        entries[site] += times
        return [times * runs / route[site].entries for runs in route[site].runs]

    def turns(loop: Instruction, times: Fraction) -> Fraction:
        site, fixed = route.get(site_of(loop.op_name)), fixed_turns(loop, module.computations)
        # The compiler makes loops of its own, and may unroll one whose length it knows. A `while` may seem
        # to have a fixed length, yet start from a count that depends on the data.
        if fixed is not None and (site is None or site.is_scan or loop.known_turns is not None):
            return times * fixed
        return recorded(loop, 1, times)[0]

    def walk(name: str, times: Fraction) -> Iterator[Run]:
        computation = module.computations[name]
        for each in computation.values() if times else ():
            tests, inner = Fraction(), []
            if each.opcode == "conditional":
                branches = each.called("branch_computations") or (
                    each.called("false_computation") + each.called("true_computation")
                )
                tests, inner = times, list(zip(branches, recorded(each, len(branches), times), strict=True))
            elif each.opcode == "while":
                bodies = turns(each, times)
                # A loop of known length is run that often, and its condition never.
                tests = times + bodies if each.known_turns is None else Fraction()
                inner = [(*each.called("condition"), tests), (*each.called("body"), bodies)]
            elif each.opcode == "call":
                inner = [(*each.called("to_apply"), times)]
            yield Run(each, computation, times, tests)
            for callee, runs in inner:
                yield from walk(callee, runs)

    runs = list(walk(module.entry, Fraction(1)))
    # A site that is gone became straight code, which is counted. One that is left must agree.
    for site, times in entries.items():
        if times != route[site].entries:
            raise LostRoute(
                f"site_{site} is reached {times} times, but was recorded {route[site].entries} times"
            )
    return runs
