"""The tokens that a Lark grammar names, as `<think>` or by id, as `<[7,10-12]>`."""

import json
import re
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Bool

# Strings, comments and regexes are matched only to be passed over. Inline JSON has "<" only in its strings.
_LARK_PARTS = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\])+/|(<[^<>\s]+>)')
_BY_ID = re.compile(rb"<\[(\^?)(\*|[\d,-]+)\]>")


def names_in(source: str) -> frozenset[bytes]:
    """Each name with its brackets, from a grammar in llguidance's form."""
    texts = (grammar.get("lark_grammar", "") for grammar in json.loads(source)["grammars"])
    return frozenset(name.encode() for text in texts for name in _LARK_PARTS.findall(text) if name)


def ordinary_ids(
    names: Collection[bytes], token_bytes: Sequence[bytes], special_ids: Collection[int]
) -> frozenset[int]:
    """The named tokens that are not special. Where a special token has the same text, the name means that."""
    wanted = {name for name in names if not _BY_ID.fullmatch(name)} - {token_bytes[i] for i in special_ids}
    if not wanted:
        return frozenset()
    return frozenset({piece: i for i, piece in enumerate(token_bytes) if piece in wanted}.values())


def named(
    names: Collection[bytes], token_bytes: Sequence[bytes], special_ids: Collection[int]
) -> Bool[np.ndarray, " vocab"]:
    """Which ids the names stand for. `special_ids` includes the `ordinary_ids`."""
    is_named = np.zeros(len(token_bytes), bool)
    is_named[[i for i in special_ids if token_bytes[i] in names]] = True
    for by_id in filter(None, map(_BY_ID.fullmatch, names)):
        listed = np.full(len(token_bytes), by_id[2] == b"*")
        for first, last in re.findall(rb"(\d+)-?(\d*)", by_id[2]):
            listed[int(first) : int(last or first) + 1] = True
        is_named |= ~listed if by_id[1] else listed
    return is_named
