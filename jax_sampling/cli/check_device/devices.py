"""The device under test, the CPU beside it, and which back ends are worth running there."""

import os
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NamedTuple

import jax

from jax_sampling._util import suggestions
from jax_sampling.ops.backends.pallas import platforms
from jax_sampling.ops.backends.registry import BACKENDS
from jax_sampling.sampler import Sampler

KERNELS = {
    "pallas": platforms.lacked_by_own_kernels,
    "pallas_tpu": platforms.lacked_by_tpu_kernel,
    "pallas_gpu": platforms.lacked_by_gpu_kernels,
}
"""With what each needs that a device has not."""

MEANT_FOR = {"cpu": ("cpu",)}
"""Values of `Device.platform`. Any other back end in plain JAX is meant for all of them."""


class Plan(NamedTuple):
    checked: bool
    timed: bool
    reason: str | None = None
    """Why it is not both."""


def find() -> tuple[jax.Device, jax.Device]:
    """JAX's first device, and the CPU."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        raise ValueError(
            f"JAX_PLATFORMS={platforms} hides the CPU, whose tokens the device is held to; "
            f"unset it, or set JAX_PLATFORMS={platforms},cpu"
        )
    try:
        return jax.local_devices()[0], jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise ValueError(f"JAX cannot start its devices: {error}") from None


def describe_runtime(device: jax.Device) -> dict[str, Any]:
    """What decides an accelerator's code, beside JAX's own version."""
    plugins = {}
    for name in ("libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin"):
        for distribution in metadata.distributions(name=name):
            plugins[name] = distribution.version
    return {
        "device_count": jax.local_device_count(),
        "platform_version": device.client.platform_version,
        "plugins": plugins,
        "flags": {name: os.environ[name] for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS") if name in os.environ},
    }


def plan_backends(named: Sequence[str], device: jax.Device, width: int) -> dict[str, Plan]:
    """For the back ends that are named, or else for all, with "pallas" for the device's own kernels."""
    for name in named:
        if name not in (known := ("auto", *BACKENDS)):
            raise suggestions.unknown("back end", name, known)
        Sampler(width, backend=name)  # Raises if it cannot take this width, or this JAX.
        if name != "pallas" and name in KERNELS and (lack := KERNELS[name](device)):
            raise ValueError(f"backend {name!r} needs {lack}")
    names = named or [name for name in BACKENDS if not name.startswith("pallas_")]
    return {name: _plan(name, bool(named), device, width) for name in names}


def _plan(name: str, is_named: bool, device: jax.Device, width: int) -> Plan:
    try:
        Sampler(width, backend=name)
    except ValueError as error:
        return Plan(False, False, str(error))
    if name in KERNELS and device.platform == "cpu":
        reason = "it is only interpreted on a CPU"
    elif name in KERNELS and (lack := KERNELS[name](device)):
        reason = f"it is only interpreted without {lack}"
    elif device.platform not in MEANT_FOR.get(name, (device.platform,)) and not is_named:
        reason = f"it is not meant for a {device.platform.upper()}"
    else:
        return Plan(True, True)
    return Plan(is_named, False, reason if is_named else f"{reason}; --backend {name} checks it anyway")
