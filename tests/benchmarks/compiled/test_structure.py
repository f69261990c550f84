"""The programs of platforms that are not here, and the reader that judges them."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from benchmarks.compiled.calls import calls, logits_sharding
from benchmarks.compiled.structure import Structure

ROWS, WIDTH = 8, 151_936


def exported(function, arguments, platform):
    """As `jax.export` lowers it, before XLA's own passes."""
    program = jax.export.export(function, platforms=[platform])(*arguments)
    lowered = jax.jit(program.call).trace(*arguments).lower(lowering_platforms=(platform,))
    return Structure.of(lowered.as_text("hlo", debug_info=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sample", "update", "verify"])
def test_cuda_programs_have_no_large_sort_or_scatter_and_no_open_loop(name):
    call = calls(js.Sampler(WIDTH), ROWS, jax.devices()[0])[name]
    structure = exported(call.function, call.arguments, "cuda")
    assert structure.faults(call.logits_rows, WIDTH) == []
    assert structure.outer_conditionals <= {"sample": 4, "update": 0, "verify": 7}[name]


@pytest.mark.slow
def test_the_platform_chooses_the_path_and_whether_the_kernel_is_interpreted():
    auto, pallas = (
        calls(js.Sampler(WIDTH, penalizers=(), backend=backend), ROWS, jax.devices()[0])["sample"][:2]
        for backend in ("auto", "pallas")
    )
    assert exported(*auto, "cpu").open_loops
    assert not exported(*auto, "tpu").open_loops
    assert exported(*auto, "tpu").kernels == 0
    assert exported(*pallas, "tpu").kernels == 1
    assert exported(*pallas, "cuda").kernels == 0


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (jnp.sort, "sorts"),
        (lambda logits: lax.top_k(logits, 50), "sorts"),
        (lambda logits: lax.map(jnp.sort, logits), "sorts"),
        (jax.vmap(lambda row: row.at[row.astype(int)].add(row)), "scatters"),
        (partial(lax.while_loop, lambda logits: logits.max() < 9, jnp.exp), "has loops"),
    ],
)
def test_the_reader_finds_what_is_ruinous(function, fault):
    logits = jax.ShapeDtypeStruct((ROWS, WIDTH), "float32")
    (found,) = exported(jax.jit(function), [logits], "cuda").faults(ROWS, WIDTH)
    assert found.startswith(fault)


def test_the_reader_finds_the_sort_of_a_whole_shard():
    shard = jax.ShapeDtypeStruct((ROWS, WIDTH // 4), "float32")
    structure = exported(jax.jit(jnp.sort), [shard], "cuda")
    assert structure.faults(ROWS, WIDTH, shards=4) == ["sorts 303872 values of 303872 logits"]


def test_the_reader_counts_collectives_in_loops_and_branches():
    split = logits_sharding(jax.devices(), (1, 4))

    @partial(jax.shard_map, mesh=split.mesh, in_specs=split.spec, out_specs=P("data"), check_vma=False)
    def wasteful(logits):
        def turn(_, total):
            return lax.cond(
                total[0, 0] > 0, lambda: lax.psum(total * logits[:, :4_000], "model"), lambda: total
            )

        return lax.fori_loop(0, 7, turn, logits[:, :4_000])

    logits = jax.ShapeDtypeStruct((ROWS, WIDTH), "float32", sharding=split)
    structure = Structure.of(jax.jit(wasteful).lower(logits).compile().as_text())
    assert structure.collective_bytes == 7 * ROWS * 4_000 * 4
    assert structure.faults(ROWS, WIDTH) == ["moves 18.4% of the logits' bytes between devices"]
