"""What travels between devices, read from the compiled programs."""

import jax
import pytest

import jax_sampling as js
from benchmarks.compiled.calls import calls, logits_sharding
from benchmarks.compiled.structure import Structure

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

ROWS, WIDTH = 8, 151_936


@pytest.mark.parametrize(
    ("name", "mesh", "penalizers"),
    [
        ("sample", (1, 8), js.DEFAULT_PENALIZERS),
        ("update", (2, 4), js.DEFAULT_PENALIZERS),
        # The only two that hold a collective.
        ("verify", (2, 4), [js.penalizers.CountPenalties(), js.penalizers.MinTokens()]),
    ],
    ids=["sample", "update", "verify"],
)
def test_a_step_moves_under_a_twentieth_of_the_logits(name, mesh, penalizers):
    split = logits_sharding(jax.devices(), mesh)
    sampler = js.Sampler(151_669, logits_width=WIDTH, penalizers=penalizers, logits_sharding=split)
    call = calls(sampler, ROWS)[name]
    structure = Structure.of(call.compile().as_text())
    print(f"{name} on {mesh}: {structure.collective_bytes / (call.logits_rows * WIDTH * 4):.2%}")
    assert structure.faults(call.logits_rows, WIDTH, shards=mesh[1]) == []
    assert 0 < structure.collective_bytes < 0.05 * call.logits_rows * WIDTH * 4
