"""Text from the bytes of tokens, in linear time, with stop strings and a way back."""

import codecs
import copy
from collections.abc import Iterable, Sequence
from typing import Self

from jax_sampling.engine.outputs.stop_strings import Prefix, Spelling, Symbol

type _Mark = tuple[int, Prefix, bytes]
"""After one token: the text's length, its end that may yet become a stop string, and any half character."""


class Detokenizer:
    """Grows a text by one token's bytes at a time. Half a character is never part of it.

    `special_spellings` are those of the stop strings that hold special tokens which the text leaves out.

    >>> text = Detokenizer(stops=["END"])
    >>> text.add(b"aE"), text.add(b"N"), text.read()
    (None, None, 'a')
    >>> text.add(b"Dz"), text.read()
    ('END', 'a')
    """

    def __init__(
        self,
        stops: Sequence[str] = (),
        include_stop: bool = False,
        special_spellings: Sequence[Spelling] = (),
    ) -> None:
        spellings = [*(Spelling(stop, stop) for stop in stops), *special_spellings]
        self._root = Prefix(spellings)
        self._openers = frozenset(spelling.symbols[0] for spelling in spellings)
        self._special_symbols = frozenset().union(*(spelling.symbols for spelling in special_spellings))
        self._include_stop = include_stop
        self._characters: list[str] = []
        self._marks: list[_Mark] = [(0, self._root, b"")]

    def __len__(self) -> int:
        """How many characters can be shown."""
        length, held, _ = self._marks[-1]
        return length - held.num_characters

    def read(self, start: int = 0) -> str:
        length, held, _ = self._marks[-1]
        return "".join(self._characters[start : length - held.num_characters])

    def add(self, piece: bytes, may_stop: bool = True, skipped_id: int | None = None) -> str | None:
        """Takes in one token. If that completes a stop string, ends the text there and returns the string.

        A special token that the text leaves out has an empty `piece`, and its id as `skipped_id`.
        """
        length, held, partial = self._marks[-1]
        data = partial + piece
        new, used = codecs.utf_8_decode(data, "replace", False)
        self._characters += new
        symbols: Iterable[Symbol] = [skipped_id] if skipped_id in self._special_symbols else new
        stop = None
        if held is not self._root or not self._openers.isdisjoint(symbols):
            held, match = _follow(held, symbols, length)
            if match and may_stop:
                start, end, stop = match
                del self._characters[end if self._include_stop else start :]
                held = self._root
        self._marks.append((len(self._characters), held, data[used:]))
        return stop

    def show_held(self) -> None:
        """Shows what was held back, so that no stop string starts in the text so far."""
        length, _, partial = self._marks[-1]
        self._marks[-1] = (length, self._root, partial)

    def truncate(self, num_tokens: int) -> None:
        del self._marks[num_tokens + 1 :]
        length, _, _ = self._marks[-1]
        del self._characters[length:]

    def copy(self) -> Self:
        other = copy.copy(self)
        other._characters, other._marks = self._characters.copy(), self._marks.copy()
        return other


def _follow(held: Prefix, symbols: Iterable[Symbol], end: int) -> tuple[Prefix, tuple[int, int, str] | None]:
    """What is held after the symbols, and the start, end and text of the first stop string that they end."""
    matches = []
    for symbol in symbols:
        held = held.after(symbol)
        end += isinstance(symbol, str)
        if held.match:
            size, stop = held.match
            matches.append((end - size, end, stop))
    return held, min(matches, default=None)
