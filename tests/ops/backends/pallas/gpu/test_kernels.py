"""The GPU kernels' barriers, loops and counts, in the interpreter."""

import functools
import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest

import jax_sampling as js
from benchmarks.compiled.route import inner_jaxprs
from jax_sampling._util import synthetic_logits
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.pallas.gpu import launch
from jax_sampling.ops.backends.pallas.gpu.arguments import build_arguments
from jax_sampling.ops.backends.pallas.gpu.simt import interpreter
from jax_sampling.ops.backends.pallas.gpu.simt.interpreter import Interpreter
from jax_sampling.ops.backends.pallas.gpu.simt.kernel import Kernel, record_counts
from jax_sampling.ops.backends.pallas.gpu.simt.memory import KernelError
from jax_sampling.ops.backends.pallas.kernel.task import KERNEL_TRUNCATIONS, Task
from jax_sampling.ops.draw.batch import Batch, Source
from jax_sampling.ops.draw.rules import Rules
from tests.ops.backends.pallas.setups import lean, needs_gpu_kernels, random_batch
from tests.sampler.setups import on_host
from tests.sampler.sharding.meshes import assert_same

pytestmark = needs_gpu_kernels


def capture_sampling_kernel(monkeypatch, logits, table):
    """Returns the second kernel's jaxpr, and a function that interprets it. `table` is that of `Rules`."""
    calls, interpret = [], Kernel.interpret

    def record_call(kernel, jaxpr, input_types, inputs, outputs):
        interpret(kernel, jaxpr, input_types, inputs, outputs)
        copies = ([each.copy() for each in arrays] for arrays in (inputs, outputs))
        calls.append((jaxpr, functools.partial(interpret, kernel, jaxpr, input_types, *copies)))

    monkeypatch.setattr(Kernel, "interpret", record_call)
    row_count, width = logits.shape
    rules = Rules(np.float32(table), KERNEL_TRUNCATIONS)
    batch = Batch(Source(logits), np.ones(row_count, bool), rules, np.ones((row_count, 2), np.uint32))
    task, config = (
        Task(Vocab(width, width), summarizes="edited"),
        launch.choose_config(row_count, width, 36 * 2**10),
    )
    result = on_host(launch.launch(build_arguments(batch, None), task, config, True))
    return *calls[-1], result


def find_barriers(jaxpr):
    for equation in jaxpr.eqns:
        if getattr(instruction := equation.params.get("mgpu_fn"), "opcode", None) == "barrier":
            yield instruction
        for inner in inner_jaxprs(equation.params):
            yield from find_barriers(inner)


def test_deleting_any_barrier_is_detected(monkeypatch):
    """Logits that differ only in their last bits need several histograms for top-k and for top-p."""
    rng = np.random.default_rng(0)
    clustered = 1 + rng.integers(2**12, size=4_096) * 2.0**-23 + 8 * (np.arange(4_096) == 5)
    sources = [synthetic_logits.tied(rng, 4_096), clustered]
    table = [(4, 0, 500, 0.7), (4, 0.001, 0, 0.7)]
    logits, table = zip(*itertools.product(sources, table), strict=True)
    jaxpr, run_kernel, _ = capture_sampling_kernel(monkeypatch, np.float32(logits), table)
    barriers, run_barrier = list(find_barriers(jaxpr.jaxpr)), Interpreter.run_barrier
    assert len(barriers) > 15
    for deleted in barriers:

        def run_other_barrier(self, instruction, threads, deleted=deleted):
            if instruction is not deleted:
                run_barrier(self, instruction, threads)

        monkeypatch.setattr(Interpreter, "run_barrier", run_other_barrier)
        with pytest.raises(KernelError, match="race on shared"):
            run_kernel()


def test_every_loop_ends_and_every_access_is_valid_on_arbitrary_bits(monkeypatch):
    """The interpreter raises otherwise. The parameters are arbitrary too, as in a corrupted state."""
    rng = np.random.default_rng(0)
    special = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-45, 3.4e38, -3.4e38, -1, 0.5, 1, 7]
    logits = rng.integers(2**32, size=(96, 4_096), dtype=np.uint32).view(np.float32)
    logits[8:] = np.where(np.isfinite(logits[8:]), logits[8:], 0)
    logits[64:] = rng.choice(special[2:], logits[64:].shape)
    *_, result = capture_sampling_kernel(monkeypatch, logits, rng.choice(special, (96, 4)))
    assert (result.draw.status[:8] == js.Status.NON_FINITE).all()
    assert ((result.draw.token_ids[8:] >= 0) & (result.draw.token_ids[8:] < 4_096)).all()


