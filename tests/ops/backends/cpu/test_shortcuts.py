"""The CPU proves most draws from bounds. Its tokens must be those of the path with no such shortcut."""

import dataclasses

import numpy as np
import pytest

import jax_sampling as js
from tests import oracle

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

ROWS, SIZE, WIDTH, DRAFTS = 48, 6_500, 6_541, 2
CPU = js.Sampler(
    SIZE,
    logits_width=WIDTH,
    penalizers=[js.penalizers.CountPenalties()],
    truncations=["min_p", "top_k", "top_p", "xtc"],
    backend="cpu",
)
PLAIN = dataclasses.replace(CPU, backend="accelerator")
CHOICES = {
    "temperature": [0, 0.02, 0.5, 0.8, 1, 1.5],
    "top_k": [0, 0, 1, 2, 10, 23, 24, 50, 200],
    "top_p": [1, 1, 0.3, 0.8, 0.95],
    "min_p": [0, 0, 0.02, 0.3],
}
PENALTIES = {
    "repetition_penalty": [1, 1.3, 3, 0.7],
    "frequency_penalty": [0, 0.5, 2, -0.5],
    "presence_penalty": [0, 1, 1, -1],
}


def scenario(seed, positions, penalized):
    """Peaked logits with ties. The likeliest are penalized, and in some rows crowd into few blocks."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(ROWS, positions, WIDTH))
    likely = np.array([rng.choice(rng.choice([300, SIZE]), 60, replace=False) for _ in range(ROWS)])
    for row, ids in zip(logits, likely, strict=True):
        row[:, ids] = 8 + rng.exponential(rng.choice([0.5, 1, 2]), (positions, 60))
    logits[..., SIZE:] = 30
    choices = CHOICES | (PENALTIES if penalized else {})
    params = [
        js.SamplingParams(
            seed=int(rng.integers(2**62)), **{name: rng.choice(values) for name, values in choices.items()}
        )
        for _ in range(ROWS)
    ]
    state = CPU.init(params, likely[:, :10], output_ids=rng.permuted(likely, axis=1)[:, :20])
    return rng, state, np.float32(np.round(logits * 4) / 4)


@pytest.mark.parametrize("penalized", [False, True])
def test_sample(penalized):
    for seed in range(12):
        _, state, logits = scenario(seed, 1, penalized)
        tokens = CPU.sample(state, logits[:, 0]).token_ids
        assert (tokens >= 0).all()
        np.testing.assert_array_equal(tokens, PLAIN.sample(state, logits[:, 0]).token_ids)


def test_the_quick_race_proves_most_peaked_rows_by_itself(monkeypatch):
    """With no row done again, an unproven one has no token. The mode gives this a program of its own."""
    monkeypatch.setattr("jax_sampling.ops.backends.cpu.draw.redo_rows", lambda wanted, redo, results: results)
    alone = dataclasses.replace(CPU, logprobs_mode="scaled")
    for penalized, least in [(False, 0.55), (True, 0.65)]:
        shares = []
        for seed in range(12):
            _, state, logits = scenario(seed, 1, penalized)
            tokens, expected = (
                np.asarray(each.sample(state, logits[:, 0]).token_ids) for each in (alone, PLAIN)
            )
            np.testing.assert_array_equal(tokens[tokens >= 0], expected[tokens >= 0])
            is_random = np.asarray(state.settings.parameters["temperature"]) > 0.1
            shares.extend(tokens[is_random] >= 0)
        assert least < np.mean(shares) < 1


@pytest.mark.parametrize("levels", [1, 3, 40, 2**20], ids="{} levels".format)
def test_flat_rows(levels):
    """No bound proves these, so they are searched. About one rough search in twenty is done again."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        logits = np.float32(np.round(rng.normal(size=(ROWS, WIDTH)) * (levels - 1) / 6) * 6 / levels)
        params = [
            js.SamplingParams(
                seed=int(rng.integers(2**62)),
                temperature=rng.choice([0.5, 1, 20]),
                top_k=rng.choice([0, 65, 130, 1_000, SIZE - 1]),
                # No share of equal tokens is exactly one of these, so rounding decides nothing.
                top_p=rng.choice([1, 0.00371, 0.31713, 0.90371]),
                xtc_probability=rng.choice([0, 0, 0, 1]),
                xtc_threshold=0.0101,
            )
            for _ in range(ROWS)
        ]
        state = CPU.init(params)
        tokens = CPU.sample(state, logits).token_ids
        assert (tokens >= 0).all()
        np.testing.assert_array_equal(tokens, PLAIN.sample(state, logits).token_ids)


def test_a_bias_and_slots_in_another_order():
    for seed in range(6):
        rng, state, logits = scenario(seed, 1, penalized=True)
        order, bias = rng.permutation(ROWS), np.float32(rng.choice([0, 0, 2, -3, -np.inf], (ROWS, WIDTH)))
        expected = np.asarray(PLAIN.sample(state, logits[:, 0] + bias).token_ids)
        tokens = CPU.sample(state, logits[order, 0], bias=bias[order], rows=order).token_ids
        np.testing.assert_array_equal(tokens, expected[order])


def test_verify_under_a_bitmask():
    for seed in range(8):
        rng, state, logits = scenario(seed, 1, penalized=True)
        allowed = rng.random((ROWS, SIZE)) < rng.choice([0.1, 0.5, 0.95], (ROWS, 1))
        bitmask = oracle.pack_bitmask(allowed)
        # The same logits at each position, so that a draft changes the counts of a likely token.
        logits, bitmask = np.repeat(logits, DRAFTS + 1, 1), np.repeat(bitmask[:, None], DRAFTS + 1, 1)
        expected, ahead = [], state
        for _ in range(DRAFTS + 1):
            expected.append(
                PLAIN.sample(
                    ahead, np.where(np.pad(allowed, ((0, 0), (0, WIDTH - SIZE))), logits[:, 0], -np.inf)
                ).token_ids
            )
            ahead = PLAIN.update(ahead, expected[-1])
        expected = np.stack(expected, 1)
        np.testing.assert_array_equal(
            CPU.verify(state, logits, expected[:, :-1], bitmask=bitmask).token_ids, expected
        )
