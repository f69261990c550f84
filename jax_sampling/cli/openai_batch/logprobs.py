"""Logprobs in the three shapes that OpenAI's and vLLM's answers give them."""

import codecs
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax_sampling.engine import TokenLogprobs
    from jax_sampling.engine.protocols import Tokenizer

type Entries = Sequence["TokenLogprobs | None"]

_LOWEST = -9999.0
"""What OpenAI writes for a token with no mass, since JSON has no infinity."""


@dataclasses.dataclass(frozen=True)
class Passage:
    """A prompt or an output."""

    text: str
    token_ids: Sequence[int]
    entries: Entries


def without_ending(passage: Passage, tokenizer: "Tokenizer") -> Passage:
    """Drops the tokens past the end of the text: an EOS, a stop id or those of a stop string."""
    count = sum(offset < len(passage.text) for offset in _offsets(passage, tokenizer))
    return Passage(passage.text, passage.token_ids[:count], passage.entries[:count])


def of_chat(passage: Passage, tokenizer: "Tokenizer") -> dict[str, Any]:
    def token(token_id: int, logprob: float) -> dict[str, Any]:
        data = tokenizer.token_bytes[token_id]
        return {"token": _name(data), "logprob": max(logprob, _LOWEST), "bytes": list(data)}

    content = []
    for token_id, entry in zip(passage.token_ids, passage.entries, strict=True):
        # Null is not allowed here. A token that was forced was certain, and had no rivals.
        logprob, top = (0.0, {}) if entry is None else (entry.logprob, entry.top)
        content.append(token(token_id, logprob) | {"top_logprobs": [token(*pair) for pair in top.items()]})
    return {"content": content, "refusal": None}


def of_completion(passages: Sequence[Passage], tokenizer: "Tokenizer") -> dict[str, Any]:
    def top(entry: "TokenLogprobs") -> dict[str, float]:
        by_name: dict[str, float] = {}
        for token_id, logprob in (*entry.top.items(), (entry.token_id, entry.logprob)):
            # Of two tokens with one spelling, the likelier stays.
            by_name.setdefault(_name(tokenizer.token_bytes[token_id]), max(logprob, _LOWEST))
        return by_name

    entries = [entry for passage in passages for entry in passage.entries]
    offsets, start = [], 0
    for passage in passages:
        offsets += [start + offset for offset in _offsets(passage, tokenizer)]
        start += len(passage.text)
    return {
        "tokens": [_name(tokenizer.token_bytes[each]) for passage in passages for each in passage.token_ids],
        "token_logprobs": [entry and max(entry.logprob, _LOWEST) for entry in entries],
        "top_logprobs": [entry and top(entry) for entry in entries],
        "text_offset": offsets,
    }


def of_prompt(entries: Entries, tokenizer: "Tokenizer") -> list[dict[str, Any] | None]:
    """vLLM's `prompt_logprobs`: for each position, its own token and the top ones, by id."""

    def token(token_id: int, logprob: float, rank: int) -> dict[str, Any]:
        name = _name(tokenizer.token_bytes[token_id])
        return {str(token_id): {"logprob": max(logprob, _LOWEST), "rank": rank, "decoded_token": name}}

    def position(entry: "TokenLogprobs") -> dict[str, Any]:
        tokens = token(entry.token_id, entry.logprob, entry.rank)
        for rank, (token_id, logprob) in enumerate(entry.top.items(), start=1):
            tokens |= token(token_id, logprob, rank)
        return tokens

    return [None if entry is None else position(entry) for entry in entries]


def _name(data: bytes) -> str:
    r"""A token's text. Parts of characters are spelled out, or they would all have one name.

    >>> print(_name(b"caf"), _name(b"\xc3"))
    caf bytes:\xc3
    """
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _offsets(passage: Passage, tokenizer: "Tokenizer") -> Iterator[int]:
    """Where each token starts in the text, in characters. One that the text leaves out takes no room."""
    text, offset = passage.text, 0
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for token_id in passage.token_ids:
        yield offset
        data = tokenizer.token_bytes[token_id]
        if token_id in tokenizer.special_token_ids and not text.startswith(_name(data), offset):
            continue
        piece = decoder.decode(data)
        if not offset and not text.startswith(piece):
            piece = piece.removeprefix(" ")  # SentencePiece puts a space before a prompt.
        offset = min(offset + len(piece), len(text))
