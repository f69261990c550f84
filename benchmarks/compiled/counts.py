"""What one step costs on its route: bytes, launches and waits."""

import dataclasses
from typing import NamedTuple

from benchmarks.compiled.follow import LostRoute, Run, follow
from benchmarks.compiled.hlo import Instruction, Module, operands_of
from benchmarks.compiled.route import Route
from benchmarks.compiled.thunks import Thunk
from benchmarks.compiled.traffic import Traffic, finished, traffic


class Executed(NamedTuple):
    instruction: Instruction
    operands: list[Instruction]
    times: float
    traffic: Traffic
    """Of all its runs."""

    collective_bytes: float


class Launch(NamedTuple):
    thunk: Thunk
    op_name: str
    times: float
    waits: float
    """How often the host stops there, to read from the device which way to go."""


@dataclasses.dataclass(frozen=True)
class Counts:
    """Of one device."""

    executed: list[Executed]
    thunks: list[Launch] | None
    """On a GPU."""

    @classmethod
    def of(cls, module: Module, route: Route, thunks: list[Thunk] | None = None) -> "Counts":
        runs = follow(module, route)
        launches = None if thunks is None else _launches(module, runs, thunks)
        return cls([_executed(module, run) for run in runs], launches)

    @property
    def hbm_bytes(self) -> float:
        return sum(each.traffic.hbm for each in self.executed)

    @property
    def on_chip_bytes(self) -> float:
        return sum(each.traffic.on_chip for each in self.executed)

    @property
    def collective_bytes(self) -> float:
        """The sizes of the collectives' results, added up."""
        return sum(each.collective_bytes for each in self.executed)

    @property
    def launches(self) -> float | None:
        """Kernels and copies, in a CUDA graph or not."""
        return (
            None if self.thunks is None else sum(each.times for each in self.thunks if each.thunk.is_launch)
        )

    @property
    def waits(self) -> float | None:
        return None if self.thunks is None else sum(each.waits for each in self.thunks)


def _executed(module: Module, run: Run) -> Executed:
    times, whole = float(run.times), finished(run.instruction, run.computation)
    moved = Traffic(*(times * each for each in traffic(run.instruction, run.computation, module)))
    parts = [whole]
    if not whole.opcode.endswith(("-start", "-update")):
        parts += [each for name in whole.called("calls") for each in module.computations[name].values()]
    collective_bytes = times * sum(each.num_bytes for each in parts if each.is_collective)
    return Executed(whole, operands_of(whole, run.computation), times, moved, collective_bytes)


def _launches(module: Module, runs: list[Run], thunks: list[Thunk]) -> list[Launch]:
    instructions = {name for found in module.computations.values() for name in found}
    ran = {run.instruction.name: run for run in runs}
    if len(ran) < len(runs):
        raise LostRoute("a computation has several callers, so its thunks cannot be told apart")
    launches = []
    for thunk in thunks:
        if (name := thunk.instruction) not in instructions:
            raise LostRoute(f"the program has no instruction for {thunk}")
        if run := ran.get(name):
            waits = 0 if thunk.in_graph else run.tests
            launches.append(Launch(thunk, run.instruction.op_name, float(run.times), float(waits)))
    return launches
