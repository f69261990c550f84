"""The bytes that one run of an instruction reads and writes.

Every operand is read once and every result written once, with these exceptions:

- Of an array that is sliced or gathered from, only the slices are read, inside fusions too.
- An update in place writes only the update. A scatter also reads what it updates.
- Views, tuples and control flow move nothing. The copies that the compiler adds for them are instructions.
- A pair that starts and ends an asynchronous operation counts once, at its end.

Bytes in a TPU's own memories are kept apart from those in HBM. So a prefetch into VMEM counts as one read of
HBM, and what then uses the copy adds nothing to that. A GPU's caches are not modelled. An instruction that
makes several passes, such as a sort, still counts as one, and a gather as no more than the elements it takes.
"""

from collections import defaultdict
from typing import NamedTuple

from benchmarks.compiled.hlo import Computation, Instruction, Module, operands_of

_FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("conditional", "while", "call", "after-all", "add-dependency", "partition-id", "replica-id"),
}
_FREE_TARGETS = {"AllocateBuffer", "ConcatBitcast"}
_SLICES = {"slice", "dynamic-slice", "gather"}
_VIEWS = {"bitcast", "reshape", "transpose"}
_WHOLE = {"sort", "custom-call", "dot", "convolution", "reduce-window"}
"""Part of the result may need all of an operand."""

type Demand = dict[str, float]
"""The share of a value that is needed, by the slice that needs it. Slices are taken to be disjoint."""


class Traffic(NamedTuple):
    hbm: float = 0
    on_chip: float = 0


def finished(instruction: Instruction, computation: Computation) -> Instruction:
    """The end of an asynchronous pair, as the one instruction that the pair stands for."""
    if not instruction.opcode.endswith("-done"):
        return instruction
    start = instruction
    while not start.opcode.endswith("-start"):
        if not start.opcode.endswith(("-done", "-update")):
            raise ValueError(f"cannot find the start of {instruction.name}")
        start = operands_of(start, computation)[0]
    return instruction._replace(opcode=start.opcode.removesuffix("-start"), rest=start.rest)


def traffic(instruction: Instruction, computation: Computation, module: Module) -> Traffic:
    if (
        instruction.opcode in _FREE
        or instruction.opcode.endswith(("-start", "-update"))
        or instruction.quoted("custom_call_target") in _FREE_TARGETS
    ):
        return Traffic()
    instruction = finished(instruction, computation)
    operands = operands_of(instruction, computation)
    read, written = _shares(instruction, operands, module)
    parts = [(array, share) for each, share in zip(operands, read, strict=True) for array in each.arrays]
    parts += zip(instruction.arrays, written, strict=True)
    moved = [0.0, 0.0]
    for array, share in parts:
        moved[array.on_chip] += share * array.stored_size * array.bits / 8
    return Traffic(*moved)


def _shares(
    instruction: Instruction, operands: list[Instruction], module: Module
) -> tuple[list[float], list[float]]:
    """The share of each operand that is read, and of each array of the result that is written."""
    read, written = [1.0] * len(operands), [1.0] * len(instruction.arrays)
    if called := instruction.called("calls"):
        return _fused_shares(module.computations[called[0]], module)
    if instruction.opcode in _SLICES:
        read[0] = _ratio(instruction, operands[0])
    elif instruction.opcode == "dynamic-update-slice":
        read[0], written = 0, [_ratio(operands[1], operands[0])]
    elif instruction.opcode == "scatter":
        written = [_ratio(operands[-1], operands[0])] * len(written)
        read[: len(written)] = written
    return read, written


def _fused_shares(fused: Computation, module: Module) -> tuple[list[float], list[float]]:
    """Works back from the results, to find how much of each parameter they need."""
    (root,) = (each for each in fused.values() if each.is_root)
    in_place: set[str] = set()

    def behind_views(value: Instruction) -> Instruction:
        return behind_views(operands_of(value, fused)[0]) if value.opcode in _VIEWS else value

    def written(value: Instruction) -> list[float]:
        value = behind_views(value)
        operands = operands_of(value, fused)
        if value.opcode == "tuple":
            return [share for each in operands for share in written(each)]
        if value.opcode == "fusion":
            return _shares(value, operands, module)[1]
        if value.opcode in ("dynamic-update-slice", "scatter"):
            base = behind_views(operands[0])
            before = 0.0 if base.opcode == "parameter" else written(base)[0]
            if before < 1:
                in_place.add(value.name)
                return [min(before + share, 1) for share in _shares(value, operands, module)[1]]
        return [1.0] * len(value.arrays)

    results = written(root)
    demands: dict[str, Demand] = defaultdict(dict, {root.name: {"": 1.0}})
    for each in reversed(fused.values()):
        operands, demand = operands_of(each, fused), demands[each.name]
        own = _shares(each, operands, module)[0] if each.name in in_place or each.opcode == "fusion" else None
        for index, operand in enumerate(operands):
            if own is not None:
                needed = {each.name: own[index]}
            elif each.opcode in _SLICES and index == 0:
                needed = {each.name: _total(demand) * _ratio(each, operand)}
            elif each.opcode in _WHOLE:
                needed = {"": 1.0}
            else:
                # A slice of a broadcast or a concatenation may need all of a smaller operand.
                growth = max(sum(each.sizes) / max(sum(operand.sizes), 1), 1)
                needed = {key: share * growth for key, share in demand.items()}
            for key, share in needed.items():
                demands[operand.name][key] = max(demands[operand.name].get(key, 0), share)

    parameters = [each for each in fused.values() if each.opcode == "parameter"]
    parameters.sort(key=lambda each: int(each.rest.partition(")")[0]))
    return [_total(demands[each.name]) for each in parameters], results


def _total(demand: Demand) -> float:
    return min(sum(demand.values()), 1)


def _ratio(part: Instruction, whole: Instruction) -> float:
    return min(part.sizes[0] / max(whole.sizes[0], 1), 1)
