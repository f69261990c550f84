"""What is sampled: the workloads, and their inputs as NumPy arrays that every contender shares."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np

from benchmarks.record_logits import recorded_logits
from jax_sampling import SamplingParams
from jax_sampling._util.synthetic_logits import LIKE_A_MODEL
from jax_sampling.penalizers import CountPenalties

type Source = Literal["recorded", "synthetic", "noise", "constant"]


class Shape(NamedTuple):
    rows: int
    width: int
    dtype: str


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    settings: tuple[SamplingParams, ...]
    """Each takes an equal run of the rows."""

    target: float | None = None
    """In floors, on a CPU."""

    source: Source = "recorded"
    padding: int = 0
    """Columns beyond the vocabulary."""

    history: tuple[int, int] = (0, 0)
    """The numbers of prompt and output tokens."""

    masked: bool = False


GREEDY = SamplingParams(temperature=0)
WARM = SamplingParams(temperature=0.8)
TOP_P = WARM.replace(top_p=0.95)
TOP_K = TOP_P.replace(top_k=50)
PENALIZED = TOP_K.replace(repetition_penalty=1.1, frequency_penalty=0.3, presence_penalty=0.3)
HISTORY = (512, 256)

LEAN: dict[str, Any] = {"penalizers": [CountPenalties()], "truncations": ("min_p", "top_k", "top_p")}
"""A sampler with the common features alone, which are all that the kernels do by themselves."""

WORKLOADS = {
    "greedy": Workload("Greedy", (GREEDY,), 2),
    "temperature": Workload("Temperature alone", (WARM,), 2.5),
    "top_k": Workload("top_k 50, top_p 0.95", (TOP_K,), 2.5),
    "padded": Workload("top_k 50, top_p 0.95, 267 padding columns", (TOP_K,), 2.5, padding=267),
    "top_p": Workload("top_p 0.95 alone", (TOP_P,), 2.5),
    "penalties": Workload("top_k, top_p, penalties, bitmask", (PENALIZED,), 3, history=HISTORY, masked=True),
    "mixed": Workload("Mixed rows", (GREEDY, WARM, TOP_K, TOP_P), 2.5),
    "top_k_100": Workload("top_k 100, top_p 0.95", (TOP_P.replace(top_k=100),), 2.5),
    "noise_top_p": Workload("Normal noise, top_p 0.95", (TOP_P,), 6, source="noise"),
    "noise_top_k": Workload("Normal noise, top_k 5,000", (WARM.replace(top_k=5000),), 8, source="noise"),
}


@dataclasses.dataclass(frozen=True)
class Batch:
    """One step's inputs. The arrays are shared, so no contender may write to them."""

    logits: np.ndarray
    vocab_size: int
    params: list[SamplingParams]
    prompt_ids: list[list[int]]
    output_ids: list[list[int]]
    bitmask: np.ndarray | None

    @classmethod
    def of(cls, workload: Workload, shape: Shape) -> "Batch":
        logits, vocab_size = logits_of(workload.source, shape), shape.width - workload.padding
        rng = np.random.default_rng(0)
        settings = [
            workload.settings[row * len(workload.settings) // shape.rows] for row in range(shape.rows)
        ]
        texts = [_text(row[:vocab_size], sum(workload.history), rng) for row in logits]
        words = (shape.rows, -(-vocab_size // 32))
        return cls(
            logits,
            vocab_size,
            [params.replace(seed=row) for row, params in enumerate(settings)],
            [text[: workload.history[0]] for text in texts],
            [text[workload.history[0] :] for text in texts],
            rng.integers(-(2**31), 2**31, words, np.int32) if workload.masked else None,
        )

    def rows(self) -> list["Batch"]:
        """A batch for each row."""
        return [
            Batch(
                self.logits[row],
                self.vocab_size,
                self.params[row],
                self.prompt_ids[row],
                self.output_ids[row],
                None if self.bitmask is None else self.bitmask[row],
            )
            for row in (slice(index, index + 1) for index in range(len(self.logits)))
        ]

    @property
    def unpadded_logits(self) -> np.ndarray:
        return np.ascontiguousarray(self.logits[:, : self.vocab_size])

    @property
    def has_penalties(self) -> bool:
        return any(
            each.repetition_penalty != 1 or each.frequency_penalty or each.presence_penalty
            for each in self.params
        )

    @property
    def is_uniform(self) -> bool:
        return all(each.replace(seed=0) == self.params[0].replace(seed=0) for each in self.params)

    def column(self, field: str, dtype: type = np.float32) -> np.ndarray:
        return np.array([getattr(each, field) for each in self.params], dtype)


@functools.lru_cache(maxsize=4)
def logits_of(source: Source, shape: Shape) -> np.ndarray:
    if source == "recorded":
        return recorded_logits(*shape)
    if source == "synthetic":
        rng = np.random.default_rng(0)
        rows = [LIKE_A_MODEL[row % len(LIKE_A_MODEL)](rng, shape.width) for row in range(shape.rows)]
        return np.array(rows).astype(shape.dtype)
    if source == "constant":
        return np.zeros(shape[:2], shape.dtype)
    return np.random.default_rng(0).standard_normal(shape[:2], np.float32).astype(shape.dtype)


def _text(logits: np.ndarray, length: int, rng: np.random.Generator) -> list[int]:
    """Half of it comes from the row's likeliest tokens, so that penalties reorder those, as in real text."""
    if not length:
        return []
    likeliest = np.argpartition(logits.astype(np.float32), -200)[-200:]
    is_likely = rng.random(length) < 0.5
    return np.where(is_likely, rng.choice(likeliest, length), rng.integers(len(logits), size=length)).tolist()
