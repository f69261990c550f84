"""The Drafter interface, and drafts by n-gram lookup."""

import array
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxtyping import Array, Float

from jax_sampling._util import checks, reprs
from jax_sampling.engine.protocols import Model
from jax_sampling.engine.shapes import Shapes
from jax_sampling.ops.draw.rejection import Rejection
from jax_sampling.sampler import Sampler, SamplerState


class DraftRow(NamedTuple):
    """A sequence that can take drafts in this step."""

    row_idx: int
    """Its row in the sampler's state, and its key in `Drafts`."""
    slot: int
    """Its slot in the model's cache. A drafter with a cache of its own can use the same number."""
    token_ids: list[int]
    """The prompt and the output so far. It is the engine's own list: do not change it."""
    max_drafts: int
    """How many drafts it has room for."""


@dataclasses.dataclass(frozen=True)
class Drafts:
    """What `Drafter.propose` returns. A row that is left out gets no drafts."""

    token_ids: Mapping[int, Sequence[int]]
    """Each row's guess at its next tokens, by `row_idx`."""
    logprobs: Float[Array, "rows num_tokens width"] | None = None
    """The distributions that the guesses were drawn from, for rejection sampling."""


class Drafter:
    """Guesses the next tokens for speculative decoding, so that the model can check several in one step.

    To write one, override `propose`, and the other methods too if it holds device memory.
    `docs/speculation.md` is the manual.
    """

    num_tokens: int = 4
    """The most tokens that it guesses for a row in one step."""
    rejection: Rejection = "token"
    """As for `Sampler.verify`. With "block", draw from `sampler.for_drafting(state)`, and give logprobs."""

    def __repr__(self) -> str:
        return reprs.call(self, num_tokens=self.num_tokens)

    def propose(self, rows: Sequence[DraftRow], sampler: Sampler, state: SamplerState) -> Drafts:
        """Guesses for these rows. `state` is the batch's, just before the draw, and must not be donated."""
        raise NotImplementedError(f"{type(self).__name__} must define propose()")

    def bind(self, model: Model, shapes: Shapes) -> "Drafter":
        """The drafter that one engine will use. Raise `ValueError` if it does not fit the model."""
        return self

    def warm_up(self, sampler: Sampler, state: SamplerState) -> Drafts:
        """Compiles what a state of this size needs, and returns drafts of the usual form for no rows."""
        return Drafts({})

    def release(self) -> None:
        """Frees the device memory. It may be asked for drafts again afterwards."""


class NgramDrafter(Drafter):
    """Finds the sequence's last few tokens earlier in it, and proposes what followed them there.

    The longest match of `min_ngram` to `max_ngram` tokens wins, and among equals the latest.

    >>> NgramDrafter(num_tokens=3).look_up([1, 2, 3, 4, 5, 6, 1, 2], 3)
    [3, 4, 5]
    """

    def __init__(self, num_tokens: int = 4, *, min_ngram: int = 2, max_ngram: int = 4) -> None:
        self.num_tokens = checks.integer("num_tokens", num_tokens, 1)
        self._min_ngram = checks.integer("min_ngram", min_ngram, 1)
        self._max_ngram = checks.integer("max_ngram", max_ngram, self._min_ngram)

    def __repr__(self) -> str:
        return reprs.call(
            self, num_tokens=self.num_tokens, min_ngram=self._min_ngram, max_ngram=self._max_ngram
        )

    def propose(self, rows: Sequence[DraftRow], sampler: Sampler, state: SamplerState) -> Drafts:
        return Drafts({row.row_idx: self.look_up(row.token_ids, row.max_drafts) for row in rows})

    def look_up(self, token_ids: Sequence[int], count: int) -> list[int]:
        """The `count` tokens that it would propose after these, or none if nothing matches."""
        packed = array.array("i", token_ids)
        data, size = packed.tobytes(), packed.itemsize
        for length in range(min(self._max_ngram, len(token_ids) - 1), self._min_ngram - 1, -1):
            ngram = data[-length * size :]
            found = data.rfind(ngram, 0, len(data) - size)
            while found > 0 and found % size:  # The bytes match, but across the borders of tokens.
                found = data.rfind(ngram, 0, found + len(ngram) - 1)
            if found >= 0:
                start = found // size + length
                # A match near the end means that the text repeats, so what follows it does too.
                following = token_ids[start : start + count]
                return [following[index % len(following)] for index in range(count)]
        return []
