"""The chips that are compiled for, as devices that do not exist."""

import functools
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

DEVICES = 4


class Chip(NamedTuple):
    platform: str
    rows: int
    width: int
    """With `rows`, the logits that are usual on it."""


CHIPS = {
    "v5e": Chip("tpu", 128, 262_144),
    "v6e": Chip("tpu", 128, 262_144),
    "h100": Chip("cuda", 32, 151_936),
}

KIB, MIB = 2**10, 2**20

# The SXM card with 80 GB, from NVIDIA's figures for it and CUDA's limits for compute capability 9.0.
_H100 = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3_350 * 10**9,
    "l2_cache_size": 50 * MIB,
    "shared_memory_per_core": 228 * KIB,
    "shared_memory_per_block": 48 * KIB,
    "shared_memory_per_block_optin": 227 * KIB,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1_024,
    "threads_per_core_limit": 2_048,
    **{f"thread_dim_limit_{axis}": size for axis, size in zip("xyz", (1_024, 1_024, 64), strict=True)},
    **{f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
    # What may go into a CUDA graph depends on these.
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
}


@functools.cache
def absent_devices(name: str) -> list[Any]:
    jax.devices()  # Loads the plugins, and with them the GPU compiler.
    if CHIPS[name].platform == "tpu":
        return topologies.get_topology_desc(f"{name}:2x2", "tpu").devices
    fields = " ".join(f"{field}: {value}" for field, value in _H100.items())
    text = f'platform_name: "CUDA" device_description_str: {_H100["name"]} gpu_device_info {{ {fields} }}'
    return topologies.get_topology_desc(
        platform="cuda", target_config=text, topology=f"1x1x{DEVICES}"
    ).devices
