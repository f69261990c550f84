"""Text files as people save them."""

import codecs
import json
import re

_UNDECODED = re.compile("[\udc80-\udcff]")
_ADVICE = "it is not UTF-8 or UTF-16 text; save the file as UTF-8"

# Python's own "surrogateescape" gives up on damaged UTF-16.
_MARK_UNDECODED = "jax_sampling.mark_undecoded"
codecs.register_error(_MARK_UNDECODED, lambda error: ("\udcff", error.end))


def lines(data: bytes) -> list[str]:
    """The lines of UTF-8, -16 or -32 text, with or without a BOM, and with any line ending.

    Bytes that are not text leave a mark in their line, which `check` refuses. The other lines stay good.

    >>> lines("a\\r\\nb".encode("utf-16"))
    ['a', 'b']
    """
    text = data.decode(json.detect_encoding(data), _MARK_UNDECODED)
    # Files that were joined have a BOM at each seam.
    return [line.lstrip("\ufeff") for line in _split(text.rstrip("\x1a"))]


def _split(text: str) -> list[str]:
    # The look-behind tries each run of CRs once, where a plain `\r*\n` would take time in its length squared.
    return re.sub("(?<!\r)\r+\n", "\n", text).replace("\r", "\n").split("\n")


def check(text: str) -> str:
    if _UNDECODED.search(text):
        raise ValueError(_ADVICE)
    return text


def decode(data: bytes) -> str:
    return check("\n".join(lines(data)))
