"""What each release of llguidance added. Stacks pin old ones, which get some schemas wrong in silence."""

import functools
import importlib.metadata
import re

type Release = tuple[int, ...]

URI_FORMAT = (1, 6)
KEY_PATTERNS = (1, 7, 2)
"""Before, a key that matched a pattern escaped the other rules for its value."""
BOUNDED_WHITESPACE = (1, 8)
ESCAPES_IN_KEYS = (1, 8)
"""Before, `json_allowed_escapes` was unknown or did not hold in keys; `escapes.py` stands in for it."""
EMPTY_RANGES = (1, 9)
LONG_ARRAYS = (1, 9)
"""Before, compiling took time and memory in proportion to `maxItems`, and could not be interrupted."""


@functools.cache
def installed() -> Release:
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("llguidance"))[:3]))


def has(release: Release) -> bool:
    return installed() >= release


def too_old(what: str, release: Release) -> str:
    return f"{what} needs llguidance {_name(release)} or later, but {_name(installed())} is installed"


def _name(release: Release) -> str:
    return ".".join(map(str, release))
