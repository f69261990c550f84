"""What the reference allows for each draw of a case."""

import functools
from typing import NamedTuple

import numpy as np

from jax_sampling.cli.check_device import reference, reference_draw
from jax_sampling.cli.check_device.cases import MAX_LOGPROBS
from jax_sampling.cli.check_device.inputs import Inputs
from jax_sampling.cli.check_device.reference import Report

type Place = tuple[int, int, int]
"""A draw, a row and a position."""


class Expected(NamedTuple):
    status: str
    tokens: dict[int, list[Report]]
    """Each token that may be drawn, with the logprobs that may come with it if the case has any."""


def no_token(status: str) -> Expected:
    report = Report(-np.inf, 0, np.full(MAX_LOGPROBS, -1), np.full(MAX_LOGPROBS, -np.inf))
    return Expected(status, {-1: [report]})


def expect(inputs: Inputs) -> dict[Place, Expected]:
    """As if every position were reached. Empty rows are left out."""
    return {
        (draw, index, position): expected
        for index, position in np.ndindex(len(inputs.rows), inputs.case.drafts + 1)
        for draw, expected in enumerate(_expect_draws(inputs, index, position))
    }


def _expect_draws(inputs: Inputs, index: int, position: int) -> list[Expected]:
    row, edited = inputs.edited(index, position)
    if (status := reference.status(row, edited)) != "OK":
        return [no_token(status)] * len(inputs.seeds)
    bounds, mode = reference_draw.kept_bounds(row.params, edited), inputs.case.logprobs

    kept_logits = [edited]
    if mode == "processed" and row.params.temperature >= reference.GREEDY_BELOW:
        exactly = reference.log_distribution(row.params, edited, row.params.xtc_probability == 1) > -np.inf
        distinct = {kept.tobytes(): kept for kept in (exactly, *bounds) if kept.any()}
        kept_logits = [np.where(kept, edited, -np.inf) for kept in distinct.values()]

    @functools.cache
    def reports(token_id: int) -> list[Report]:
        if mode is None:
            return []
        logits = inputs.logits[index, position]
        return [reference.report(row, logits, kept, token_id, mode, MAX_LOGPROBS) for kept in kept_logits]

    draws = (reference_draw.possible_tokens(row, edited, bounds, seed) for seed in inputs.seeds[:, index])
    return [Expected("OK", {token_id: reports(token_id) for token_id in tokens}) for tokens in draws]
