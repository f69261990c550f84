"""The TPU's kernel in the slower interpreter, which simulates the chip's memories.

It fills memory that was never written with NaN, and raises on a read out of bounds.
"""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from jax_sampling.ops.arrays.slots import Slots
from jax_sampling.ops.backends.pallas.tpu import launch as tpu_launch
from jax_sampling.ops.draw.batch import Batch, Source
from jax_sampling.ops.draw.counts import Counts
from jax_sampling.ops.draw.rules import Rules
from tests.ops.backends.pallas.setups import launcher
from tests.sampler.sharding.meshes import tied_logits

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

WIDTH = 2_500


def test_results_equal_the_plain_interpreters():
    rng = np.random.default_rng(0)
    columns = {"temperature": [0, 1, 1, 1], "top_k": [0, 0, 7, 0], "top_p": [1, 1, 0.9, 0.9]}
    rules = Rules.of({name: np.float32(values) for name, values in columns.items()}, WIDTH, None)
    strengths, tables = np.float32([[1.5, 0.25, 0.5, 1]] * 5), rng.integers(4, size=(5, WIDTH), dtype="u2")
    source = Source(
        tied_logits(4, WIDTH).astype(jnp.bfloat16),
        rng.integers(2**31, size=(4, 79), dtype="i4"),
        counts=Counts(strengths, tables, np.array([True, True, False, False])),
        slots=Slots(np.int32([4, 0, 1, -1])),
    )
    batch = Batch(source, np.ones(4, bool), rules, rng.integers(2**32, size=(4, 2), dtype="u4"))
    got, expected = (launcher("pallas_tpu", each)(batch) for each in (pltpu.InterpretParams(), True))
    np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_two_tpu_cores_share_groups_of_rows_in_several_chunks():
    """Scratch memory is used again by a later group, and the middle group wants no counts."""
    num_rows, width, rng = 19, 9_001, np.random.default_rng(0)
    columns = {"temperature": [0, 1, 0.7], "top_k": [0, 7, 300], "top_p": [1, 0.9]}
    rules = Rules.of(
        {name: np.float32(rng.choice(each, num_rows)) for name, each in columns.items()}, width, None
    )
    strengths = np.float32([[1.5, 0.25, 0.5, 1]] * num_rows)
    tables, wanted = rng.integers(4, size=(num_rows, width), dtype="u2"), np.arange(num_rows) // 8 != 1
    source = Source(tied_logits(num_rows, width), counts=Counts(strengths, tables, wanted))
    batch = Batch(source, np.ones(num_rows, bool), rules, rng.integers(2**32, size=(num_rows, 2), dtype="u4"))
    two_cores = pltpu.InterpretParams(num_cores_or_threads=2, detect_races=True, random_seed=0)
    with mock.patch.object(tpu_launch, "MOST_PAIRS", 1):
        got, expected = (
            launcher("pallas_tpu", each, summarizes="model")(batch) for each in (two_cores, True)
        )
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), got, expected)
    assert not interpret_pallas_call.races.races_found
