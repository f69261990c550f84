"""Has the kernels' compilers write out what they make. Both take that from the environment."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class Registers(NamedTuple):
    """Of one thread of a GPU kernel."""

    count: int
    spilled_bytes: int

    @classmethod
    def of(cls, ptxas_log: str) -> "Registers":
        (count,), (spilled,) = (
            re.findall(each, ptxas_log) for each in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
        )
        return cls(int(count), int(spilled))


class Dumped(NamedTuple):
    schedules: list[str]
    registers: dict[str, Registers]
    """By the kernel's name."""


class Dumps:
    """It must be made before the TPU compiler is loaded, which then dumps every program, and is slower."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
        os.environ["MOSAIC_GPU_DUMP_TO"] = str(folder)

    def take(self) -> Dumped:
        """What was compiled since the last call."""
        dumped = Dumped(
            [each.read_text() for each in self.folder.glob("*-draw.*-final_bundles.txt")],
            {
                each.stem.partition("_")[0]: Registers.of(each.read_text())
                for each in self.folder.glob("*.ptxas")
            },
        )
        for each in self.folder.iterdir():
            each.unlink()
        return dumped
