"""One token's probabilities as plain Python, which both controllers and the engine's callers get."""

import dataclasses
from typing import Any

type Position = int | tuple[int, int]
"""A row of a sampler's output, and after `verify` a position in that row."""


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class KeptSet:
    """The tokens that masks and truncations left for one draw: one position of `js.rl.KeptSets`."""

    token_ids: list[int]
    """Best first."""
    offsets: list[float]
    """What biases and penalties added to the logit of each."""
    temperature: float
    overflowed: bool
    """More than the engine's `max_kept` were kept, so these are only the first of them."""


@dataclasses.dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """One token's logprob and rank, and the likeliest tokens at its position.

    The fields after `top` are None unless they were asked for.
    """

    token_id: int
    logprob: float
    rank: int
    """1 for the likeliest token."""
    top: dict[int, float]
    """Logprobs by token id, best first. Tokens with no mass are left out."""
    _: dataclasses.KW_ONLY
    named: dict[int, float] | None = None
    """The logprob of each of `logprob_token_ids`, in their order. One with no mass has -inf."""
    entropy: float | None = None
    """In nats."""
    kept: KeptSet | None = None
    """The set that the token was drawn from."""
    token_bytes: dict[int, bytes] | None = None
    """The exact bytes of this token, and of each in `top` and `named`, by id."""

    @property
    def decoded_tokens(self) -> dict[int, str] | None:
        """`token_bytes` as text. Part of a character becomes U+FFFD, so join the bytes and not these."""
        if self.token_bytes is None:
            return None
        return {token_id: data.decode(errors="replace") for token_id, data in self.token_bytes.items()}

    @property
    def decoded_token(self) -> str | None:
        """This token's own text."""
        return None if self.token_bytes is None else self.token_bytes[self.token_id].decode(errors="replace")


def read_logprobs(
    arrays: Any, index: Position, token_id: int, num_top: int, entropy: bool = False
) -> TokenLogprobs:
    """One position of a `SamplerOutput` or a result of `token_logprobs` that has come to the host."""
    top = zip(
        arrays.top_token_ids[index][:num_top].tolist(),
        arrays.top_logprobs[index][:num_top].tolist(),
        strict=True,
    )
    return TokenLogprobs(
        token_id,
        float(arrays.logprobs[index]),
        int(arrays.ranks[index]),
        {top_id: logprob for top_id, logprob in top if top_id >= 0},
        entropy=float(arrays.entropy[index]) if entropy else None,
    )
