"""Limits: the sizes of the lists in a sampler's state."""

import dataclasses

from jax_sampling._util import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """How much one request can ask of a `Sampler`. These fix the sizes of the arrays in its state.

    A request over a limit is refused by name. Each can be raised, at a cost in memory for every row.
    """

    max_history: int = 32_768
    """Prompt and output tokens of a row that uses DRY or `no_repeat_ngram_size`. Other rows have no limit."""

    max_logit_biases: int = 1_024
    """The ids in `logit_bias`."""
    max_stop_token_ids: int = 64
    """The ids in `stop_token_ids`."""
    max_bad_token_sequences: int = 256
    """The entries of `bad_token_sequences`, with each spelling of each of `bad_words`."""
    max_bad_token_sequence_length: int = 16
    """The tokens in one of those."""

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            object.__setattr__(self, name, checks.integer(name, value, 1))
