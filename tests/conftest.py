"""Eight simulated devices, quick compilation, and a compilation cache shared between runs."""

import gc
import os
import signal
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parents[1]

# The tests' time is mostly XLA's, and these cut that by a quarter. `make test-optimized` leaves them out,
# since vectorised code rounds, and treats NaN, in ways of its own.
QUICK_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK_FLAGS)
os.environ.setdefault("JAX_PLATFORMS", "cpu")
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_compilation_cache_dir", str(ROOT / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

# Tracing makes millions of objects that live on in JAX's caches, and each full collection walks them all.
gc.set_threshold(100_000, 50, 100)

# A shell's background job starts with Ctrl-C ignored, and would pass that on to its subprocesses.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Adds the markers that follow from others, and those of tests that cannot carry one."""
    for item in items:
        if isinstance(item, pytest.DoctestItem) and 'load("HuggingFaceTB/' in item.dtest.docstring:
            item.add_marker(pytest.mark.real_model)
        if item.get_closest_marker("real_model"):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.optimized)
        if item.name.endswith("__with_jit"):  # A chex variant: the same case again, in another program.
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def short_padding(request):
    """`init` pads each prompt to 32,768 tokens, which would be most of the work in a test of short ones."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("real_padding"):
            patch.setattr("jax_sampling.sampler.packing.PADDED_LENGTH", 512)
        yield
