"""The library against its targets. Each public function is a section of the report."""

import time
from collections.abc import Iterator

import jax
import numpy as np

import jax_sampling as js
from benchmarks.sampling.config import Config
from benchmarks.sampling.findings import Finding, in_floors, milliseconds
from benchmarks.sampling.library import FLOOR, floor_step, jax_step, sample_step, start
from benchmarks.sampling.workloads import (
    GREEDY,
    HISTORY,
    PENALIZED,
    TOP_P,
    WARM,
    WORKLOADS,
    Batch,
    Workload,
    logits_of,
)
from jax_sampling._util.timing import Spread, Step, interleave

BASIC = ("greedy", "temperature", "top_k", "top_p")
NUM_DRAFTS = 4
NARROW = 32_000
ADMISSIONS = 200
UNSEEN = 1.05
"""Two timings of one program differ by up to about this ratio."""


def workloads(config: Config) -> Iterator[Finding]:
    for workload in WORKLOADS.values():
        batch = Batch.of(workload, config.shape)
        yield in_floors(workload.title, sample_step(batch), batch, workload.target, config.seconds)
    batch = Batch.of(WORKLOADS["top_k"], config.shape._replace(width=NARROW))
    title = f"{WORKLOADS['top_k'].title}, {NARROW:,} columns"
    yield in_floors(title, sample_step(batch), batch, 4, config.seconds)


def one_row(config: Config) -> Iterator[Finding]:
    """Each row of the batch alone. Their routes differ, so the figure is their mean, beside the slowest."""
    for name in (*BASIC, "penalties"):
        rows = Batch.of(WORKLOADS[name], config.shape).rows()
        steps = {FLOOR: floor_step(rows[0])} | {
            str(index): sample_step(row) for index, row in enumerate(rows)
        }
        floor, *own = (timing.rounds for timing in interleave(steps, config.seconds).values())
        beyond = 1e3 * (np.array(own) - floor)
        note = f"the slowest row {np.median(beyond, 1).max():.3g}"
        yield Finding(WORKLOADS[name].title, Spread.of(beyond.mean(0)), "ms over floor", 0.5, note)


def logprobs(config: Config) -> Iterator[Finding]:
    for name in BASIC:
        batch = Batch.of(WORKLOADS[name], config.shape)
        steps = {
            FLOOR: floor_step(batch),
            "plain": sample_step(batch),
            "top 5": sample_step(batch, max_logprobs=5),
        }
        floor, plain, listed = (timing.rounds for timing in interleave(steps, config.seconds).values())
        added = Spread.of((listed - plain) / floor)
        yield Finding(f"Top 5: {WORKLOADS[name].title}", added, "more floors", 5, milliseconds(listed, plain))


