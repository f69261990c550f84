"""Recording a route, and following it through what the CPU's compiler makes of the same program."""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from benchmarks.compiled.calls import logits_sharding
from benchmarks.compiled.counts import Counts
from benchmarks.compiled.follow import LostRoute, follow
from benchmarks.compiled.hlo import Module
from benchmarks.compiled.route import Site, marked, recorder

VALUES = np.ones(256, np.float32)


def trace(function, *arguments):
    return jax.jit(function).trace(*arguments).jaxpr


def compiled(function, *arguments):
    program = jax.jit(marked(trace(function, *arguments), "cpu"))
    return Module.of(program.lower(*arguments).compile().as_text())


def route_of(function, *arguments, platform="cpu"):
    return recorder(trace(function, *arguments), platform)(*arguments)


@jax.jit
def repeat_sine(count, values):
    return lax.fori_loop(0, count, lambda _, values: jnp.sin(values), values)


def nested(count, values):
    """Turn i takes branch i % 3, and branch 2 loops i times."""

    def turn(index, values):
        return lax.switch(index % 3, [jnp.cos, jnp.tanh, partial(repeat_sine, index)], values)

    return lax.fori_loop(0, count, turn, values)


def test_nested_branches_and_loops_are_recorded_afresh_for_each_input():
    record = recorder(trace(nested, 0, VALUES), "cpu")
    assert record(7, VALUES) == {0: Site(1, [7]), 1: Site(7, [3, 2, 2]), 2: Site(2, [2 + 5])}
    assert record(0, VALUES) == {0: Site(1, [0]), 1: Site(0, [0, 0, 0]), 2: Site(0, [0])}


def test_the_route_is_followed_through_the_compiled_program():
    module, times = compiled(nested, 0, VALUES), Counter()
    for run in follow(module, route_of(nested, 10, VALUES)):
        times[run.instruction.op_name.rpartition("/")[2]] += run.times
    assert (times["cos"], times["tanh"], times["sin"]) == (4, 3, 2 + 5 + 8)


def test_each_turn_costs_a_read_and_a_write():
    module = compiled(repeat_sine, 0, VALUES)
    few, many = (Counts.of(module, route_of(repeat_sine, count, VALUES)).hbm_bytes for count in (2, 12))
    assert (many - few) / 10 == pytest.approx(2 * VALUES.nbytes, abs=40)  # The counter moves too.


def test_a_function_that_is_called_twice_has_two_sites():
    def twice(count, values):
        return repeat_sine(2 * count, repeat_sine(count, values))

    route = route_of(twice, 3, VALUES)
    assert route == {0: Site(1, [3]), 1: Site(1, [6])}
    runs = follow(compiled(twice, 3, VALUES), route)
    assert [run.tests for run in runs if run.instruction.opcode == "while"] == [4, 7]


def test_a_batched_loop_runs_until_its_last_row_is_done():
    batched, arguments = jax.vmap(repeat_sine.__wrapped__), (np.array([2, 5]), VALUES.reshape(2, -1))
    runs = follow(compiled(batched, *arguments), route_of(batched, *arguments))
    assert [run.tests for run in runs if run.instruction.opcode == "while"] == [6]


@pytest.mark.parametrize("unroll", [1, 2])
def test_branches_in_a_scan_add_up_even_if_it_is_unrolled(unroll):
    def scanned(limit, values):
        def turn(index, values):
            return lax.cond(index < limit, jnp.sin, jnp.cos, values)

        return lax.fori_loop(0, 6, turn, values, unroll=unroll)

    runs = follow(compiled(scanned, 4, VALUES), route_of(scanned, 4, VALUES))
    assert sum(run.times for run in runs if run.instruction.op_name.endswith("/sin")) == 4


@pytest.mark.parametrize(("platform", "turns"), [("cpu", 3), ("tpu", 6), ("cuda", 6)])
def test_the_recording_goes_the_way_of_the_target_platform(platform, turns):
    def by_platform(count, values):
        return lax.platform_dependent(
            cpu=lambda: repeat_sine(count, values), default=lambda: repeat_sine(2 * count, values)
        )

    assert route_of(by_platform, 3, VALUES, platform=platform) == {0: Site(1, [turns])}


def test_devices_of_a_mesh_count_as_one():
    split = logits_sharding(jax.devices(), (1, 4))

    @partial(jax.shard_map, mesh=split.mesh, in_specs=(P(), P("model")), out_specs=P(), check_vma=False)
    def summed(count, values):
        return lax.fori_loop(0, count, lambda _, values: lax.psum(values, "model"), values)

    arguments = jax.device_put((5, VALUES), (split.update(spec=P()), split.update(spec=P("model"))))
    route = route_of(summed, *arguments)
    assert route == {0: Site(1, [5])}
    assert Counts.of(compiled(summed, *arguments), route).collective_bytes == 5 * VALUES.nbytes / 4


def test_control_flow_without_a_mark_is_refused():
    module = Module.of(jax.jit(nested).lower(0, VALUES).compile().as_text())
    with pytest.raises(LostRoute, match="no recording fits"):
        follow(module, route_of(nested, 7, VALUES))


@pytest.mark.parametrize(
    ("site", "message"),
    [(Site(7, [3, 4]), "no recording fits"), (Site(14, [6, 4, 4]), "reached 7 times, but was recorded 14")],
)
def test_a_recording_of_another_program_is_refused(site, message):
    route = {0: Site(1, [7]), 1: site, 2: Site(2, [7])}
    with pytest.raises(LostRoute, match=message):
        follow(compiled(nested, 0, VALUES), route)
