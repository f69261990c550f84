"""The interpreter computes what a GPU would, and raises on each fault that lockstep execution would hide."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_sampling.ops.backends.pallas.gpu.simt import collectives
from jax_sampling.ops.backends.pallas.gpu.simt import instructions as simt
from jax_sampling.ops.backends.pallas.gpu.simt.collectives import Cta
from jax_sampling.ops.backends.pallas.gpu.simt.kernel import Kernel, record_counts
from jax_sampling.ops.backends.pallas.gpu.simt.memory import KernelError
from tests.ops.backends.pallas.setups import needs_gpu_kernels

pytestmark = needs_gpu_kernels

CTA_COUNT, THREAD_COUNT = 3, 128
VALUES = np.random.default_rng(0).integers(-50, 50, (CTA_COUNT, THREAD_COUNT + 2), dtype=np.int32)


class Thread:
    """What a test's kernel body can use."""

    def __init__(self, cta_index, inputs, output, shared):
        self.cta_index, self.inputs, self.output = cta_index, inputs, output
        self.shared, self.cta = shared[0], Cta(shared[1])
        self.index = self.cta.thread

    @property
    def value(self):
        return simt.load(self.inputs, (self.cta_index, self.index))

    def store_own_value(self):
        simt.store(self.shared, self.index, self.value)

    def load_neighbor(self):
        return simt.load(self.shared, self.index ^ 64)


def run_kernel(body, stores_output=True, dependent_input_count=0):
    """Returns what `body` returns in each thread."""

    def run_thread(cta_index, inputs, output, shared):
        thread = Thread(cta_index, inputs, output, shared)
        result = body(thread)
        if stores_output:
            simt.store(output, (cta_index, thread.index), 0 if result is None else result)

    output = np.zeros((CTA_COUNT, THREAD_COUNT), np.int32)
    output_type, input_type = (jax.ShapeDtypeStruct(each.shape, np.int32) for each in (output, VALUES))
    shared_types = jax.ShapeDtypeStruct((THREAD_COUNT,), np.int32), Cta.get_scratch_type(THREAD_COUNT)
    kernel = Kernel(
        "test", run_thread, CTA_COUNT, THREAD_COUNT, output_type, shared_types, dependent_input_count
    )
    kernel.interpret(kernel.trace(input_type), input_type, [VALUES], [output])
    return output


def run_in_order(*steps):
    return lambda thread: [step(thread) for step in steps][-1]


def synchronize(thread):
    simt.synchronize_threads()


def add_atomically(thread, operator="add"):
    return simt.update_atomically(operator, thread.shared, 0, thread.value)


def synchronize_in_loop(thread, iteration_count):
    lax.while_loop(lambda i: i < iteration_count, lambda i: (synchronize(thread), i + 1)[1], jnp.int32(0))


INITIALIZE = run_in_order(Thread.store_own_value, synchronize)

