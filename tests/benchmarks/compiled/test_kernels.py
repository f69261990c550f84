"""Recording what runs inside a kernel, and reading what its compilers write."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from benchmarks.compiled.follow import LostRoute
from benchmarks.compiled.kernels.bundles import SMALL_BRANCH, Share, shares
from benchmarks.compiled.kernels.dumps import Registers
from benchmarks.compiled.kernels.runs import Body, kernel_recorder


def add_rows(counts, values):
    """Program i adds up `counts[i]` rows, and the last one stores its sum."""

    def kernel(counts, values, result, total):
        total[...], index = jnp.zeros(4), pl.program_id(0)

        def add(row, _):
            total[...] += values[row]

        with jax.named_scope("add"):
            lax.fori_loop(0, counts[index], add, None)
        with jax.named_scope("store"):
            pl.when(index == 2)(lambda: result.set(total[...]))

    shape, scratch = jax.ShapeDtypeStruct((4,), "float32"), [pl.MemorySpace.ANY((4,), jnp.float32)]
    call = pl.pallas_call(kernel, shape, grid=(3,), scratch_shapes=scratch, interpret=True, name="add_rows")
    return call(counts, values)


def test_loop_iterations_and_branches_are_recorded():
    counts, values = np.int32([5, 0, 2]), np.ones((9, 4), np.float32)
    (kernel,) = kernel_recorder(jax.jit(add_rows).trace(counts, values).jaxpr)(counts, values)
    inner = [Body("while", "add", 7), Body("cond", "store", 1)]
    assert kernel == Body("pallas_call", "add_rows", 3, inner)


LONG = SMALL_BRANCH + 1


def schedule():
    """A grid loop, Pallas's own branch around the kernel, a short branch, and a long one with two loops."""
    parts = [
        *[("", 0, "")] * 2,
        ("LB", 1, ""),
        ("", 1, "sbr.rel (%p1) target = $region1"),
        ("", 1, "sbr.rel (%p2) target = $region2"),
        ("PF", 1, "/* End region 2 */"),
        ("", 1, "sbr.rel (%p3) target = $region30"),
        *[("", 1, "")] * LONG,
        ("LB", 2, ""),
        ("LB", 3, ""),
        ("", 3, ""),
        ("", 2, "sbr.rel (%p4) target = $region4"),  # The jump back is shown one level out.
        ("", 3, ""),
        ("", 2, ""),
        ("LB", 2, ""),
        ("PF", 1, "/* End region 30 */"),
        ("PF", 1, "/* Start/End empty region 1 */"),
        ("", 0, ""),
    ]
    lines = (
        f"{at:#6x} {label:2}: {'>' * depth} {{ {text} }}" for at, (label, depth, text) in enumerate(parts)
    )
    return "LB: loop body\n" + "\n".join(lines)


def recording(*loops):
    return Body(
        "pallas_call", "draw", 6, inner=[Body("scan", "unrolled", 60), Body("cond", "last", 2, [*loops])]
    )


def test_each_part_of_a_schedule_gets_its_own_bundles_and_runs():
    search = Body("while", "search", 5, inner=[Body("while", "pass", 40)])
    assert shares(schedule(), recording(search, Body("while", "ties", 0))) == [
        Share("set-up", 3, 1),
        Share("draw", 7, 6),
        Share("draw/last", LONG, 2),
        Share("draw/last/search", 2, 5),
        Share("draw/last/search/pass", 4, 40),
        Share("draw/last/ties", 1, 0),
    ]


def test_a_schedule_with_other_loops_than_the_recording_is_an_error():
    with pytest.raises(LostRoute, match="in draw/last/search are not"):
        shares(schedule(), recording(Body("while", "search", 5), Body("while", "ties", 0)))


def test_registers_and_spills_are_read_from_ptxas():
    log = "24 bytes spill stores, 40 bytes spill loads\nptxas info : Used 137 registers, used 2"
    assert Registers.of(log) == (137, 24)
