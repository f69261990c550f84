"""The kernels that this JAX can interpret, stand-ins for devices, and batches that use all that they do."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_sampling as js
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.pallas import platforms
from jax_sampling.ops.backends.pallas.kernel.task import Task
from jax_sampling.ops.backends.pallas.tpu.arguments import settings_of, wide_arrays
from tests import oracle
from tests.sampler import strategies

HAS_GPU_KERNELS = platforms.lacked_by_jax() is None
needs_gpu_kernels = pytest.mark.skipif(not HAS_GPU_KERNELS, reason="it needs a newer JAX")

CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
V3, V5E = (SimpleNamespace(platform="tpu", device_kind=kind) for kind in ("TPU v3", "TPU v5 lite"))
A100, H100, RTX_5090, MI300 = (
    SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    for kind, capability in [
        ("NVIDIA A100", "8.0"),
        ("NVIDIA H100", "9.0"),
        ("NVIDIA GeForce RTX 5090", "12.0"),
        ("AMD Instinct MI300X", "gfx942"),
    ]
)


def runnable(name, *others):
    is_too_old = name == "pallas_gpu" and not HAS_GPU_KERNELS
    return pytest.param(name, *others, marks=pytest.mark.skipif(is_too_old, reason="it needs a newer JAX"))


on_each_kernel = pytest.mark.parametrize("backend", [runnable("pallas_tpu"), runnable("pallas_gpu")])

SHAPES = ["peaked", "flat", "few values", "all equal", "signed zeros", "rising", "one block ahead"]


def lean(size, backend, **options):
    """A sampler with only what the kernels do themselves."""
    features = {"penalizers": [js.penalizers.CountPenalties()], "truncations": ("min_p", "top_k", "top_p")}
    return js.Sampler(size, backend=backend, **features, **options)


def random_params(rng, size):
    """Each feature is on in about half of the rows."""
    choices = {
        "temperature": rng.choice([0, 1e-4, rng.uniform(0.2, 2), 50], p=[0.15, 0.05, 0.7, 0.1]),
        "top_k": int(size ** rng.random()),
        "top_p": rng.uniform(0.01, 0.999),
        "min_p": rng.random() ** 6,
        "repetition_penalty": rng.uniform(0.5, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "presence_penalty": rng.uniform(-2, 2),
    }
    chosen = {name: value for name, value in choices.items() if rng.random() < 0.5}
    return js.SamplingParams(seed=int(rng.integers(2**62)), **chosen)


def random_batch(seed, sampler, num_rows, dtype):
    """A state, and arguments that have every kind of row. The last three are spoiled in turn by NaN, by +inf
    and by a bitmask that allows nothing."""
    rng, size, width = np.random.default_rng(seed), sampler.vocab_size, sampler.logits_width
    logits = np.stack(
        [
            strategies.make_logits(
                rng.choice(SHAPES), rng.integers(2**31), -np.inf, share, size, width, dtype
            )
            for share in rng.choice([0, 0.1, 0.999], num_rows)
        ]
    )
    likeliest = np.argsort(-np.float32(logits[:, :size]))[:, :9]
    state = sampler.init(
        [random_params(rng, size) for _ in logits],
        likeliest[:, :3].tolist(),
        output_ids=likeliest[:, [1, 1, 1, 4, 7]].tolist(),
    )
    allowed = rng.random((num_rows, size)) < rng.choice([1, 0.7], (num_rows, 1))
    bias = np.float32(rng.choice([0, 0, 0, 1, -np.inf], (num_rows, width)))
    bias[rng.random(num_rows) < 0.5] = 0
    allowed[-3:, 200], bias[-3:, 200], logits[-3:-1, 200], allowed[-1] = True, 0, (np.nan, np.inf), False
    return state, {"logits": logits, "bitmask": oracle.pack_bitmask(allowed), "bias": bias}


def launcher(backend, interpret=True, shared_bytes=227 * 2**10, summarizes=None):
    """From a `Batch` to the kernels' own results, with the TPU's summary if one is asked for."""

    @jax.jit
    def run_tpu_kernel(batch):
        from jax_sampling.ops.backends.pallas.tpu.launch import launch

        width, settings = batch.source.logits.shape[1], settings_of(batch, batch.rules.temperature)
        task = Task(Vocab(width, width), batch.source.slots.indices is not None, summarizes)
        results = launch(wide_arrays(batch.source), settings, task, interpret)
        return results if summarizes else results[0]

    def run_gpu_kernels(batch):
        from jax_sampling.ops.backends.pallas.gpu.arguments import build_arguments
        from jax_sampling.ops.backends.pallas.gpu.launch import choose_config, launch

        row_count, width = batch.source.logits.shape
        task, config = (
            Task(Vocab(width, width), summarizes="edited"),
            choose_config(row_count, width, shared_bytes),
        )
        return launch(build_arguments(batch, None), task, config, jax.default_backend() == "cpu").support

    return run_tpu_kernel if backend == "pallas_tpu" else run_gpu_kernels
