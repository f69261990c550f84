"""The kernels on a mesh, and inside a caller's `vmap`, `grad` and 64-bit mode."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from tests.ops.backends.pallas.setups import lean, on_each_kernel, random_params
from tests.sampler.setups import BARE_ON, BARE_ROWS, TOP
from tests.sampler.sharding.meshes import TRUNCATIONS, assert_same, seeded, sharding, tied_logits

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

WIDTH = 300
SPLIT = sharding("ee", P("d", "m"), d=2, m=1)


@on_each_kernel
def test_tokens_equal_those_of_the_cpu_path_also_when_the_rows_are_split(backend):
    cpu = BARE_ON["cpu"]
    pallas = dataclasses.replace(cpu, backend=backend, logits_sharding=SPLIT)
    params = seeded(TRUNCATIONS, BARE_ROWS - 1)
    states = [(each, each.init(params, num_rows=BARE_ROWS)) for each in (pallas, cpu)]
    for seed in range(4):
        logits = tied_logits(BARE_ROWS, cpu.logits_width, seed=seed)
        logits[10, 7], logits[11] = np.nan, -np.inf
        assert_same(*(each.sample(state, logits, max_logprobs=TOP) for each, state in states))


@on_each_kernel
def test_counts_are_found_in_slots_on_either_device(backend):
    rng, logits = np.random.default_rng(0), tied_logits(8, WIDTH)
    params = [random_params(rng, WIDTH).replace(frequency_penalty=2) for _ in range(12)]
    outputs = [np.flatnonzero(logits.max(0) > 3 + row % 2).tolist() for row in range(12)]
    samplers = lean(WIDTH, backend, logits_sharding=SPLIT), lean(WIDTH, "cpu")
    states = [(each, each.init(params, output_ids=outputs)) for each in samplers]
    for rows in np.int32([[5, 0, 2, -1, 11, 7, 6, 9], [11, 0, 7, 3, 1, -1, 6, 2]]):
        assert_same(*(each.sample(state, logits, rows=rows) for each, state in states))


@on_each_kernel
def test_under_vmap_and_with_64_bit_types(backend):
    logits, keys = np.float64(tied_logits(3, 2, WIDTH)), jax.random.split(jax.random.key(0), 3)

    def sample(backend):
        return jax.vmap(lambda key, rows: js.sample(key, rows, top_k=40, top_p=0.9, backend=backend))(
            keys, logits
        )

    expected = sample("cpu")
    with jax.enable_x64(True):
        np.testing.assert_array_equal(sample(backend), expected)


@pytest.mark.parametrize("mode", ["scaled", "processed"])
@on_each_kernel
def test_the_gradient_of_logprobs(backend, mode):
    sampler = js.Sampler(WIDTH, penalizers=(), truncations=["top_k"], backend=backend, logprobs_mode=mode)
    state = sampler.init([js.SamplingParams(seed=seed, top_k=20, temperature=0.5) for seed in range(2)])
    logits = np.float32(np.random.default_rng(0).normal(size=(2, WIDTH)))

    def loss(logits):
        out = sampler.sample(state, logits, max_logprobs=0)
        return out.logprobs.sum(), out.token_ids

    gradient, token_ids = jax.jit(jax.grad(loss, has_aux=True))(logits)
    counted = logits >= np.sort(logits)[:, [-20 if mode == "processed" else 0]]
    expected = 2 * (
        np.eye(WIDTH)[np.asarray(token_ids)] - jax.nn.softmax(2 * jnp.asarray(logits), where=counted)
    )
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
