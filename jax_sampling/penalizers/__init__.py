"""The Penalizer interface and the built-in penalizers."""

from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.penalizers.allowed_tokens import AllowedTokens
from jax_sampling.penalizers.banned_sequences import BannedSequences
from jax_sampling.penalizers.base import Penalizer
from jax_sampling.penalizers.chain import DEFAULT_PENALIZERS
from jax_sampling.penalizers.counts import CountPenalties
from jax_sampling.penalizers.logit_bias import LogitBias
from jax_sampling.penalizers.min_tokens import MinTokens
from jax_sampling.penalizers.repeats import RepeatPenalties

__all__ = [
    "DEFAULT_PENALIZERS",
    "AllowedTokens",
    "BannedSequences",
    "CountPenalties",
    "LogitBias",
    "MinTokens",
    "Penalizer",
    "RepeatPenalties",
    "Vocab",
]
