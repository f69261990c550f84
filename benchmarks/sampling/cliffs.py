"""A search for the settings that cost the most."""

from collections.abc import Iterator

import numpy as np

from benchmarks.sampling.config import Config
from benchmarks.sampling.findings import Finding, in_floors
from benchmarks.sampling.library import sample_step
from benchmarks.sampling.workloads import HISTORY, PENALIZED, TOP_K, TOP_P, WARM, Batch, Workload

TARGET = 20
NUM_REPORTED = 5
TEMPERATURES = (1e-4, 0.1, 0.5, 0.8, 1.0, 1.2, 1.5, 2.0, 5.0, 100.0)
TOP_PS = (1e-4, 0.01, 0.1, 0.5, 0.8, 0.95, 0.99, 0.9999, 1.0, 1.0)
MIN_PS = (0.0, 0.0, 0.0, 0.0, 1e-6, 1e-3, 0.05)


def cliffs(config: Config) -> Iterator[Finding]:
    """Times seeded random settings briefly, then the slowest with care, then logits that are all ties."""
    rng = np.random.default_rng(0)

    def rough_seconds(workload: Workload) -> float:
        step = sample_step(Batch.of(workload, config.shape))
        return min(step.seconds(), step.seconds())

    trials = [_random_workload(rng, config.width) for _ in range(config.cliff_trials)]
    slowest = sorted(trials, key=rough_seconds, reverse=True)[:NUM_REPORTED]
    ties = [
        Workload(f"Equal logits, {name}", (params,), TARGET, source="constant")
        for name, params in {"top_k 50, top_p 0.95": TOP_K, "top_p 0.95": TOP_P}.items()
    ]
    for workload in slowest + ties:
        batch = Batch.of(workload, config.shape)
        yield in_floors(workload.title, sample_step(batch), batch, TARGET, config.seconds / 2)


def _random_workload(rng: np.random.Generator, width: int) -> Workload:
    source = "recorded" if rng.random() < 0.7 else "noise"
    penalized, masked = rng.random(2) < 0.25
    values = {
        "temperature": rng.choice(TEMPERATURES),
        "top_k": int(width ** rng.random()) if rng.random() < 0.7 else 0,
        "top_p": rng.choice(TOP_PS),
        "min_p": rng.choice(MIN_PS),
    }
    words = [f"{name} {value:g}" for name, value in values.items() if value]
    words += ["penalties"] * int(penalized) + ["bitmask"] * int(masked) + ["noise"] * (source == "noise")
    params = (PENALIZED if penalized else WARM).replace(**values)
    return Workload(
        ", ".join(words),
        (params,),
        TARGET,
        source,
        history=HISTORY if penalized else (0, 0),
        masked=bool(masked),
    )
