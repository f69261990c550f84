"""Writes a results file that says what it was measured on, and nothing of whose machine that is."""

import datetime
import json
import os
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import jax


def describe() -> dict[str, Any]:
    device = jax.devices()[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": f"{cores} cores of {_processor()}" if device.platform == "cpu" else device.device_kind,
        "platform": device.platform,
        "host": f"{platform.system()} {platform.machine()}, {cores} cores of {_processor()}",
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in ("jax-sampling", "jax", "jaxlib", "numpy")},
        },
    }


def write_results(path: Path, results: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1, allow_nan=False) + "\n")


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