FAULTS = {
    "load after store": (run_in_order(Thread.store_own_value, Thread.load_neighbor), "race.*store and load"),
    "store after load": (
        run_in_order(INITIALIZE, Thread.load_neighbor, Thread.store_own_value),
        "race.*load and store",
    ),
    "store after a load by all threads": (
        run_in_order(INITIALIZE, lambda t: simt.load(t.shared, 0), Thread.store_own_value),
        "race.*load and store",
    ),
    "stores in one instruction": (lambda t: simt.store(t.shared, t.index >> 1, 1), "race.*store and store"),
    "stores in two instructions": (
        run_in_order(Thread.store_own_value, lambda t: simt.store(t.shared, t.index ^ 1, 1)),
        "race.*store and store",
    ),
    "atomic after store": (
        run_in_order(Thread.store_own_value, add_atomically),
        "race.*store and atomic add",
    ),
    "load after atomic": (
        run_in_order(INITIALIZE, add_atomically, lambda t: simt.load(t.shared, t.index)),
        "race.*atomic add and load",
    ),
    "two atomic operators": (
        run_in_order(INITIALIZE, add_atomically, lambda t: add_atomically(t, "max")),
        "race.*atomic add and atomic max",
    ),
    "barrier in a branch": (
        lambda t: simt.run_if(t.index < 64, simt.synchronize_threads),
        "divergent barrier",
    ),
    "barrier in a loop": (lambda t: synchronize_in_loop(t, 1 + t.cta.warp), "divergent barrier"),
    "shuffle in a branch": (
        lambda t: simt.run_if(t.index < 48, lambda: simt.store(t.shared, t.index, simt.shuffle(t.value, 0))),
        "divergent shuffle",
    ),
    "uninitialized load": (run_in_order(synchronize, Thread.load_neighbor), "uninitialized memory in shared"),
    "uninitialized atomic": (add_atomically, "uninitialized memory in shared"),
    "shared index too high": (lambda t: simt.store(t.shared, t.index + 1, 1), "out-of-bounds.*index 128"),
    "negative index": (lambda t: simt.load(t.inputs, (1, t.index - 1)), "out-of-bounds.*index -1"),
    "vector beyond its row": (
        lambda t: simt.load_vector(t.inputs, (0, 128), 4)[0],
        "out-of-bounds.*length 4",
    ),
    "misaligned row": (
        lambda t: simt.load_vector(t.inputs, (t.cta_index, 0), 4)[0],
        "misaligned.*offset 130",
    ),
    "store to an input": (lambda t: simt.store(t.inputs, (t.cta_index, t.index), 1), "store to the input"),
    "output stored by two CTAs": (lambda t: simt.store(t.output, (0, t.index), 1), "stored twice"),
    "load from an output": (lambda t: simt.load(t.output, (0, 0)), "load from the output"),
    "shift by 32": (lambda t: 1 << (t.cta.lane + 1), "undefined shift"),
    "division by 0": (lambda t: lax.div(7, t.index), "undefined integer division"),
    "endless loop": (lambda t: lax.while_loop(lambda i: i != 1, lambda i: i + 2, t.index), "did not end"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_raises(fault):
    body, message = FAULTS[fault]
    with pytest.raises(KernelError, match=message):
        run_kernel(body)


def test_an_output_that_is_never_stored_raises():
    with pytest.raises(KernelError, match="left part of outputs uninitialized"):
        run_kernel(lambda thread: None, stores_output=False)


@pytest.mark.parametrize(("body", "name"), [(lambda t: t.value, "inputs"), (lambda t: 1, "outputs")])
def test_a_dependent_kernel_must_wait_before_it_loads_or_stores(body, name):
    with pytest.raises(KernelError, match=f"race on {name}.*before `wait_for_previous_kernel`"):
        run_kernel(body, dependent_input_count=1)
    actual = run_kernel(
        run_in_order(lambda t: simt.wait_for_previous_kernel(), body), dependent_input_count=1
    )
    np.testing.assert_array_equal(actual, run_kernel(body))


def test_floats_convert_to_integers_as_on_a_gpu():
    actual = run_kernel(lambda t: ((t.index - 1.0) * jnp.inf).astype(jnp.int32))
    assert actual[0, :3].tolist() == [-(2**31), 0, 2**31 - 1]


def test_a_barrier_orders_a_store_and_a_load():
    actual = run_kernel(run_in_order(INITIALIZE, Thread.load_neighbor))
    np.testing.assert_array_equal(actual, VALUES[:, np.arange(THREAD_COUNT) ^ 64])


def test_atomic_adds_return_distinct_previous_values():
    def reserve_index(thread):
        simt.store(thread.shared, thread.index, 5)
        simt.synchronize_threads()
        return simt.update_atomically("add", thread.shared, thread.index & 1, 2)

    actual = np.sort(run_kernel(reserve_index).reshape(CTA_COUNT, -1, 2), axis=1)
    np.testing.assert_array_equal(actual, np.broadcast_to(5 + 2 * np.arange(64)[:, None], actual.shape))


def test_threads_and_ctas_take_their_own_branches_and_iteration_counts():
    def compute_result(thread):
        def round_up():
            return lax.while_loop(lambda value: value < 0, lambda value: value + 7, thread.value)

        return lax.cond((thread.cta_index != 1) & (thread.index != 5), round_up, lambda: -thread.value)

    values = VALUES[:, :THREAD_COUNT]
    expected = np.where(values < 0, values % 7, values)
    expected[1], expected[:, 5] = -values[1], -values[:, 5]
    np.testing.assert_array_equal(run_kernel(compute_result), expected)


@pytest.mark.parametrize(
    ("body", "compute_expected"),
    [
        (lambda t: t.cta.scan([t.value])[0][0], lambda values: values.cumsum(1)),
        (lambda t: t.cta.scan([t.value])[1], lambda values: values.sum(1, keepdims=True)),
        (lambda t: t.cta.reduce_sum(t.value * 1.0), lambda values: values.sum(1, keepdims=True)),
        (lambda t: t.cta.reduce_max(t.value - 60.0), lambda values: values.max(1, keepdims=True) - 60),
        (lambda t: t.cta.argmax([t.value * 1.0], [t.index]), lambda values: values.argmax(1, keepdims=True)),
        (lambda t: t.cta.broadcast([t.value], t.index == 77)[0], lambda values: values[:, 77:78]),
        (
            lambda t: collectives.reduce_lanes(jnp.add, t.value, 4),
            lambda values: values.reshape(CTA_COUNT, -1, 4).sum(-1).repeat(4, 1),
        ),
    ],
    ids=["scan", "total", "sum", "max", "argmax", "broadcast", "lanes"],
)
def test_collectives_equal_numpys(body, compute_expected):
    actual = run_kernel(body)
    expected = compute_expected(VALUES[:, :THREAD_COUNT])
    np.testing.assert_array_equal(actual, np.broadcast_to(expected, actual.shape))


def test_barriers_load_rounds_and_bytes_are_counted_for_each_cta():
    def load_in_loop(thread):
        def run_iteration(iteration):
            simt.load_vector(thread.inputs, (0, 0), 2)
            simt.load(thread.inputs, (0, iteration))
            return iteration + 1

        thread.store_own_value()
        synchronize_in_loop(thread, 2 * thread.cta_index)
        lax.while_loop(lambda iteration: iteration < thread.cta_index, run_iteration, jnp.int32(0))

    with record_counts() as recorded:
        run_kernel(load_in_loop)
    (counts,) = recorded
    assert counts.barriers.tolist() == [0, 2, 4] and counts.load_rounds.tolist() == [1, 2, 3]
    assert counts.global_bytes.tolist() == [8 * THREAD_COUNT + 12 * each for each in range(CTA_COUNT)]
