"""Reads the text of an XLA program: its operations, and how often each runs."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\](?:\{([\d,]*)([^}]*)\})?")
_CALLED = re.compile(
    r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)",
)
_COLLECTIVE = re.compile(r"(ragged-)?(all-(reduce|gather|to-all)|reduce-scatter|collective-\w+)(-done)?")
_NAME = re.compile(r"[A-Za-z_][\w.-]*")


class Array(NamedTuple):
    size: int
    bits: int
    stored_size: int
    """With the padding that fills a TPU's tiles."""

    on_chip: bool
    """In one of a TPU's own memories, such as VMEM, which is `S(1)`."""


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    rest: str
    """The operands and attributes."""

    is_root: bool = False

    @property
    def arrays(self) -> list[Array]:
        """Of the result."""
        return [_array(*found) for found in _ARRAY.findall(self.shape)]

    @property
    def sizes(self) -> list[int]:
        """The number of elements in each array of the result."""
        return [array.size for array in self.arrays]

    @property
    def num_bytes(self) -> int:
        return sum(array.bits * array.size for array in self.arrays) // 8

    @property
    def is_collective(self) -> bool:
        """Of a pair that starts and ends one, only the end is."""
        return bool(_COLLECTIVE.fullmatch(self.opcode)) and "-start" not in self.opcode

    @property
    def op_name(self) -> str:
        return self.quoted("op_name")

    def quoted(self, attribute: str) -> str:
        found = re.search(rf'\b{attribute}="([^"]*)"', self.rest)
        return found[1] if found else ""

    def called(self, attribute: str) -> list[str]:
        """The names of the computations in an attribute such as `body`."""
        found = re.search(rf"\b{attribute}=(\{{[^}}]*\}}|%?[\w.-]+)", self.rest)
        return _NAME.findall(found[1]) if found else []

    @property
    def known_turns(self) -> int | None:
        """Of a loop, if the compiler says."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.rest)
        return int(found[1]) if found else None


type Computation = dict[str, Instruction]


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str

    @classmethod
    def of(cls, text: str) -> "Module":
        computations: dict[str, Computation] = {}
        entry = current = ""
        for line in text.splitlines():
            if header := _HEADER.match(line):
                current = header[2]
                computations[current] = {}
                entry = current if header[1] else entry
            elif current and (found := _INSTRUCTION.match(line)):
                computations[current][found[2]] = Instruction(*found.groups()[1:], is_root=bool(found[1]))
        return cls(computations, entry)


class Operation(NamedTuple):
    instruction: Instruction
    operands: list[Instruction]
    times: int
    """How often it runs if every branch is taken. A loop of no fixed length counts once."""

    turns: int | None
    """Of a loop that counts up to a constant."""

    in_branch: bool


def operations(text: str) -> list[Operation]:
    """Every instruction that the program can reach, once for each place that calls it."""
    computations, entry = Module.of(text)

    def walk(computation: Computation, times: int, in_branch: bool) -> Iterator[Operation]:
        for each in computation.values():
            turns = fixed_turns(each, computations) if each.opcode == "while" else None
            yield Operation(each, operands_of(each, computation), times, turns, in_branch)
            for name in _NAME.findall(" ".join(_CALLED.findall(each.rest))):
                yield from walk(
                    computations[name], times * (turns or 1), in_branch or each.opcode == "conditional"
                )

    return list(walk(computations[entry], 1, False))


def _array(bits: str, dimensions: str, minor_to_major: str, details: str) -> Array:
    def integers(text: str) -> list[int]:
        return [int(each) for each in text.split(",") if each]

    sizes = integers(dimensions)
    stored = [sizes[axis] for axis in integers(minor_to_major)] or [*sizes]
    if tile := re.search(r"T\(([\d,]+)\)", details):
        for axis, step in zip(range(len(stored)), reversed(integers(tile[1])), strict=False):
            stored[axis] += -stored[axis] % step
    return Array(math.prod(sizes), int(bits or 8), math.prod(stored), bool(re.search(r"S\([1-9]", details)))


def operands_of(instruction: Instruction, computation: Computation) -> list[Instruction]:
    listed = re.split(r"\)(?:, [a-z_]+=|$)", instruction.rest)[0]
    return [computation[name] for name in _NAME.findall(listed) if name in computation]


def fixed_turns(loop: Instruction, computations: dict[str, Computation]) -> int | None:
    """Of a loop that counts up to a constant."""
    if loop.known_turns is not None:
        return loop.known_turns
    condition = computations[loop.called("condition")[0]]
    test = list(condition.values())[-1]
    if test.opcode != "compare" or "direction=LT" not in test.rest:
        return None
    counter, limit = operands_of(test, condition)
    if counter.opcode != "get-tuple-element" or limit.opcode != "constant" or limit.shape[0] not in "su":
        return None
    return int(limit.rest.partition(")")[0])
