"""Many draws in the interpreted kernels, against the CPU's."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jax_sampling import SamplingParams, Status
from tests.ops.backends.pallas.setups import lean, on_each_kernel, random_batch
from tests.sampler.setups import TOP, on_host
from tests.sampler.sharding.meshes import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

BATCHES, SEEDS = 4, 7


@pytest.mark.parametrize(
    ("dtype", "num_rows", "size", "width"),
    [(jnp.bfloat16, 259, 9_001, 9_011), (jnp.float32, 256, 4_096, 4_096), (jnp.float16, 257, 16_500, 16_512)],
)
@on_each_kernel
def test_tokens_equal_the_cpus(backend, dtype, num_rows, size, width):
    """The three types together make over 20,000 draws for each kernel. The widest takes 512 threads."""
    cpu, kernels = (lean(size, name, logits_width=width) for name in ("cpu", backend))
    rng, num_draws = np.random.default_rng(0), 0
    for batch in range(BATCHES):
        state, arguments = random_batch(batch, cpu, num_rows, dtype)
        for _ in range(SEEDS):
            state = dataclasses.replace(
                state, seeds=jnp.asarray(rng.integers(2**32, size=(num_rows, 2), dtype="u4"))
            )
            got, expected = (on_host(each.sample(state, **arguments)) for each in (kernels, cpu))
            assert_same(got, expected)
            assert got.status[-3:].tolist() == [Status.NON_FINITE, Status.NON_FINITE, Status.NO_TOKEN]
            num_draws += (got.status == Status.OK).sum()
    assert num_draws > 20_000 / 3


@pytest.mark.parametrize("mode", ["raw", "processed"])
@on_each_kernel
def test_verified_drafts_in_slots_and_their_logprobs_equal_the_cpus(backend, mode):
    """Flat rows draw tokens from beyond their 64 best blocks, whose ranks take a pass of their own."""
    cpu, kernels = (lean(12_001, name, logits_width=12_032, logprobs_mode=mode) for name in ("cpu", backend))
    state, arguments = random_batch(7, cpu, 40, jnp.bfloat16)
    rows = np.int32([-1, *range(38, 2, -1)])
    arguments = {name: values[rows] for name, values in arguments.items()}
    first = np.asarray(cpu.sample(state, **arguments, rows=rows).token_ids)
    arguments = {name: np.repeat(values[:, None], 3, 1) for name, values in arguments.items()}
    options = {"draft_ids": np.stack([first, first], 1), "rows": rows, "max_logprobs": TOP}
    got, expected = (on_host(each.verify(state, **arguments, **options)) for each in (kernels, cpu))
    assert (got.status[:, 2] == Status.OK).sum() > 5 and got.ranks.max() > 1_000
    assert_same(got, expected)


@on_each_kernel
def test_a_spoiled_logit_is_found_in_any_chunk(backend):
    width = 140_001
    logits, columns = np.zeros((7, width), np.float32), [0, 70_000, width - 1] * 2
    logits[range(6), columns] = [np.nan] * 3 + [np.inf] * 3
    sampler = lean(width, backend)
    out = sampler.sample(sampler.init([SamplingParams(top_k=5, seed=0)] * 7), logits)
    assert out.status.tolist() == [Status.NON_FINITE] * 6 + [Status.OK]
