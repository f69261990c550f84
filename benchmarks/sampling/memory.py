"""How much memory one call needs beside its inputs."""

import ctypes
import re
from pathlib import Path

from jax_sampling._util.timing import Step


def peak_bytes(step: Step) -> int | None:
    """The compiler's figure for a JAX program, else the rise of the resident set (Linux with glibc)."""
    if step.program_bytes:
        return step.program_bytes()
    try:
        return _resident_rise(step)
    except (OSError, AttributeError):
        return None


def _resident_rise(step: Step) -> int:
    step.reset()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the call would reuse freed pages unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _high_water_mark()
    step.run()
    return max(_high_water_mark() - before, 0)


def _high_water_mark() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
