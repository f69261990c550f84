"""The few sizes that the engine pads its arrays to, so that everything can be compiled ahead."""

import dataclasses
import functools
from collections.abc import Iterable

from jax_sampling._util import checks

_FEWEST_SCORED = 64
_MOST_SCORED_LOGITS = 2**26
"""256 MiB of float32."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shapes:
    """Each size is rounded up to a bucket.

    >>> shapes = Shapes(
    ...     max_batch_size=32, max_length=99, max_prefill_tokens=64, num_drafts=0, row_buckets=row_buckets(32)
    ... )
    >>> shapes.row_buckets, shapes.token_buckets
    ((1, 4, 16, 32), (1, 8, 16, 32, 64, 96))
    """

    max_batch_size: int
    max_length: int
    max_prefill_tokens: int
    num_drafts: int
    row_buckets: tuple[int, ...]

    @functools.cached_property
    def token_buckets(self) -> tuple[int, ...]:
        """A few tokens cost a model about the same as eight, since it has to read its weights."""
        most = self.max_prefill_tokens + self.row_buckets[-1] * (self.num_drafts + 1)
        return tuple(size for size in _ladder(2, most) if size in (1, most) or size >= 8)

    def scored_buckets(self, logits_width: int) -> tuple[int, ...]:
        """How many prompt tokens get their logprobs in one call of the model. Each takes a row of logits."""
        sizes = [size for size in _ladder(4, self.max_prefill_tokens) if size >= _FEWEST_SCORED]
        fitting = tuple(size for size in sizes if size * logits_width <= _MOST_SCORED_LOGITS)
        return fitting or (min(_FEWEST_SCORED, self.max_prefill_tokens),)

    def rows(self, num_rows: int) -> int:
        return next(bucket for bucket in self.row_buckets if bucket >= num_rows)

    def tokens(self, num_tokens: int, num_logits: int) -> int:
        """Far fewer tokens than logits is rare, and gets no shape of its own."""
        least = max(num_tokens, num_logits // 4)
        return next(bucket for bucket in self.token_buckets if bucket >= least)


def row_buckets(max_batch_size: int, given: Iterable[int] | None = None) -> tuple[int, ...]:
    """Coarse by default, since an empty row costs little and a compilation of the sampler seconds."""
    if given is None:
        return _ladder(4, max_batch_size)
    sizes = {
        checks.integer("each of batch_buckets", size, 1)
        for size in checks.items("batch_buckets", given, "sizes")
    }
    if max(sizes, default=0) < max_batch_size:
        raise ValueError(f"batch_buckets must reach max_batch_size, {max_batch_size}, got {sorted(sizes)}")
    return tuple(sorted(sizes))


def _ladder(factor: int, largest: int) -> tuple[int, ...]:
    sizes = [1]
    while sizes[-1] < largest:
        sizes.append(min(sizes[-1] * factor, largest))
    return tuple(sizes)
