"""Look-ups from text to token ids, remembered for each tokenizer."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

from jax_sampling._util.spelling import Speller


class Tokenizer(Protocol):
    """What parameters and controllers need of a tokenizer."""

    @property
    def token_bytes(self) -> Sequence[bytes]:
        """Each id's bytes. A special token has its literal text."""

    @property
    def special_token_ids(self) -> frozenset[int]: ...

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]: ...


def reference_to(tokenizer: Tokenizer, on_death: Callable[[Any], Any] | None = None) -> Callable[[], Any]:
    """A weak reference, or a strong one for a class that has none."""
    try:
        return weakref.ref(tokenizer, on_death)
    except TypeError:
        return lambda: tokenizer


def cache_by_tokenizer[Function: Callable[..., Any]](size: int) -> Callable[[Function], Function]:
    """Remembers the latest results of `function(tokenizer, *arguments)` for as long as the tokenizer lives.

    Tokenizers are told apart by identity, so they need not be hashable.
    """

    def decorate(function: Function) -> Function:
        caches: dict[int, Callable[..., Any]] = {}

        @functools.wraps(function)
        def cached(tokenizer: Tokenizer, *arguments: Any) -> Any:
            key = id(tokenizer)
            if key not in caches:
                reference = reference_to(tokenizer, lambda _: caches.pop(key, None))
                caches[key] = functools.lru_cache(size)(lambda *rest: function(reference(), *rest))
            return caches[key](*arguments)

        return cast(Function, cached)

    return decorate


@cache_by_tokenizer(1)
def speller_of(tokenizer: Tokenizer) -> Speller:
    reference = reference_to(tokenizer)  # Weak, or the cache would keep the tokenizer alive.
    return Speller(tokenizer.token_bytes, lambda text: reference().encode(text, add_special_tokens=False))


def encode_piece(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a text that continues another: no BOS, and no space put before it."""
    if not hasattr(tokenizer, "token_bytes"):  # Bad words ask no more of a tokenizer than `encode`.
        return tokenizer.encode(text, add_special_tokens=False)
    return speller_of(tokenizer).encode(text)


@cache_by_tokenizer(4096)
def spellings(tokenizer: Tokenizer, word: str) -> tuple[tuple[int, ...], ...]:
    """The tokens of a word in an output, with and without a space before it."""
    bare = word.lstrip(" ") or word
    texts = dict.fromkeys((bare, " " + bare, word))
    encoded = [tuple(encode_piece(tokenizer, text)) for text in texts]
    if not all(encoded):
        raise ValueError(f"each of bad_words must be text that the tokenizer can spell, got {word!r}")
    return tuple(dict.fromkeys(encoded))


@cache_by_tokenizer(256)
def ids_continuing(tokenizer: Tokenizer, half_character: bytes) -> tuple[int, ...]:
    """The ordinary tokens that carry on a character, and leave no other one unfinished."""
    return tuple(
        token_id
        for token_id in _ids_starting_within_a_character(tokenizer)
        if _is_whole_or_one_half(half_character + tokenizer.token_bytes[token_id])
    )


@cache_by_tokenizer(1)
def _ids_starting_within_a_character(tokenizer: Tokenizer) -> list[int]:
    within = (i for i, piece in enumerate(tokenizer.token_bytes) if b"\x80" <= piece < b"\xc0")
    return [i for i in within if i not in tokenizer.special_token_ids]


def _is_whole_or_one_half(data: bytes) -> bool:
    for missing in range(3):
        with contextlib.suppress(UnicodeDecodeError):
            return len((data + b"\x80" * missing).decode()) == 1 or not missing
    return False


@cache_by_tokenizer(256)
def ids_containing(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """The ids of all tokens whose bytes hold the text."""
    wanted = text.encode()
    ids = tuple(token_id for token_id, piece in enumerate(tokenizer.token_bytes) if wanted in piece)
    if not ids:
        raise ValueError(
            f"each of dry_sequence_breakers must lie within some token, got {text!r}; give a part of it"
        )
    return ids
