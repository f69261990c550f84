"""A run's sizes, time budget and contenders, from a file in configs/benchmarks/."""

import dataclasses
import tomllib
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks.sampling.workloads import WORKLOADS, Shape

FOLDER = Path(__file__).parents[2] / "configs" / "benchmarks"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """cpu.toml explains each field."""

    platform: str
    rows: int
    width: int
    dtype: str
    has_targets: bool
    seconds: float
    cliff_trials: int
    backends: Sequence[str]
    peers: Sequence[str]
    sweep_workloads: Sequence[str]
    sweep_rows: Sequence[int]
    sweep_widths: Sequence[int]
    sweep_dtypes: Sequence[str]

    @property
    def shape(self) -> Shape:
        return Shape(self.rows, self.width, self.dtype)


def read_config(path: Path | None) -> Config:
    """Without a path, the file for the device that JAX finds."""
    platform = jax.default_backend()
    path = path or FOLDER / f"{'cuda' if platform == 'gpu' else platform}.toml"
    try:
        config = Config(**tomllib.loads(path.read_text()))
    except (OSError, TypeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if config.platform != platform:
        raise ValueError(f"{path} is for the platform {config.platform!r}, but JAX found {platform!r}")
    if unknown := set(config.sweep_workloads) - set(WORKLOADS):
        raise ValueError(f"sweep_workloads must be among {', '.join(WORKLOADS)}, got {sorted(unknown)}")
    return config
