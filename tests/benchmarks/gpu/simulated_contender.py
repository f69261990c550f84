"""A contender and its framework, on NumPy and a simulated stream, with a fault to choose."""

import functools
import os
import sys
import time

from jax_sampling._util.device_timing import measure_calls
from tests.simulated_gpu import SimulatedStream

framework = sys.modules[__name__]
stream = SimulatedStream()


def build_variants(params, row_count, width, fault=None, duration_ns=4000):
    if fault == "crash":
        os._exit(7)
    if fault == "hang":
        time.sleep(600)

    def sample(logits, duration_ns, reduction="argmax"):
        stream.launch(reduction, duration_ns)
        return getattr(logits.astype("float32"), reduction)(-1)

    variants = {
        "slow": functools.partial(sample, duration_ns=2 * duration_ns),
        "fast": functools.partial(sample, duration_ns=duration_ns),
    }
    if fault == "variants":
        variants["wrong"] = functools.partial(sample, duration_ns=1, reduction="argmin")
        variants["raises"] = lambda logits: 1 / 0
    return variants


def upload_batches(pool, rows):
    return pool[rows]


def bind_calls(sample, batches):
    return [functools.partial(sample, logits) for logits in batches]


def time_calls(calls):
    return measure_calls(calls, stream.create_profiler())
