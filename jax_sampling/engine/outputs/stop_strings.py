"""Follows a text through many stop strings at once, in time and memory that grow with the text alone."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jax_sampling._util.token_lookups import Tokenizer, cache_by_tokenizer

type Symbol = str | int
"""A character, or the id of a special token that the text leaves out."""


class Spelling(NamedTuple):
    """One way in which an output can hold a stop string."""

    stop: str
    symbols: Sequence[Symbol]


class Prefix:
    """The longest end of the text that starts a stop string: a node of the Aho-Corasick automaton.

    Nodes are made when a text first reaches them, so a long stop string costs nothing until it is written.

    >>> prefix = Prefix([Spelling("aab", "aab")])
    >>> [(prefix := prefix.after(character)).num_characters for character in "aaab"], prefix.match
    ([1, 2, 2, 3], (3, 'aab'))
    """

    __slots__ = ("_children", "_depth", "_fallback", "_longer", "match", "num_characters")

    def __init__(
        self,
        spellings: Sequence[Spelling],
        depth: int = 0,
        num_characters: int = 0,
        fallback: "Prefix | None" = None,
    ) -> None:
        self.num_characters = num_characters
        self.match: tuple[int, str] | None = None if fallback is None else fallback.match
        """The longest stop string that ends here, after how many characters of the text it covers."""
        self._depth, self._fallback = depth, fallback
        self._children: dict[Symbol, Prefix] = {}
        self._longer: dict[Symbol, list[Spelling]] = {}
        for spelling in spellings:
            if len(spelling.symbols) > depth:
                self._longer.setdefault(spelling.symbols[depth], []).append(spelling)
            else:
                self.match = (num_characters, spelling.stop)

    def after(self, symbol: Symbol) -> "Prefix":
        """Where the text stands after one more symbol."""
        childless, node = [], self
        while symbol not in node._children:
            if symbol in node._longer:
                childless.append(node)
            if node._fallback is None:
                break
            node = node._fallback
        node = node._children.get(symbol, node)
        for parent in reversed(childless):  # Each new node falls back on the one before it.
            num_characters = parent.num_characters + isinstance(symbol, str)
            node = Prefix(parent._longer[symbol], parent._depth + 1, num_characters, node)
            parent._children[symbol] = node
        return node


@cache_by_tokenizer(256)
def spellings_with_special_tokens(tokenizer: Tokenizer, stop: str) -> tuple[Spelling, ...]:
    """The stop string as the model would write it, if it holds the whole text of some special tokens."""
    pieces, data = tokenizer.token_bytes, stop.encode(errors="ignore")
    named = {pieces[i]: i for i in tokenizer.special_token_ids if pieces[i] and pieces[i] in data}
    if not named:
        return ()
    symbols: list[Symbol] = []
    for part in re.split(b"(%b)" % b"|".join(map(re.escape, sorted(named, key=len, reverse=True))), data):
        symbols += [named[part]] if part in named else part.decode(errors="replace")
    return (Spelling(stop, tuple(symbols)),)
