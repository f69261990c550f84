"""The rules of the device half in slow, plain float64 NumPy, one row at a time.

row = Row(SamplingParams(top_k=2), prompt=[1], output=[0, 0], vocab_size=3)
edited = penalize(row, logits)              # after masks, biases and penalties
status(row, edited)                         # a name, such as "OK"
log_distribution(row.params, edited)        # what is drawn from
kept_bounds(row.params, edited)             # what is surely kept, and what float32 rounding may keep
report(row, logits, log_p, token_id, "raw", 5)

The tests and `check-device` hold the back ends to this, so it must share no code with them.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float64, Int, Int32
from numpy.typing import ArrayLike

from jax_sampling.params import SamplingParams

type Values = Float64[np.ndarray, " width"]
type Kept = Bool[np.ndarray, " width"]

GREEDY_BELOW = 1e-5
ROUNDING = 16 * float(np.finfo(np.float32).eps)
"""How far, relatively, float32 sums and exponentials may move a boundary."""


@dataclasses.dataclass(frozen=True)
class Row:
    params: SamplingParams
    prompt: Sequence[int] = ()
    output: Sequence[int] = ()
    _: dataclasses.KW_ONLY
    vocab_size: int
    eos_token_ids: Sequence[int] = ()
    max_history: int = 32_768

    @property
    def history(self) -> list[int]:
        return [*self.prompt, *self.output]

    @property
    def finished(self) -> bool:
        stops = {*self.params.stop_token_ids, *(() if self.params.ignore_eos else self.eos_token_ids)}
        limit = self.params.max_tokens
        return bool(stops.intersection(self.output)) or (limit is not None and len(self.output) >= limit)

    def after(self, *token_ids: int) -> "Row":
        """With more output; -1 is no token."""
        return dataclasses.replace(self, output=[*self.output, *(int(t) for t in token_ids if t >= 0)])


# Masks, biases and penalties.


def pack_bitmask(allowed: Bool[np.ndarray, "*rows ids"]) -> Int32[np.ndarray, "*rows words"]:
    """From booleans `[..., ids]` to int32 words."""
    allowed = np.asarray(allowed, bool)
    words = np.zeros((*allowed.shape[:-1], -(-allowed.shape[-1] // 32)), np.uint32)
    for bit in range(32):
        column = allowed[..., bit::32]
        words[..., : column.shape[-1]] |= column.astype(np.uint32) << bit
    return words.view(np.int32)


def unpack_bitmask(words: Int[np.ndarray, " words"], width: int) -> Kept:
    ids = np.arange(width)
    words = np.append(np.asarray(words, np.int64), np.zeros(width // 32 + 1, np.int64))
    return (words[ids // 32] >> (ids % 32)) & 1 == 1


def banned_by_sequences(sequences: Sequence[Sequence[int]], output: Sequence[int]) -> list[int]:
    output = list(output)
    return [ids[-1] for ids in sequences if len(ids) == 1 or output[-(len(ids) - 1) :] == list(ids[:-1])]


def banned_by_ngrams(size: int, history: list[int]) -> list[int]:
    starts = range(len(history) - size + 1) if size else ()
    ending = history[len(history) - size + 1 :]
    return [history[start + size - 1] for start in starts if history[start : start + size - 1] == ending]


def dry_penalties(params: SamplingParams, history: list[int]) -> dict[int, float]:
    breakers = set(params.dry_sequence_breaker_ids)
    longest: dict[int, int] = {}
    for place, token in enumerate(history):
        length = 0
        while length < place and history[place - 1 - length] == history[-1 - length] not in breakers:
            length += 1
        if token not in breakers and length >= params.dry_allowed_length:
            longest[token] = max(length, longest.get(token, 0))
    return {
        token: params.dry_multiplier * np.float64(params.dry_base) ** (length - params.dry_allowed_length)
        for token, length in longest.items()
    }


def penalize(
    row: Row,
    logits: ArrayLike,
    bitmask: Int[np.ndarray, " words"] | None = None,
    bias: ArrayLike | None = None,
) -> Values:
    """Everything before the temperature. A banned token is -inf, whatever its logit was."""
    params, x = row.params, np.array(logits, np.float64)
    ids = np.arange(len(x))
    allowed = (ids < row.vocab_size) & (x != -np.inf)
    if bitmask is not None:
        allowed &= unpack_bitmask(bitmask, len(x))
    if params.allowed_token_ids is not None:
        allowed &= np.isin(ids, params.allowed_token_ids)
    allowed[banned_by_sequences(params.bad_token_sequences, row.output)] = False
    allowed[banned_by_ngrams(params.no_repeat_ngram_size, row.history)] = False

    biases = np.zeros((2, len(x)))
    for token, amount in (params.logit_bias or {}).items():
        biases[0, token] = amount
    if bias is not None:
        biases[1, : row.vocab_size] = np.asarray(bias, np.float64)[: row.vocab_size]
    allowed &= (biases != -np.inf).all(0)
    x[allowed] += biases[:, allowed].sum(0)

    others = allowed & ~np.isin(ids, [*row.eos_token_ids, *params.stop_token_ids])
    if len(row.output) < params.min_tokens and others.any():
        allowed = others
    x[~allowed] = -np.inf

    for token in set(row.history if params.penalize_prompt else row.output):
        x[token] = (
            x[token] / params.repetition_penalty if x[token] > 0 else x[token] * params.repetition_penalty
        )
    for token, count in Counter(row.output).items():
        x[token] -= params.frequency_penalty * count + params.presence_penalty
    if params.dry_multiplier:
        for token, penalty in dry_penalties(params, row.history).items():
            x[token] -= penalty
    return x


def status(row: Row | None, edited: Values) -> str:
    """The name of the `Status`. A row of None is empty."""
    if row is None:
        return "EMPTY"
    if (row.params.dry_multiplier or row.params.no_repeat_ngram_size) and len(row.history) > row.max_history:
        return "OVERFLOW"
    if not (edited < np.inf).all():
        return "NON_FINITE"
    return "OK" if (edited > -np.inf).any() else "NO_TOKEN"


# Truncation. Each takes logits that are divided by the temperature, and returns which tokens it keeps.
# A positive `slack` moves its boundary so as to keep more, and a negative one so as to keep fewer.


def log_softmax(x: Values) -> Values:
    x = x - x.max()
    return x - np.log(np.exp(x).sum())


def weights(x: Values) -> Values:
    """Exactly 1 at the top, so that the share of some tied tokens is rounded once, as a parameter is."""
    return np.exp(x - x.max())


def entropy(x: Values) -> float:
    log_p = log_softmax(x)
    masses = np.exp(log_p)
    return -(masses[masses > 0] * log_p[masses > 0]).sum()


def order(x: Values) -> Int[np.ndarray, " width"]:
    """By value, and among equals by lowest id."""
    return np.argsort(-x, kind="stable")


def top_n_sigma(x: Values, n: float, slack: float = 0.0) -> Kept:
    return x.max() - x <= (n * x[x > -np.inf].std() * (1 + slack) if n else np.inf)


def min_p(x: Values, p: float, slack: float = 0.0) -> Kept:
    return x - x.max() >= (np.log(p) * (1 + slack) - slack * (p < 1) if p else -np.inf)


def top_k(x: Values, k: int, slack: float = 0.0) -> Kept:
    return np.argsort(order(x)) < (k if k > 0 else len(x))


def top_p(x: Values, p: float, slack: float = 0.0) -> Kept:
    ordered = order(x)
    running = weights(x)[ordered].cumsum()
    before = np.append(0, running[:-1]) / running[-1]
    kept = np.empty(len(x), bool)
    kept[ordered] = (before < p * (1 + slack)) | (p == 1)
    return kept


def typical_p(x: Values, p: float, slack: float = 0.0) -> Kept:
    """The tokens whose surprise is nearest to the entropy, up to a mass of p. Equally near ones all stay."""
    log_p = log_softmax(x)
    masses, expected = np.exp(log_p), entropy(x)
    distances = np.abs(-log_p - expected)
    nearest = np.argsort(distances)
    nearer = np.searchsorted(distances[nearest], distances * (1 - slack) - slack * (1 + expected))
    # A token never waits for its equals, however the distances are rounded.
    _, group, sizes = np.unique(x, return_inverse=True, return_counts=True)
    before = np.append(0, masses[nearest].cumsum())[nearer] - (slack < 0) * sizes[group] * masses
    return (before < p * (1 + slack)) | (p == 1)


def epsilon_cutoff(x: Values, epsilon: float, slack: float = 0.0) -> Kept:
    lowest = np.log(epsilon)
    return (log_softmax(x) >= lowest - slack * (1 - lowest)) | (x == x.max())


def eta_cutoff(x: Values, eta: float, slack: float = 0.0) -> Kept:
    return epsilon_cutoff(x, min(eta, np.sqrt(eta) * np.exp(-entropy(x))), slack)


def xtc(x: Values, threshold: float, slack: float = 0.0) -> Kept:
    ordered = order(x)
    likely = (weights(x) / weights(x).sum() >= threshold * (1 + slack)) & (x > -np.inf)
    kept = np.ones(len(x), bool)
    kept[ordered[likely[ordered]][:-1]] = False
    return kept


def _steps(params: SamplingParams, xtc_applies: bool) -> list[tuple[Callable[..., Kept], Any]]:
    if params.temperature < GREEDY_BELOW:
        return [(top_k, 1)]
    steps = [
        (step, getattr(params, step.__name__))
        for step in (top_n_sigma, min_p, top_k, top_p, typical_p, epsilon_cutoff, eta_cutoff)
        if step.__name__ in params.changed()
    ]
    return [*steps, (xtc, params.xtc_threshold)] if xtc_applies else steps


def _scaled(params: SamplingParams, x: Values) -> Values:
    return x if params.temperature < GREEDY_BELOW else x / params.temperature


def log_distribution(params: SamplingParams, edited: ArrayLike, xtc_applies: bool = False) -> Values:
    """Of a row with status OK, given how its XTC coin fell."""
    x = _scaled(params, np.asarray(edited, np.float64))
    for step, value in _steps(params, xtc_applies):
        x = np.where(step(x, value), x, -np.inf)
    return log_softmax(x)


def kept_bounds(params: SamplingParams, edited: ArrayLike, xtc_applies: bool = False) -> tuple[Kept, Kept]:
    """The tokens that are kept however each boundary is rounded, and those kept for some rounding."""
    x = _scaled(params, np.asarray(edited, np.float64))
    outcomes = [x > -np.inf]
    for step, value in _steps(params, xtc_applies):
        outcomes = [
            kept & step(np.where(kept, x, -np.inf), value, slack)
            for kept in outcomes
            for slack in (-ROUNDING, 0.0, ROUNDING)
        ]
        outcomes = list({kept.tobytes(): kept for kept in outcomes if kept.any()}.values())
    return np.all(outcomes, 0), np.any(outcomes, 0)


def renormalised(params: SamplingParams, edited: ArrayLike, kept: Kept) -> Values:
    return log_softmax(np.where(kept, _scaled(params, np.asarray(edited, np.float64)), -np.inf))


# Logprobs.


class Report(NamedTuple):
    logprob: float
    rank: int
    top_token_ids: Int[np.ndarray, " count"]
    top_logprobs: Float64[np.ndarray, " count"]


def report(
    row: Row, logits: ArrayLike, kept_logits: ArrayLike, token_id: int, mode: str, count: int
) -> Report:
    """`logits` are the model's. `kept_logits` are the edited ones, with -inf where truncation removed one;
    for a greedy row, or in the mode "penalized", untruncated."""
    x = np.array(logits if mode in ("raw", "scaled") else kept_logits, np.float64)[: row.vocab_size]
    x[~np.isfinite(x)] = -np.inf
    ordered = order(x)
    log_p = log_softmax(x if mode == "raw" else _scaled(row.params, x))
    listed = [token for token in ordered[:count] if x[token] > -np.inf][: row.params.logprobs]
    missing = count - len(listed)
    return Report(
        logprob=log_p[token_id],
        rank=ordered.tolist().index(token_id) + 1,
        top_token_ids=np.array(listed + [-1] * missing, int),
        top_logprobs=np.append(log_p[listed], [-np.inf] * missing),
    )
