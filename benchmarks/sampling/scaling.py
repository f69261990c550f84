"""What ten times the rows, the vocabulary or the history costs."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from benchmarks.sampling.config import Config
from benchmarks.sampling.findings import Finding, milliseconds
from benchmarks.sampling.library import floor_step, jitted_sample_step, start
from benchmarks.sampling.targets import state_bytes
from benchmarks.sampling.workloads import HISTORY, PENALIZED, WORKLOADS, Batch, Workload
from jax_sampling._util.timing import Spread, Step, interleave

TARGET = 12
EVERY_METHOD = Workload("", (*WORKLOADS["mixed"].settings, PENALIZED), history=HISTORY)
READS_HISTORY = Workload(
    "", (PENALIZED.replace(dry_multiplier=0.8, no_repeat_ngram_size=3),), history=HISTORY
)


def scaling(config: Config) -> Iterator[Finding]:
    shape = config.shape
    longer = dataclasses.replace(READS_HISTORY, history=(10 * HISTORY[0], 10 * HISTORY[1]))
    pairs = {
        "rows": ((EVERY_METHOD, shape), (EVERY_METHOD, shape._replace(rows=10 * shape.rows))),
        "vocabulary": ((EVERY_METHOD, shape._replace(width=shape.width // 10)), (EVERY_METHOD, shape)),
        "history": ((READS_HISTORY, shape), (longer, shape)),
    }
    for name, pair in pairs.items():
        small, large = (Batch.of(*each) for each in pair)
        (small_step, small_bytes), (large_step, large_bytes) = map(_step_and_bytes, (small, large))
        steps = {
            "small": small_step,
            "large": large_step,
            "small floor": floor_step(small),
            "large floor": floor_step(large),
        }
        before, after, floor_before, floor_after = (
            each.rounds for each in interleave(steps, config.seconds).values()
        )
        # Logits that outgrow a cache slow the floor down too.
        floor_growth = np.median(floor_after / floor_before)
        note = f"{milliseconds(after, before)}; the floor grows {floor_growth:.3g} times"
        yield Finding(f"Ten times the {name}: time", Spread.of(after / before), "times", TARGET, note)
        note = f"{large_bytes / 2**20:.3g} MiB against {small_bytes / 2**20:.3g}"
        yield Finding(
            f"Ten times the {name}: memory", Spread.of(large_bytes / small_bytes), "times", TARGET, note
        )

    small, large = (Batch.of(*each) for each in pairs["history"])
    inits = {"small": Step(lambda: start(small)), "large": Step(lambda: start(large))}
    before, after = (each.rounds for each in interleave(inits, config.seconds).values())
    yield Finding(
        "Ten times the history: init", Spread.of(after / before), "times", TARGET, milliseconds(after, before)
    )


def _step_and_bytes(batch: Batch) -> tuple[Step, int]:
    """The bytes are those of the state, the temporaries and the outputs."""
    step = jitted_sample_step(batch)
    return step, step.program_bytes() + state_bytes(start(batch)[1])
