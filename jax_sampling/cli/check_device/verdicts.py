"""Holds a back end's outputs to the reference and to the CPU's tokens."""

from typing import Any

import numpy as np
from jaxtyping import Int

from jax_sampling.cli.check_device.expectations import Expected, Place, no_token
from jax_sampling.cli.check_device.inputs import Inputs
from jax_sampling.cli.check_device.reference import Report
from jax_sampling.sampler import SamplerOutput, Status

LOGPROB_TOLERANCE = 1e-3
"""Room for an approximate exp and log, but not for a logprob that was rounded to bfloat16."""

MAX_EXAMPLES = 5


def judge(
    inputs: Inputs,
    expectations: dict[Place, Expected],
    output: SamplerOutput,
    cpu_token_ids: Int[np.ndarray, "draws rows positions"] | None,
) -> dict[str, Any]:
    """`output` is on the host, and its arrays start with the axes of a `Place`.

    The CPU is judged too. So a token that the reference allows and that is not the CPU's is either down to
    rounding, or the CPU's own mismatch.
    """
    token_ids = np.asarray(output.token_ids)
    problems, count, rounding = [], 0, 0
    for draw, index in np.ndindex(token_ids.shape[:2]):
        reached, follows_cpu = index < len(inputs.rows), cpu_token_ids is not None
        for position, draft_id in enumerate([*inputs.draft_ids[index], -1]):
            place = draw, index, position
            expected = expectations[place] if reached else no_token("EMPTY")
            count += reached
            if problem := _problem(output, place, expected):
                problems.append(f"draw {draw}, row {index}, position {position}: {problem}")
            if follows_cpu and cpu_token_ids is not None and token_ids[place] != cpu_token_ids[place]:
                rounding += not problem and int(cpu_token_ids[place]) in expected.tokens
                follows_cpu = False  # One of them may accept a draft that the other does not.
            reached = reached and bool(token_ids[place] == draft_id >= 0)
    return {
        "draws": count,
        "mismatches": len(problems),
        "decided_by_rounding": rounding,
        "examples": problems[:MAX_EXAMPLES],
    }


def _problem(output: Any, place: Place, expected: Expected) -> str | None:
    status, token_id = int(output.status[place]), int(output.token_ids[place])
    if status != Status[expected.status]:
        name = next((each.name for each in Status if each == status), status)
        return f"status {name}, but the reference has {expected.status}"
    if token_id not in expected.tokens:
        return f"token {token_id}, but the reference draws {' or '.join(map(str, sorted(expected.tokens)))}"
    if output.logprobs is None:
        return None
    fields = output.logprobs, output.ranks, output.top_token_ids, output.top_logprobs
    actual = Report(*(field[place] for field in fields))
    differences = [_difference(actual, report) for report in expected.tokens[token_id]]
    return differences[0] if all(differences) else None


def _difference(actual: Report, expected: Report) -> str | None:
    """The tolerance is below 1, so ranks and ids must be equal."""
    for name, own, wanted in zip(Report._fields, actual, expected, strict=True):
        own, wanted = np.asarray(own), np.asarray(wanted)
        if not np.allclose(own, wanted, rtol=0, atol=LOGPROB_TOLERANCE):
            return f"{name} {own.tolist()}, but the reference has {wanted.tolist()}"
    return None