def state(config: Config) -> Iterator[Finding]:
    batch = Batch.of(WORKLOADS["penalties"], config.shape)
    sampler, whole = start(batch)
    _, moving = start(batch)
    token_ids = sampler.sample(whole, batch.logits, batch.bitmask).token_ids

    def update() -> None:
        nonlocal moving
        moving = jax.block_until_ready(sampler.update(moving, token_ids, donate=True))

    order = np.random.default_rng(0).permutation(config.rows).astype(np.int32)
    halves = [sampler.filter(whole, half) for half in np.array_split(order, 2)]
    yield in_floors("update, donated", Step(update), batch, 0.25, config.seconds)
    yield in_floors("filter", jax_step(sampler.filter, whole, order), batch, 2, config.seconds)
    yield in_floors("merge of two halves", jax_step(sampler.merge, *halves), batch, 2, config.seconds)

    # The lists that the limits size are the same at any width, so they drop out of the difference.
    narrow = config.shape._replace(width=config.width // 10)
    wide_bytes, narrow_bytes = (
        state_bytes(whole),
        state_bytes(start(Batch.of(WORKLOADS["penalties"], narrow))[1]),
    )
    per_column = (wide_bytes - narrow_bytes) / config.rows / (config.width - narrow.width)
    note = f"{wide_bytes / config.rows / 1024:.0f} KiB a row in all"
    yield Finding("Size of a row's column", Spread.of(per_column), "bytes", 3, note)


def admission(config: Config) -> Iterator[Finding]:
    """`init` and `write` of one request with a prompt of 512 tokens, in the time of all threads together."""
    sampler, state = start(Batch.of(WORKLOADS["greedy"], config.shape))
    prompt_ids, slot = [list(range(HISTORY[0]))], np.zeros(1, np.int32)

    def cpu_milliseconds(params: js.SamplingParams) -> float:
        nonlocal state
        began = time.process_time()
        for _ in range(ADMISSIONS):
            state = sampler.write(state, slot, sampler.init([params], prompt_ids), donate=True)
            jax.block_until_ready(state)
        return 1e3 * (time.process_time() - began) / ADMISSIONS

    cpu_milliseconds(GREEDY)  # It compiles.
    for title, params, target in [("A greedy request", GREEDY, 1), ("One with penalties", PENALIZED, None)]:
        yield Finding(title, Spread.of([cpu_milliseconds(params) for _ in range(9)]), "ms of CPU", target)


def drafts(config: Config) -> Iterator[Finding]:
    batch = Batch.of(WORKLOADS["penalties"], config.shape)
    sampler, state = start(batch)
    positions = NUM_DRAFTS + 1
    logits = logits_of("recorded", config.shape._replace(rows=config.rows * positions))
    logits = logits.reshape(config.rows, positions, config.width)
    bitmask = np.repeat(batch.bitmask[:, None], positions, axis=1)
    proposals = jax.nn.log_softmax(logits[:, :-1].astype(np.float32))
    draft_ids = proposals.argmax(-1)
    for name, draft_logprobs in {"": None, ", with their probabilities": proposals}.items():
        verify = jax_step(sampler.verify, state, logits, draft_ids, draft_logprobs, bitmask)
        yield _ratio(
            f"Verify {NUM_DRAFTS} drafts{name}", verify, sample_step(batch), "penalised steps", 6, config
        )


def rare_samplers(config: Config) -> Iterator[Finding]:
    """Unused, beside a sampler built without those that can be left out; then what each costs in use."""
    rare = (js.penalizers.RepeatPenalties,)
    common = [each for each in js.DEFAULT_PENALIZERS if not isinstance(each, rare)]
    for name in ("greedy", "top_k", "top_p"):
        batch = Batch.of(WORKLOADS[name], config.shape)
        lean = sample_step(batch, penalizers=common)
        yield _ratio(f"Unused: {WORKLOADS[name].title}", sample_step(batch), lean, "times", UNSEEN, config)
    in_use = {
        "min_p 0.05": WARM.replace(min_p=0.05),
        "top_n_sigma 1": WARM.replace(top_n_sigma=1),
        "typical_p 0.9": WARM.replace(typical_p=0.9),
        "XTC, top_p 0.95": TOP_P.replace(xtc_probability=0.5),
        "DRY, top_p 0.95": TOP_P.replace(dry_multiplier=0.8),
        "no_repeat_ngram_size 3, top_p 0.95": TOP_P.replace(no_repeat_ngram_size=3),
    }
    for title, params in in_use.items():
        batch = Batch.of(Workload(title, (params,), history=HISTORY), config.shape)
        yield in_floors(title, sample_step(batch), batch, None, config.seconds / 2)


def state_bytes(state: js.SamplerState) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(state))


def _ratio(name: str, step: Step, base: Step, unit: str, target: float, config: Config) -> Finding:
    own, other = (
        timing.rounds for timing in interleave({"own": step, "base": base}, config.seconds).values()
    )
    return Finding(name, Spread.of(own / other), unit, target, milliseconds(own, other))
