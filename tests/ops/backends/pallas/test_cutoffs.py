"""The kernels' own cut-offs, interpreted, against the oracle."""

import functools

import numpy as np
import pytest

from jax_sampling import SamplingParams
from jax_sampling.ops.arrays.order import comes_up_to
from jax_sampling.ops.draw.batch import Batch, Source
from jax_sampling.ops.draw.rules import Rules
from tests import oracle
from tests.ops.backends.pallas.setups import launcher, on_each_kernel
from tests.sampler.sharding.meshes import tied_logits


@functools.cache
def cramped(backend):
    """A GPU has room for about 3,000 candidates, so that rows with more are read again."""
    return launcher(backend, shared_bytes=36 * 2**10)


def assert_keeps_what_the_oracle_keeps(launch, logits, params):
    (num_rows, width), names = logits.shape, ("temperature", "top_k", "top_p")
    rules = Rules.of(
        {name: np.float32([getattr(each, name) for each in params]) for name in names}, width, None
    )
    keys = np.arange(2 * num_rows, dtype=np.uint32).reshape(-1, 2)
    drawn = launch(Batch(Source(logits), np.ones(num_rows, bool), rules, keys))
    for row, each, token_id, _, mass, cutoff, last_id in zip(
        logits, params, *map(np.asarray, drawn), strict=True
    ):
        got = comes_up_to(row, np.arange(width), cutoff, last_id) & (row > -np.inf)
        surely, possibly = oracle.kept_bounds(each, row)
        assert (got >= surely).all() and (got <= possibly).all(), (each, got.sum(), surely.sum())
        assert got[int(token_id)]
        expected = np.exp((np.float64(row[got]) - row.max()) / each.temperature).sum()
        np.testing.assert_allclose(mass, expected, rtol=1e-5)


def rows_of_kind(kind, shape):
    rng = np.random.default_rng(0)
    return {
        "smooth": rng.normal(0, 3, shape),
        "tied": tied_logits(*shape),
        "zeros": rng.choice([0.0, -0.0], shape),
        "masked": np.where(np.arange(shape[1]) % 97 == 0, rng.normal(-50, 1, shape), -np.inf),
        "extreme": rng.choice([3e38, -3e38, 1e-30, -1.0], shape),
        "every magnitude": rng.choice([-1, 1], shape) * 10.0 ** rng.uniform(-37, 38.5, shape),
    }[kind].astype(np.float32)


@pytest.mark.parametrize("width", [3, 9_001])
@pytest.mark.parametrize("kind", ["smooth", "tied", "zeros", "masked", "extreme", "every magnitude"])
@on_each_kernel
def test_cutoffs_for_any_k_and_p(backend, kind, width):
    params = [
        SamplingParams(top_k=k, top_p=p, temperature=temperature)
        for k in (0, 1, 2, 65, 5_000, width - 1)
        for p, temperature in ((1, 1), (1e-9, 1), (0.5, 0.1), (0.9, 1), (0.9999, 4), (0.7, 3e38))
    ]
    assert_keeps_what_the_oracle_keeps(cramped(backend), rows_of_kind(kind, (len(params), width)), params)


@on_each_kernel
def test_rows_of_several_chunks_and_segments_and_their_far_tail(backend):
    logits = np.full((5, 300_001), -18, np.float32)  # Each weighs too little to change a float32 sum of 1.
    logits[:, 5], logits[2:] = 0, tied_logits(3, 300_001)
    settings = (
        {"top_p": 0.998},
        {"top_k": 280_001},
        {"top_k": 500},
        {"top_p": 0.5},
        {"top_p": 0.9, "top_k": 40},
    )
    assert_keeps_what_the_oracle_keeps(
        launcher(backend), logits, [SamplingParams(**each) for each in settings]
    )


@on_each_kernel
def test_a_nucleus_that_meets_top_p_exactly_takes_no_more(backend):
    """Sixteen equal tokens, each in a block of its own. An infinite temperature makes any logits equal."""
    top_p, ids = np.float32([1 / 16, 0.25, 0.5, 0.5, 0.5001]), np.arange(16) * 130
    logits, temperature = np.full((5, 2_048), -np.inf, np.float32), np.float32([1, 1, 1, np.inf, 1])
    logits[:, ids], logits[3, ids] = 3, -np.arange(16)
    rules = Rules.of({"temperature": temperature, "top_p": top_p}, 2_048, None)
    drawn = launcher(backend)(Batch(Source(logits), np.ones(5, bool), rules, np.ones((5, 2), "u4")))
    assert drawn.kept_mass.tolist() == [1, 4, 8, 8, 9]
    kept = comes_up_to(logits[:, ids], ids, drawn.cutoff[:, None], drawn.last_id[:, None])
    assert kept.sum(1).tolist() == [1, 4, 8, 8, 9]
