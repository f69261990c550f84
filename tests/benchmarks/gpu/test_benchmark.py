"""The GPU benchmark's workers, checks and report, without a GPU."""

import os

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from benchmarks import machine
from benchmarks.gpu import library, report
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.contenders import CONTENDERS, Contender
from benchmarks.gpu.workers import Job, run_jobs
from benchmarks.gpu.workloads import WORKLOADS, count_invalid_tokens, load_pool, select_rows

WIDTH = 2048
SYNTHETIC = {name: workload._replace(source="synthetic") for name, workload in WORKLOADS.items()}


def create_job(name, **options):
    contender = Contender("tests.benchmarks.gpu.simulated_contender", options)
    return Job(name, contender, 2, WIDTH, {"top_k": SYNTHETIC["top_k"]})


@pytest.fixture(scope="module")
def results():
    jobs = [
        create_job("pallas_gpu", duration_ns=2000),
        create_job("flashinfer", fault="crash"),
        create_job("vllm", fault="variants"),
    ]
    results = run_jobs(jobs, compile_timeout_seconds=300)
    report.add_peer_ratios(results)
    return results


def test_the_ratio_is_to_the_fastest_valid_variant_of_a_peer(results):
    header, row = (" ".join(line.split()) for line in report.format_table(results).splitlines()[:2])
    assert header == "Workload Rows pallas_gpu flashinfer vllm"
    assert row == "top_k 2 2.0 [1] 0.50x FAILED 4.0 [1]"


def test_each_failure_is_reported(results):
    assert report.list_failures(results) == [
        "flashinfer (top_k, 2 rows): the process exited with code 7",
        "vllm (top_k, 2 rows, wrong): 40 tokens are outside the support",
        "vllm (top_k, 2 rows, raises): ZeroDivisionError: division by zero",
    ]


def test_a_worker_that_hangs_times_out():
    (result,) = run_jobs([create_job("vllm", fault="hang")], compile_timeout_seconds=0.1)
    assert result["error"] == "timed out"


def test_the_plot_is_written_beside_the_results(results, tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks.gpu.plot import write_plot

    document = {"hardware": "H100", "settings": {"width": WIDTH, "source": "synthetic"}, "results": results}
    machine.write_results(tmp_path / "gpu.json", document)
    assert write_plot(tmp_path / "gpu.json").read_bytes().startswith(b"\x89PNG")


def test_tokens_are_valid_down_to_a_tie_with_the_kth_logit():
    workload = SYNTHETIC["top_k_1000"]
    logits = load_pool("synthetic", WIDTH)[select_rows(3)].astype(np.float32)
    kth_logits = np.sort(logits)[..., -1000, None]
    tied_ids = (logits == kth_logits).argmax(-1)
    next_ids = np.where(logits < kth_logits, logits, -np.inf).argmax(-1)
    assert count_invalid_tokens(workload, WIDTH, tied_ids) == 0
    for invalid_ids in (next_ids, tied_ids - WIDTH, tied_ids + WIDTH):
        assert count_invalid_tokens(workload, WIDTH, invalid_ids) == tied_ids.size


def test_the_librarys_tokens_are_valid_for_every_workload():
    batches = library.framework.upload_batches(load_pool("synthetic", WIDTH), select_rows(2))
    for workload in SYNTHETIC.values():
        (sample,) = library.build_variants(
            workload.params, 2, WIDTH, **CONTENDERS["accelerator"].options
        ).values()
        token_ids = np.array([call() for call in library.framework.bind_calls(sample, batches)])
        assert count_invalid_tokens(workload, WIDTH, token_ids) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rows", "1,0"], "--rows takes"),
        (["--contenders", "tpu"], "--contenders takes"),
        (["--workloads", "beams"], "--workloads takes"),
        ([], "needs an NVIDIA GPU"),
    ],
)
def test_invalid_flags_and_a_missing_gpu_are_reported(flags, message):
    app = typer.Typer()
    app.command()(main)
    restored = {name: os.environ.get(name) for name in ("XLA_FLAGS", "XLA_PYTHON_CLIENT_PREALLOCATE")}
    outcome = CliRunner().invoke(app, flags, env={**restored, "NO_COLOR": "1"})
    assert outcome.exit_code != 0
    assert message in outcome.output
