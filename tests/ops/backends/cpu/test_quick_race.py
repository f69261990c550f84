"""The bound on which the quick race leaves blocks unwatched."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_sampling.ops.draw import noise

EXTREMES = np.uint32([0, 1, 2, 255, 2**16, 2**24 + 1, 2**31, 2**32 - 257, 2**32 - 2, 2**32 - 1])


def test_no_block_is_faster_than_its_most_pace_and_a_fast_one_is_close():
    keys = jnp.asarray(np.random.default_rng(0).integers(2**32, size=(64, 2), dtype=np.uint32))
    ids = jnp.arange(4_096)[None]
    pace = 1 / np.asarray(noise.exponential(keys, noise.Stream.DRAW, ids))
    ratios = np.asarray(noise.most_pace(keys, noise.Stream.DRAW, ids)) / pace
    assert ratios.min() > 1.0005
    assert ratios[pace > 4].max() < 1.01


@pytest.mark.parametrize("low", [0, 2**32 - 1])
def test_the_bound_holds_for_the_rarest_noise(monkeypatch, low):
    monkeypatch.setattr(noise, "random_bits", lambda *_: (EXTREMES, np.full_like(EXTREMES, low)))
    fractions = np.minimum((EXTREMES + (low + 0.5) / 2**32) / 2**32, 1 - 2**-24)
    bounds = np.asarray(noise.most_pace(np.zeros((1, 2), np.uint32), noise.Stream.DRAW, None))
    assert np.isfinite(bounds).all() and (bounds > -1 / np.log1p(-fractions)).all()
