"""Reads the thunks that XLA dumps for a GPU: its launches, and the control flow around them."""

import re
from typing import NamedTuple

_THUNK = re.compile(r"( *)(\d+): k(\w+)")
_METADATA = re.compile(r'profile_annotation: "([^"]*)"\s+thunk_id: (\d+)')

_GROUPS = {"CommandBuffer", "Sequential", "AsyncStart", "AsyncDone", "Group", "WaitForStreams"}
_CONTROL = {"Conditional", "While"}


class Thunk(NamedTuple):
    kind: str
    instruction: str
    """The name of the one that it comes from. A sort, for one, makes several thunks."""

    in_graph: bool
    """In a command buffer, which runs as one CUDA graph."""

    @property
    def is_launch(self) -> bool:
        return self.kind not in _CONTROL


def read_thunks(sequence: str, metadata: str) -> list[Thunk]:
    """In order, and without those that only group or await others."""
    names = {int(number): name for name, number in _METADATA.findall(metadata)}
    thunks: list[Thunk] = []
    around: list[tuple[int, str, int]] = []
    for line in sequence.splitlines():
        if not (found := _THUNK.match(line)):
            continue
        depth, number, kind = len(found[1]), int(found[2]), found[3]
        around = [each for each in around if each[0] < depth]
        if kind not in _GROUPS and not kind.endswith("Done"):
            # The program's text does not name what an asynchronous operation wraps.
            source = next((own for _, outer, own in around if outer == "AsyncStart"), number)
            if source not in names:
                raise ValueError(f"cannot tell which instruction makes the thunk {line.strip()!r}")
            thunks.append(Thunk(kind, names[source], any(outer == "CommandBuffer" for _, outer, _ in around)))
        around.append((depth, kind, number))
    if not thunks:
        raise ValueError("found no thunks; XLA may have changed how it prints them")
    return thunks
