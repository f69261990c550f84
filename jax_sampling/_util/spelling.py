"""Token ids for a piece of text that continues another.

A tokenizer takes each text for a whole one. SentencePiece puts a space before it, and some put another after
each added token. So a piece is encoded behind a short lead, and the result is checked against its bytes.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

_LEADS = ("", "\n", "0", "=", "a")  # Several, since one may merge with the piece or be normalized away.
_WINDOW = 256


class Speller:
    """Spells text in the middle of an output, with one tokenizer."""

    def __init__(self, token_bytes: Sequence[bytes], encode: Callable[[str], list[int]]) -> None:
        self._token_bytes, self._encode = token_bytes, encode

    def bytes_of(self, token_ids: Sequence[int]) -> bytes:
        return b"".join(self._token_bytes[i] for i in token_ids)

    def encode(self, text: str) -> list[int]:
        """The tokenizer's ids with no space added or lost. Its other changes, such as NFC, are kept."""
        token_ids, data = self._encode(text), text.encode()
        spelled = self.bytes_of(token_ids)
        if spelled == data:
            return token_ids
        if b"".join(spelled.split()) == b"".join(data.split()):
            exact = self.spell(data)
            if self.bytes_of(exact) == data:
                return exact
        return self._behind("\n", text) or token_ids

    def spell(self, data: bytes, avoided: Collection[int] = ()) -> list[int]:
        """Ids for exactly these bytes, or for as many as have tokens: the tokenizer's own, where they fit."""
        token_ids: list[int] = []
        while data:
            # The window grows, or a long text with many misfits would be encoded whole for each.
            size, run = _WINDOW, self._usual_run(data[:_WINDOW], avoided)
            while size < len(data) and len(self.bytes_of(run)) > size // 2:
                size *= 4
                run = self._usual_run(data[:size], avoided)
            if len(self.bytes_of(run)) < len(data):
                while len(run) > 1 and not self._token_bytes[run[-1]].strip(b" "):
                    run.pop()  # It may be the added space, in the place of the next word's own.
            run = run or [i for i in self.prefixes(data) if i not in avoided][:1]
            if not run:
                break
            token_ids += run
            data = data[len(self.bytes_of(run)) :]
        return token_ids

    def prefixes(self, data: bytes) -> Iterator[int]:
        """The tokens that the bytes start with: the longest first, and among twins the usual one."""
        for length in range(min(len(data), self._longest), 0, -1):
            twins = self._ids.get(data[:length], [])
            if len(twins) > 1:
                usual = self._usual_run(data[:length], ())
                twins = sorted(twins, key=lambda token_id: token_id not in usual)
            yield from twins

    def byte_fallbacks(self, data: bytes) -> list[int]:
        """The single-byte tokens that could start these bytes, if a piece spells the first character."""
        if not self._has_byte_fallback:
            return []
        character = _whole_characters(data[:4])[:1].encode()
        usual = self._usual_run(character, ()) if character in self._ids else []
        return [i for i in self._ids.get(data[:1], []) if i not in usual] if usual else []

    def _usual_run(self, data: bytes, avoided: Collection[int]) -> list[int]:
        """The tokenizer's ids for a start of the bytes, up to the first one that does not fit them."""
        best: list[int] = []
        best_end, text = 0, _whole_characters(data)
        for lead in _LEADS:
            if best_end == len(text.encode()):
                break
            run, end = [], 0
            for token_id in self._behind(lead, text):
                if token_id in avoided or not data.startswith(self._token_bytes[token_id], end):
                    break
                run.append(token_id)
                end += len(self._token_bytes[token_id])
            if end > best_end:
                best, best_end = run, end
        return best

    def _behind(self, lead: str, text: str) -> list[int]:
        """The ids of the text behind a lead, or none if the two do not part at a token's edge."""
        try:
            lead_ids, token_ids = self._encode(lead) if lead else [], self._encode(lead + text)
        except Exception:  # Text that it has no tokens for. Some tokenizers raise plain Exception for that.
            return []
        return token_ids[len(lead_ids) :] if token_ids[: len(lead_ids)] == lead_ids else []

    @functools.cached_property
    def _ids(self) -> dict[bytes, list[int]]:
        ids: dict[bytes, list[int]] = {}
        for token_id, piece in enumerate(self._token_bytes):
            ids.setdefault(piece, []).append(token_id)
        return ids

    @functools.cached_property
    def _longest(self) -> int:
        return max(map(len, self._token_bytes))

    @functools.cached_property
    def _has_byte_fallback(self) -> bool:
        return any(len(self._ids.get(bytes([byte]), [])) > 1 for byte in range(128))


def _whole_characters(data: bytes) -> str:
    """The text up to the first byte that is not part of a whole character."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        return data[: error.start].decode()
