"""The floor, the library and the peers on the same logits, in turns."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np

from benchmarks.peers import CannotRun, Peer
from benchmarks.sampling.config import Config
from benchmarks.sampling.library import FLOOR, LIBRARY, floor_step, jitted_sample_step
from benchmarks.sampling.memory import peak_bytes
from benchmarks.sampling.workloads import LEAN, WORKLOADS, Batch, Shape
from jax_sampling._util.timing import Spread, Step, interleave


@dataclasses.dataclass(frozen=True)
class Cell:
    """One contender on one batch. Without figures, the note says why."""

    workload: str
    shape: Shape
    contender: str
    note: str
    milliseconds: Spread | None = None
    floors: Spread | None = None
    compile_seconds: float | None = None
    """The first call beyond a usual one: nearly 0 where an earlier cell's program is reused."""

    peak_bytes: int | None = None


def peers(config: Config, peers: Mapping[str, Peer]) -> Iterator[list[Cell]]:
    jax.clear_caches()
    for workload in WORKLOADS:
        yield _compare(workload, config.shape, config, peers)


def sweep(config: Config, peers: Mapping[str, Peer]) -> Iterator[list[Cell]]:
    """Varies the rows at the usual width, and the width at the usual rows."""
    sizes = [(rows, config.width) for rows in config.sweep_rows]
    sizes += [(config.rows, width) for width in config.sweep_widths]
    for dtype in config.sweep_dtypes:
        for rows, width in dict.fromkeys(sizes):
            jax.clear_caches()
            for workload in config.sweep_workloads:
                yield _compare(workload, Shape(rows, width, dtype), config, peers)


def _compare(workload: str, shape: Shape, config: Config, peers: Mapping[str, Peer]) -> list[Cell]:
    contenders: dict[str, Callable[[Batch], Step]] = {FLOOR: floor_step}
    for backend in config.backends:
        name = LIBRARY if backend == "auto" else f"{LIBRARY} ({backend})"
        contenders[name] = functools.partial(jitted_sample_step, backend=backend)
    if shape.rows == 1:  # There a call's fixed costs rule, and they grow with the sampler's features.
        contenders[f"{LIBRARY} (lean)"] = functools.partial(jitted_sample_step, **LEAN)
    contenders |= {name: peer.step for name, peer in peers.items()}

    batch, steps, cells = Batch.of(WORKLOADS[workload], shape), {}, {}
    for name, make_step in contenders.items():
        try:
            steps[name] = make_step(batch)
        except CannotRun as reason:
            cells[name] = Cell(workload, shape, name, str(reason))
    timings = interleave(steps, config.seconds)
    for name, (first_call, rounds) in timings.items():
        cells[name] = Cell(
            workload,
            shape,
            name,
            steps[name].note,
            milliseconds=Spread.of(1e3 * rounds),
            floors=Spread.of(rounds / timings[FLOOR].rounds),
            compile_seconds=max(first_call - float(np.median(rounds)), 0),
            peak_bytes=peak_bytes(steps[name]),
        )
    return [cells[name] for name in contenders]
