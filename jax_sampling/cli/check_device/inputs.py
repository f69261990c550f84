"""A case's inputs, as NumPy arrays that the reference and every device share."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int32, UInt32

from jax_sampling.cli.check_device import reference, reference_draw
from jax_sampling.cli.check_device.cases import MAX_LOGPROBS, Case

DRAWS = 4
"""Each batch is sampled with this many sets of seeds."""

PROMPT_LENGTH, OUTPUT_LENGTH = 512, 256


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Without drafts there is one position."""

    case: Case
    rows: list[reference.Row]
    """The rows of `logits` beyond these are empty."""

    logits: Float[np.ndarray, "rows positions width"]
    bitmask: Int32[np.ndarray, "rows positions words"] | None
    draft_ids: Int32[np.ndarray, "rows drafts"]
    seeds: UInt32[np.ndarray, "draws rows 2"]

    def edited(self, index: int, position: int) -> tuple[reference.Row, reference.Values]:
        """A row after the drafts before this position, and its logits after masks and penalties."""
        row = self.rows[index].after(*self.draft_ids[index, :position])
        bitmask = None if self.bitmask is None else self.bitmask[index, position]
        return row, reference.penalize(row, self.logits[index, position], bitmask)


def make_inputs(case: Case, num_rows: int, width: int) -> Inputs:
    rng = np.random.default_rng(0)
    positions = case.drafts + 1
    if not case.timed:
        num_rows = max(num_rows // positions, len(case.kinds) + 1)
    kinds = [case.kinds[index % len(case.kinds)] for index in range(num_rows)]
    logits = np.array([[source(rng, width) for _ in range(positions)] for source, _ in kinds])
    rows = []
    for (_, params), own in zip(kinds if case.timed else kinds[:-1], logits, strict=False):
        text = _text(own[0], rng)
        params = params.replace(seed=0, logprobs=MAX_LOGPROBS if case.logprobs else None)
        rows.append(reference.Row(params, text[:PROMPT_LENGTH], text[PROMPT_LENGTH:], vocab_size=width))
    words = (num_rows, positions, -(-width // 32))
    inputs = Inputs(
        case,
        rows,
        logits.astype(jnp.dtype(case.dtype)),
        rng.integers(-(2**31), 2**31, words, np.int32) if case.masked else None,
        np.full((num_rows, case.drafts), -1, np.int32),
        rng.integers(2**32, size=(DRAWS, num_rows, 2), dtype=np.uint32),
    )
    _write_drafts(inputs)
    return inputs


def _text(logits: Float[np.ndarray, " width"], rng: np.random.Generator) -> list[int]:
    """Half of it comes from the row's likeliest tokens, so that penalties reorder those, as in real text."""
    length = PROMPT_LENGTH + OUTPUT_LENGTH
    likely = rng.choice(np.argpartition(logits, -200)[-200:], length)
    return np.where(rng.random(length) < 0.5, likely, rng.integers(len(logits), size=length)).tolist()


def _write_drafts(inputs: Inputs) -> None:
    """Under the first seeds, the rows have none, some or all of their drafts accepted."""
    drafts, width = inputs.case.drafts, inputs.logits.shape[-1]
    for index in range(len(inputs.rows)):
        for position in range(drafts):
            row, edited = inputs.edited(index, position)
            bounds = reference_draw.kept_bounds(row.params, edited)
            token_id = min(reference_draw.possible_tokens(row, edited, bounds, inputs.seeds[0, index]))
            is_wrong = position == index % (drafts + 1)
            inputs.draft_ids[index, position] = (token_id + is_wrong) % width