@pytest.mark.parametrize(
    ("params", "max_barriers", "max_load_rounds"),
    [
        ({"temperature": 0}, 2, 3),
        ({"temperature": 0.8}, 2, 3),
        ({"temperature": 0.8, "top_k": 50, "top_p": 0.95}, 13, 4),
        ({"temperature": 0.8, "top_p": 0.95}, 15, 13),
        ({"temperature": 1, "top_p": 0.95}, 15, 13),
    ],
)
def test_the_slowest_row_has_few_barriers_and_load_rounds(params, max_barriers, max_load_rounds):
    rng, width = np.random.default_rng(0), 151_936
    logits = np.stack([source(rng, width) for source in synthetic_logits.LIKE_A_MODEL[:4]]).astype(
        jnp.bfloat16
    )
    sampler = js.Sampler(width, backend="pallas_gpu", penalizers=(), truncations=KERNEL_TRUNCATIONS)
    with record_counts() as recorded:
        on_host(sampler.sample(sampler.init([js.SamplingParams(seed=0, **params)] * 4), logits))
    _, sampling = recorded
    assert sampling.barriers.max() <= max_barriers and sampling.load_rounds.max() <= max_load_rounds


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("width", "dtype"), [(50_257, jnp.float16), (2**20, jnp.bfloat16)])
def test_tokens_equal_the_cpus_on_wide_rows(width, dtype):
    """These take the larger CTA, and several blocks for each of its threads."""
    cpu, kernels = (lean(width, name) for name in ("cpu", "pallas_gpu"))
    state, arguments = random_batch(0, cpu, math.ceil(2**21 / width) + 6, dtype)
    assert_same(*(on_host(each.sample(state, **arguments)) for each in (kernels, cpu)))


def test_the_kernel_derives_slots_keys_and_overflow_from_the_state():
    cpu, kernels = (lean(300, name) for name in ("cpu", "pallas_gpu"))
    params = [
        js.SamplingParams(seed=0, frequency_penalty=0.5),
        js.SamplingParams(seed=1, presence_penalty=0.5),
        js.SamplingParams(seed=-5, top_k=400),
        js.SamplingParams(seed=3, temperature=1e-6, top_p=0.5),
    ]
    state = cpu.init(params, output_ids=[[7] * 2**15, [7] * 2**15, [1, 2, 3], []], num_rows=5)
    logits = np.random.default_rng(0).normal(size=(7, 300)).astype(np.float32)
    arguments = {"rows": jnp.int32([2, 0, -1, 4, 1, 3, 5]), "bitmask": np.full((7, 8), -1, np.int32)}
    actual, expected = (on_host(each.sample(state, logits, **arguments)) for each in (kernels, cpu))
    assert_same(actual, expected)
    names = [js.Status(each).name for each in actual.status]
    assert names == ["OK", "OVERFLOW", "EMPTY", "EMPTY", "OK", "OK", "EMPTY"]


def test_tokens_masked_with_a_finite_value_are_not_read_again():
    logits = np.full((1, 30_000), -1e9, np.float32)
    logits[0, ::1_500] = np.random.default_rng(0).normal(size=20)
    cpu, kernels = (lean(30_000, name) for name in ("cpu", "pallas_gpu"))
    state = cpu.init([js.SamplingParams(seed=0, top_k=50, top_p=0.95)])
    with record_counts() as recorded:
        actual = on_host(kernels.sample(state, logits))
    assert recorded[1].global_bytes[0] < 0.2 * logits.nbytes
    assert_same(actual, on_host(cpu.sample(state, logits)))


@pytest.mark.parametrize("sign", [-1, 1])
def test_tokens_do_not_depend_on_the_errors_of_approximate_instructions(monkeypatch, sign):
    """A GPU's `exp` and division are off by a few units in the last place, and its `log` by about 2^-22."""
    error = np.float32(sign * 2.0**-22)
    divide = interpreter._ARITHMETIC["div"]
    approximations = {
        "log": lambda value: np.log(value) + error * (value != 1),
        "exp": lambda value: np.exp(value) * (1 + error * (value != 0)),
        "div": lambda a, b: (
            a / b * (1 + error * (np.frexp(b)[0] != 0.5)) if a.dtype.kind == "f" else divide(a, b)
        ),
    }
    for name, function in approximations.items():
        monkeypatch.setitem(interpreter._ARITHMETIC, name, function)
    params = [{"min_p": 1 - 2.0**-24}, {"min_p": 1}, {"top_k": 9, "top_p": 0.9}, {"top_p": 1e-9}, {}] * 8
    cpu, kernels = (lean(300, name) for name in ("cpu", "pallas_gpu"))
    state = cpu.init([js.SamplingParams(seed=seed, **each) for seed, each in enumerate(params)])
    logits = np.random.default_rng(0).normal(size=(40, 300)).astype(np.float32)
    assert_same(*(on_host(each.sample(state, logits)) for each in (kernels, cpu)))
