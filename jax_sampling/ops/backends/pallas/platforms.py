"""Which kernels run on the device at hand, and whether they are compiled or interpreted."""

import importlib
import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.backends.pallas.kernel.task import KernelResult, Task
from jax_sampling.ops.backends.pallas.tpu.arguments import settings_of, wide_arrays
from jax_sampling.ops.draw.batch import Batch, Draw
from jax_sampling.ops.draw.status import status_of

OLDEST_JAX_FOR_GPU = (0, 11, 2)
HOPPER = 9
"""The major part of its compute capability."""

OLD_TPUS = "TPU v2", "TPU v3"


def load_pallas() -> None:
    """It is slow to import, so that waits until it is asked for. But it must not wait for the first step: it
    adds a setting to JAX, after which whatever was being compiled would be compiled again."""
    importlib.import_module("jax.experimental.pallas.tpu")


def default_device() -> Any:
    """A step is traced before its device is known, so this stands in for it."""
    chosen = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def lacked_by_tpu_kernel(device: Any) -> str | None:
    """What it needs and has not. A CPU interprets it."""
    if device.platform == "cpu" or (device.platform == "tpu" and not device.device_kind.startswith(OLD_TPUS)):
        return None
    return f"a TPU v4 or later, but this is {device.device_kind}"


def lacked_by_gpu_kernels(device: Any) -> str | None:
    if device.platform != "cpu" and _generation(device) < HOPPER:
        wanted = f"an NVIDIA GPU of compute capability {HOPPER}.0 (Hopper) or later"
        return f"{wanted}, but this is {device.device_kind}"
    return lacked_by_jax()


def lacked_by_own_kernels(device: Any) -> str | None:
    return (lacked_by_gpu_kernels if device.platform == "gpu" else lacked_by_tpu_kernel)(device)


def lacked_by_jax() -> str | None:
    """For the GPU's kernels."""
    if jax.__version_info__ < OLDEST_JAX_FOR_GPU:
        return f"JAX {'.'.join(map(str, OLDEST_JAX_FOR_GPU))} or later, but this is {jax.__version__}"
    return None


def launch_on_tpu(batch: Batch, model_temperature: Float[Array, " rows"], task: Task) -> KernelResult:
    if lack := lacked_by_tpu_kernel(default_device()):
        raise ValueError(f"backend 'pallas_tpu' needs {lack}; use 'auto'")
    return _launch_tpu_kernel(batch, model_temperature, task, always_interpret=False)


def launch_on_gpu(batch: Batch, model_temperature: Float[Array, " rows"], task: Task) -> KernelResult:
    if lack := lacked_by_gpu_kernels(device := default_device()):
        raise ValueError(f"backend 'pallas_gpu' needs {lack}; use 'auto'")
    from jax_sampling.ops.backends.pallas.gpu.arguments import build_arguments
    from jax_sampling.ops.backends.pallas.gpu.launch import choose_config, launch

    arguments = build_arguments(batch, model_temperature if task.summarizes == "model" else None)
    row_count, width = arguments.logits.shape
    config = choose_config(row_count, width, _shared_bytes(device))
    compiled, interpreted = (
        partial(launch, task=task, config=config, interpret=each) for each in (False, True)
    )
    with jax.enable_x64(False):
        return lax.platform_dependent(_prepare_operands(arguments), cuda=compiled, default=interpreted)


def launch_own(batch: Batch, model_temperature: Float[Array, " rows"], task: Task) -> KernelResult:
    if lack := lacked_by_own_kernels(device := default_device()):
        message = f"backend 'pallas' is interpreted here, which is slow: it needs {lack}; use 'auto'"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return _launch_tpu_kernel(batch, model_temperature, task, always_interpret=True)
    if device.platform == "cpu" and jax.default_backend() == "gpu":
        message = "backend 'pallas' is interpreted here, even on the GPU, as JAX's default device is a CPU"
        warnings.warn(f"{message}; name 'pallas_gpu'", RuntimeWarning, stacklevel=1)
    return (launch_on_gpu if device.platform == "gpu" else launch_on_tpu)(batch, model_temperature, task)


def _launch_tpu_kernel(
    batch: Batch, model_temperature: Float[Array, " rows"], task: Task, always_interpret: bool
) -> KernelResult:
    from jax_sampling.ops.backends.pallas.tpu.launch import launch

    operands = _prepare_operands((wide_arrays(batch.source), settings_of(batch, model_temperature)))
    compiled, interpreted = (partial(launch, task=task, interpret=each) for each in (False, True))
    with jax.enable_x64(False):
        if always_interpret:
            drawn, summary = interpreted(*operands)
        else:
            drawn, summary = lax.platform_dependent(*operands, tpu=compiled, default=interpreted)
    status = status_of(drawn.top, False if batch.overflowed is None else batch.overflowed)
    return KernelResult(
        Draw(drawn.token_id.astype(jnp.int32), status).of_live_rows(batch.live), drawn, summary
    )


def _prepare_operands[T](operands: T) -> T:
    """A kernel has no gradient, and inside `shard_map` its operands must all vary over the same axes."""
    operands = lax.stop_gradient(operands)
    return vary_like(operands, operands)


def _generation(device: Any) -> int:
    """0 for all but NVIDIA's cards. AMD's have a name, such as gfx942, for their compute capability."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0


def _shared_bytes(device: Any) -> int:
    """For one block of threads. A CPU stands in for an H100, and 12 is Blackwell's desktop cards."""
    return (99 if _generation(device) >= 12 else 227) * 2**10
