"""Times the contenders, prints a table, and writes a JSON file and a plot."""

import contextlib
import os
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Annotated

import jax
import typer

from benchmarks import machine
from benchmarks.gpu import report
from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.workers import Job, run_jobs
from benchmarks.gpu.workloads import WORKLOADS, load_pool
from jax_sampling._util.device_timing import enable_graph_profiling
from jax_sampling.cli.check_device.devices import describe_runtime


def main(
    contenders: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(CONTENDERS),
    workloads: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(WORKLOADS),
    rows: Annotated[str, typer.Option(help="Comma-separated row counts.")] = "1,32,256",
    width: Annotated[int, typer.Option(min=2048, help="The vocabulary's size.")] = 151_936,
    synthetic: Annotated[
        bool, typer.Option("--synthetic", help="Synthetic logits, which need no model.")
    ] = False,
    compile_timeout: Annotated[float, typer.Option(min=0, help="In seconds, for all contenders.")] = 3600,
    output_directory: Annotated[Path, typer.Option(help="For gpu.json and gpu.png.")] = machine.RESULTS,
) -> None:
    """Times one sampling step on an NVIDIA GPU, beside vLLM and FlashInfer where they are installed.

    Exits with 1 if a contender failed, or sampled a token outside the support.
    """
    contender_names = _parse_names("--contenders", contenders, CONTENDERS)
    selected = {name: WORKLOADS[name] for name in _parse_names("--workloads", workloads, WORKLOADS)}
    row_counts = _parse_row_counts(rows)
    if synthetic:
        selected |= {
            name: workload._replace(source="synthetic")
            for name, workload in selected.items()
            if workload.source == "recorded"
        }

    # The workers inherit these. A stack's sampler is in its step's CUDA graph, however few its kernels.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_graph_min_graph_size=1")
    enable_graph_profiling()
    if (platform := jax.default_backend()) != "gpu":
        raise SystemExit(f"This benchmark needs an NVIDIA GPU, but JAX's platform is {platform!r}.")

    document = machine.describe() | {
        "runtime": describe_runtime(jax.local_devices()[0]),
        "settings": {"width": width, "source": "synthetic" if synthetic else "recorded"},
    }
    for name in ("torch", "triton", *filter(None, (peer.distribution for peer in CONTENDERS.values()))):
        with contextlib.suppress(metadata.PackageNotFoundError):
            document["versions"][name] = metadata.version(name)
    jobs = []
    for name in contender_names:
        if (package := CONTENDERS[name].distribution) and package not in document["versions"]:
            print(f"Skipping {name}: {package} is not installed.")
        else:
            jobs += [Job(name, CONTENDERS[name], row_count, width, selected) for row_count in row_counts]
    for workload in selected.values():
        load_pool(workload.source, width)  # Records the logits once, before the workers read them.

    results = run_jobs(jobs, compile_timeout)
    if not results:
        raise SystemExit(f"None of --contenders {contenders} can run --workloads {workloads}.")
    report.add_peer_ratios(results)
    results_path = output_directory / "gpu.json"
    machine.write_results(results_path, document | {"results": results})
    failures = report.list_failures(results)
    print(
        f"\n{document['hardware']}, JAX {jax.__version__}", report.format_table(results), *failures, sep="\n"
    )

    from benchmarks.gpu.plot import write_plot  # Only the plot needs matplotlib.

    print(f"Wrote {results_path} and {write_plot(results_path)}")
    raise typer.Exit(int(bool(failures)))


def _parse_names(flag: str, text: str, choices: Collection[str]) -> list[str]:
    names = list(dict.fromkeys(text.split(",")))
    if unknown := [name for name in names if name not in choices]:
        raise typer.BadParameter(f"{flag} takes {', '.join(choices)}, got {unknown[0]!r}")
    return names


def _parse_row_counts(text: str) -> list[int]:
    counts = text.split(",")
    if not all(count.isdecimal() and int(count) > 0 for count in counts):
        raise typer.BadParameter(f"--rows takes comma-separated positive integers, got {text!r}")
    return sorted(set(map(int, counts)))


if __name__ == "__main__":
    typer.run(main)
