"""Shardings over the simulated devices, and requests that use every rule between them."""

import math

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_sampling import SamplingParams

TYPES = {"a": AxisType.Auto, "e": AxisType.Explicit}


def sharding(types, spec, **sizes):
    """`types` has a letter for each axis: a for Auto, e for Explicit."""
    devices = np.reshape(jax.devices()[: math.prod(sizes.values())], tuple(sizes.values()))
    return NamedSharding(Mesh(devices, tuple(sizes), tuple(TYPES[letter] for letter in types)), spec)


def put(values, like, *spec):
    return jax.device_put(values, NamedSharding(like.mesh, P(*spec)))


def tied_logits(*shape, seed=0):
    """In steps of a quarter, so that ties cross every cut-off and every shard's edge."""
    return (np.random.default_rng(seed).normal(0, 8, shape).round() / 4).astype(np.float32)


TRUNCATIONS = [
    SamplingParams(temperature=0),
    SamplingParams(temperature=1.5),
    SamplingParams(top_k=50, top_p=0.9),
    SamplingParams(top_k=200, temperature=3),
    SamplingParams(top_p=0.95, temperature=2),
    SamplingParams(top_n_sigma=2, min_p=0.01, top_k=150, top_p=0.97, temperature=2),
    SamplingParams(typical_p=0.6),
    SamplingParams(xtc_probability=1, xtc_threshold=0.01),
]


def seeded(params, num_rows):
    return [params[row % len(params)].replace(seed=row) for row in range(num_rows)]


def assert_same(got, expected):
    """Integers exactly, and floats up to the order of their sums."""
    for each, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        if np.issubdtype(wanted.dtype, np.floating):
            np.testing.assert_allclose(each, wanted, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(each, wanted)
