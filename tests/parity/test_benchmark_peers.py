"""The benchmark asks each peer for the same thing as the library, or its timings would mean nothing."""

import jax
import numpy as np
import pytest

from benchmarks.peers import MODULES, CannotRun, load_peers
from benchmarks.sampling.library import start
from benchmarks.sampling.workloads import WORKLOADS, Batch, Shape


@pytest.mark.parametrize("workload", ["greedy", "padded", "top_p", "mixed", "penalties"])
@pytest.mark.parametrize("name", MODULES)
def test_a_peer_draws_what_the_library_could(name, workload):
    batch = Batch.of(WORKLOADS[workload], Shape(64, 4096, "float32"))
    try:
        step = load_peers([name])[name].step(batch)
    except CannotRun as reason:
        pytest.skip(str(reason))
    if step.note:
        pytest.skip(step.note)
    step.reset()
    token_ids = np.asarray(jax.tree.leaves(step.run())[0])
    sampler, state = start(batch)
    log_p = np.asarray(sampler.log_distribution(state, batch.logits, batch.bitmask))
    assert np.isfinite(log_p[range(64), token_ids]).all()
    assert (token_ids == log_p.argmax(-1)).all() == (workload == "greedy")
