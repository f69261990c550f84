"""What the kernels work out for themselves, because their compilers lack it."""

import jax
import numpy as np

from jax_sampling.ops.backends.pallas.kernel.noise import minus_log1p
from jax_sampling.ops.backends.pallas.tpu.dtypes import loadable, widened
from jax_sampling.ops.draw.noise import compute_threefry, position_keys


def test_every_float16_is_widened_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    got = np.asarray(jax.jit(lambda halves: widened(loadable(halves)))(halves))
    np.testing.assert_array_equal(got, np.float32(halves))
    np.testing.assert_array_equal(np.signbit(got), np.signbit(halves))


def test_the_logarithm_keeps_its_digits_over_the_whole_range_of_the_noise():
    uniform = np.float32([*np.geomspace(2.0**-65, 1, 5_000)[:-1], *np.linspace(0.2, 1 - 2.0**-24, 5_000)])
    np.testing.assert_allclose(jax.jit(minus_log1p)(uniform), -np.log1p(-np.float64(uniform)), rtol=4e-7)


def test_the_gpus_threefry_gives_jaxs_keys():
    words = jax.numpy.asarray(np.random.default_rng(0).integers(2**32, size=(4, 100), dtype=np.uint32))
    np.testing.assert_array_equal(
        compute_threefry(list(words[:2]), list(words[2:])), position_keys(words[:2].T, *words[2:]).T
    )
