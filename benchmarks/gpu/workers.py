"""A process for each contender and row count: all compile in parallel, then each has the GPU to itself.

A crash, a CUDA error or a hang in one process is recorded in its results, and the others continue.
"""

import contextlib
import functools
import importlib
import multiprocessing
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu.contenders import Contender
from benchmarks.gpu.workloads import (
    Workload,
    compute_thresholds,
    count_invalid_tokens,
    load_pool,
    select_rows,
)

type Result = dict[str, Any]
"""For one variant on one workload: `DeviceTiming.summarize()` and `invalid_tokens`, or an `error`."""

TIMING_TIMEOUT_SECONDS = 60


class Job(NamedTuple):
    name: str
    contender: Contender
    row_count: int
    width: int
    workloads: Mapping[str, Workload]


def run_jobs(jobs: list[Job], compile_timeout_seconds: float) -> list[Result]:
    deadline = time.monotonic() + compile_timeout_seconds
    workers = [_Worker(job) for job in jobs]
    for job in jobs:  # While the workers compile.
        for workload in job.workloads.values():
            compute_thresholds(workload, job.width)
    for worker in workers:
        worker.receive_results(max(deadline - time.monotonic(), 0))
    return [result for worker in workers for result in worker.measure_results()]


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self._job = job
        self._results: list[Result] = []
        self._has_failed = False
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_job, args=(job, child_connection), daemon=True)
        self._process.start()
        child_connection.close()

    def receive_results(self, timeout_seconds: float) -> None:
        try:
            is_ready = self._connection.poll(timeout_seconds)
            message = self._connection.recv() if is_ready else "timed out"
        except (EOFError, ConnectionError):
            self._process.join()
            message = f"the process exited with code {self._process.exitcode}"
        if isinstance(message, str):
            self._results = [{"workload": name, "error": message} for name in self._job.workloads]
            self._has_failed = True
            self._stop_process()
        else:
            self._results = message

    def measure_results(self) -> list[Result]:
        job = self._job
        if not self._has_failed:
            with contextlib.suppress(ConnectionError):  # `receive_results` reports the exit code.
                self._connection.send("measure")
            self.receive_results(TIMING_TIMEOUT_SECONDS)
            self._stop_process()
        for result in self._results:
            if (token_ids := result.pop("token_ids", None)) is not None:
                workload = job.workloads[result["workload"]]
                result["invalid_tokens"] = count_invalid_tokens(workload, job.width, token_ids)
        return [{"contender": job.name, "rows": job.row_count, **result} for result in self._results]

    def _stop_process(self) -> None:
        self._process.kill()
        self._process.join()


def _serve_job(job: Job, connection: Connection) -> None:
    """Sends its results twice, before and after timing, or else an error message."""
    try:
        start = time.monotonic()
        module = importlib.import_module(job.contender.module)
        results, calls = _compile_variants(job, module)
        print(f"{job.name}, {job.row_count} rows: compiled in {time.monotonic() - start:.0f} s", flush=True)
        connection.send(results)
        connection.recv()
        for index, timing in (module.framework.time_calls(calls) if calls else {}).items():
            results[index] |= timing.summarize()
        connection.send(results)
    except Exception as error:
        connection.send(_describe_error(error))


def _compile_variants(job: Job, module: Any) -> tuple[list[Result], dict[int, list[Any]]]:
    """Runs every call once. The calls' keys are indices into the results."""

    @functools.cache
    def upload_batches(source: Any) -> list[Any]:
        return module.framework.upload_batches(load_pool(source, job.width), select_rows(job.row_count))

    results: list[Result] = []
    calls = {}
    for name, workload in job.workloads.items():
        variants = module.build_variants(workload.params, job.row_count, job.width, **job.contender.options)
        for variant, sample in variants.items():
            result: Result = {"workload": name, "variant": variant}
            try:
                variant_calls = module.framework.bind_calls(sample, upload_batches(workload.source))
                result["token_ids"] = np.array([call().tolist() for call in variant_calls])
                calls[len(results)] = variant_calls
            except Exception as error:
                result["error"] = _describe_error(error)
            results.append(result)
    return results, calls


def _describe_error(error: Exception) -> str:
    traceback.print_exception(error, limit=-4)
    return f"{type(error).__name__}: {error!s:.500}"
