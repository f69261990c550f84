"""Sets of characters, and their UTF-8.

llguidance is asked which characters a class holds. So `\\w`, `\\p{Greek}` and `(?i)` mean exactly what they
mean on the host, whichever version of Unicode each side knows.
"""

import functools
from collections.abc import Callable

import llguidance
import numpy as np
from jaxtyping import Bool

from jax_sampling.automata.languages.expressions import EMPTY_TEXT, NOTHING, Branch, Language
from jax_sampling.automata.languages.limit import Limit

_TAILS = range(0x80, 0xC0)
_IN_CLASS, _ANY = b"x", b"y"
_SETTING_UP = 20
"""What it takes to start on a class, in probes."""


class _Probes:
    """A vocabulary of the bytes, and of each way to end a character and then claim that it is in a class."""

    bos_token_id = None

    def __init__(self) -> None:
        endings = [*([byte] for byte in range(0xC0)), *([one, two] for one in _TAILS for two in _TAILS)]
        self.tokens = [
            *(bytes([byte]) for byte in range(256)),
            *(bytes(e) + _IN_CLASS for e in endings),
            b"<>",
        ]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@functools.cache
def _probes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Probes()))


def acceptor(source: str) -> Callable[[bytes], bool]:
    """Whether a text is whole under a grammar in llguidance's form. A bad grammar accepts none."""
    matcher, end = llguidance.LLMatcher(_probes(), source, log_level=0), _probes().eos_token
    return lambda text: not matcher.is_error() and matcher.validate_tokens([*text, end]) > len(text)


def _matcher(pattern: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(_probes(), llguidance.LLMatcher.grammar_from_regex(pattern), log_level=0)
    if matcher.is_error():
        raise ValueError(f"llguidance cannot read its class of characters {pattern!r:.100}")
    return matcher


def character_class(pattern: str, limit: Limit) -> Branch:
    """The UTF-8 of the characters that a pattern for one character matches."""
    if pattern not in limit.classes:  # A cached class costs the same, so what is refused never varies.
        limit.classes[pattern], num_probes = _probed(pattern)
        limit.spend_probes(num_probes)
    return limit.classes[pattern]


@functools.lru_cache(1024)
def _probed(pattern: str) -> tuple[Branch, int]:
    """A class, and the number of probes that it took."""
    num_probes = _SETTING_UP
    plain = _matcher(f"{pattern}|a")
    # The second option leaves a choice at each byte. Where one is forced, masks have only its usual token.
    probe = _matcher(f"{pattern}{_IN_CLASS.decode()}|(?s:.){_ANY.decode()}")
    shared: dict[tuple[tuple[int, Language], ...], Branch] = {}

    def branch(targets: dict[int, Language]) -> Branch:
        byte_sets: dict[Language, int] = {}
        for byte, target in targets.items():
            byte_sets[target] = byte_sets.get(target, 0) | 1 << byte
        edges = tuple((byte_set, target) for target, byte_set in byte_sets.items() if target is not NOTHING)
        return shared.setdefault(edges, Branch(list(edges))) if edges else NOTHING

    @functools.cache
    def tails(allowed: bytes) -> Branch:
        """From a flag for each value of the last byte, or of the last two."""
        if len(allowed) == 64:
            return branch({0x80 + index: EMPTY_TEXT for index, flag in enumerate(allowed) if flag})
        return branch({0x80 + index: tails(allowed[index * 64 :][:64]) for index in range(64)})

    def endings(*prefix: int) -> Bool[np.ndarray, " endings"]:
        nonlocal num_probes
        state, num_probes = probe.deep_copy(), num_probes + 1
        state.consume_tokens(list(prefix))
        return np.frombuffer(state.compute_logit_bias(), np.uint8)[256:-1] != 0

    def after(*prefix: int) -> Branch:
        if plain.validate_tokens(list(prefix)) < len(prefix):
            return NOTHING
        if prefix[0] >= 0xF0 and len(prefix) == 1:
            return branch({byte: after(*prefix, byte) for byte in _TAILS})
        return tails(endings(*prefix)[slice(0x80, 0xC0) if prefix[0] < 0xE0 else slice(0xC0, None)].tobytes())

    targets: dict[int, Language] = dict.fromkeys(np.flatnonzero(endings()[:0x80]).tolist(), EMPTY_TEXT)
    targets |= {lead: after(lead) for lead in range(0xC2, 0xF5)}
    return branch(targets), num_probes
