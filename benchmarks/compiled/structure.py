"""What a sampling program must not hold on an accelerator."""

import dataclasses
import re

from benchmarks.compiled.hlo import Operation, operations

COLLECTIVE_SHARE = 0.05
"""Of the logits' bytes, from `SHARE_FROM_WIDTH` columns up. The collectives do not grow with the width."""

SHARE_FROM_WIDTH = 151_936

KNOWN_LOOPS = re.compile(r"RepeatPenalties|(hard_rows|pivot_search)/while\"")
"""Those over a row's history, which never see the logits, and the two whose turns are counted and bounded."""


@dataclasses.dataclass(frozen=True)
class Structure:
    """Of one device's program, with every branch taken and loops counted."""

    largest_sort: int
    """The most elements that one sort or top-k takes in."""

    largest_scatter: int
    """The most updates that one scatter makes."""

    open_loops: tuple[str, ...]
    """The loops of no fixed length, but for those of `KNOWN_LOOPS`."""

    collective_bytes: int
    """The sizes of the collectives' results, added up."""

    outer_conditionals: int
    """Those that every step passes through."""

    kernels: int

    @classmethod
    def of(cls, text: str) -> "Structure":
        found = operations(text)

        def named(opcode: str) -> list[Operation]:
            return [each for each in found if each.instruction.opcode == opcode]

        def custom(target: str) -> list[Operation]:
            pattern = f'custom_call_target="[^"]*{target}'
            return [each for each in named("custom-call") if re.search(pattern, each.instruction.rest, re.I)]

        sorts = named("sort") + named("topk") + custom("top_?k")
        return cls(
            largest_sort=max((each.operands[0].sizes[0] * each.times for each in sorts), default=0),
            largest_scatter=max(
                (each.operands[-1].sizes[0] * each.times for each in named("scatter")), default=0
            ),
            open_loops=tuple(
                each.instruction.name
                for each in named("while")
                if each.turns is None and not KNOWN_LOOPS.search(each.instruction.rest)
            ),
            collective_bytes=sum(
                each.instruction.num_bytes * each.times for each in found if each.instruction.is_collective
            ),
            outer_conditionals=sum(not each.in_branch for each in named("conditional")),
            kernels=len(custom("tpu_custom_call")),
        )

    def faults(self, rows: int, width: int, shards: int = 1) -> list[str]:
        """For a device that holds one of the `shards` of `rows` rows of float32 logits.

        Sorts and scatters are held against its own logits, and collectives against the whole rows.
        """
        size, share = rows * width // shards, self.collective_bytes / (rows * width * 4)
        checks = [
            (self.largest_sort >= size, f"sorts {self.largest_sort} values of {size} logits"),
            (self.largest_scatter >= size, f"scatters {self.largest_scatter} values for {size} logits"),
            (self.open_loops, f"has loops of no fixed length: {', '.join(self.open_loops)}"),
            (
                width >= SHARE_FROM_WIDTH and share >= COLLECTIVE_SHARE,
                f"moves {share:.1%} of the logits' bytes between devices",
            ),
        ]
        return [message for failed, message in checks if failed]
