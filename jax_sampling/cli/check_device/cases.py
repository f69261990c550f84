"""What is checked and timed. Parameters are traced, so these cases need only seven programs."""

import dataclasses
from typing import Literal

from jax_sampling._util import synthetic_logits as logits
from jax_sampling.params import SamplingParams

type Kind = tuple[logits.Source, SamplingParams]
MAX_LOGPROBS = 5


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    kinds: tuple[Kind, ...]
    """The rows take these in turn."""

    dtype: str = "bfloat16"
    masked: bool = False
    logprobs: Literal["raw", "processed"] | None = None
    drafts: int = 0
    """With any, the call is `verify`."""

    timed: bool = True
    """A case that is not has a row of every kind however few were asked for, and an empty row last."""

    @property
    def program(self) -> tuple[object, ...]:
        """Equal for cases that share a compilation."""
        return self.dtype, self.masked, self.logprobs, self.drafts


def _like_a_model(params: SamplingParams) -> tuple[Kind, ...]:
    return tuple((source, params) for source in logits.LIKE_A_MODEL)


GREEDY = SamplingParams(temperature=0)
WARM = SamplingParams(temperature=0.8)
TOP_P = WARM.replace(top_p=0.95)
TOP_K = TOP_P.replace(top_k=50)
# Round penalties would land some logits on others, where float32 and float64 may order them differently.
PENALIZED = TOP_K.replace(repetition_penalty=1.113, frequency_penalty=0.317, presence_penalty=0.271)
# A kernel works out the winner's penalty more than once, and must round it alike each time.
REWARDED = GREEDY.replace(repetition_penalty=0.913, frequency_penalty=-1.317)

_HARD: tuple[Kind, ...] = (
    (logits.tied, GREEDY),
    (logits.tied, TOP_P.replace(top_k=101)),
    (logits.tied, TOP_P),
    (logits.constant, WARM.replace(top_k=7)),
    (logits.with_nan, TOP_K),
    (logits.with_infinity, GREEDY),
    (logits.all_banned, TOP_P),
    (logits.nearly_all_banned, TOP_K),
    (logits.far_below_zero, TOP_P.replace(temperature=1.5)),
    (logits.noise, WARM.replace(top_k=5000)),
    (logits.wide, WARM.replace(min_p=0.02)),
    (logits.wide, WARM.replace(top_n_sigma=3, typical_p=0.9)),
    (logits.wide, WARM.replace(epsilon_cutoff=3e-4, eta_cutoff=2e-3)),
    (logits.wide, TOP_K.replace(xtc_probability=1, xtc_threshold=0.05)),
    (logits.peaked, PENALIZED.replace(logit_bias={5: 17.3}, no_repeat_ngram_size=2, dry_multiplier=0.83)),
)


def _on_hard_logits(*params: SamplingParams) -> tuple[Kind, ...]:
    """A batch's parameters choose its route, so each route must meet these logits in a batch of its own."""
    return tuple((source, each) for each in params for source in dict.fromkeys(source for source, _ in _HARD))


_MIXED: tuple[Kind, ...] = (
    (logits.peaked, GREEDY),
    (logits.peaked, WARM),
    (logits.wide, TOP_P),
    (logits.peaked, PENALIZED),
    (logits.peaked, TOP_K),
    (logits.tied, TOP_K),
    (logits.wide, PENALIZED),
)

_IN_BOTH_DTYPES = (
    Case("greedy", _like_a_model(GREEDY)),
    Case("temperature alone", _like_a_model(WARM)),
    Case("top_k 50, top_p", _like_a_model(TOP_K)),
    Case("penalties, bitmask", _like_a_model(PENALIZED), masked=True),
    Case("top_p alone", _like_a_model(TOP_P)),
    Case("top_k 100, top_p", _like_a_model(TOP_P.replace(top_k=100))),
    Case("noise, top_p", ((logits.noise, TOP_P),)),
    Case("hard rows", _HARD, timed=False),
)
CASES = (
    *_IN_BOTH_DTYPES,
    Case("hard logits, greedy", _on_hard_logits(GREEDY), timed=False),
    Case("hard logits, top_k 50", _on_hard_logits(TOP_K), timed=False),
    Case("hard logits, search", _on_hard_logits(TOP_P, TOP_P.replace(top_k=5000)), timed=False),
    Case("greedy, penalties", ((logits.wide, REWARDED),), timed=False),
    Case("top_k 50, logprobs", _like_a_model(TOP_K), logprobs="raw"),
    Case("hard rows, logprobs", _HARD, logprobs="raw", timed=False),
    Case("verify", _MIXED, masked=True, drafts=3, timed=False),
    *(dataclasses.replace(case, dtype="float32") for case in _IN_BOTH_DTYPES),
    Case("hard rows, processed", _HARD, "float32", masked=True, logprobs="processed", timed=False),
)
