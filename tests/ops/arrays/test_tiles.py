"""The forms of the block operations that only a TPU is given."""

import jax.numpy as jnp
import numpy as np

from jax_sampling.ops.arrays import tiles

VALUES = np.random.default_rng(0).integers(-999, 999, (24, 5, 128)).astype(np.float32)


def test_reductions_equal_numpys():
    np.testing.assert_array_equal(tiles.reduce_blocks(jnp.max, jnp.asarray(VALUES)), VALUES.max(-1))
    np.testing.assert_array_equal(tiles.reduce_blocks(jnp.sum, jnp.asarray(VALUES)), VALUES.sum(-1))


def test_each_row_gets_its_own_blocks_even_for_an_index_beyond_them():
    indices = np.random.default_rng(1).integers(0, 7, (24, 3))
    expected = np.take_along_axis(VALUES, np.minimum(indices, 4)[..., None], 1)
    np.testing.assert_array_equal(tiles.take_blocks(jnp.asarray(VALUES), indices), expected)
