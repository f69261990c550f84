"""Runs the sections that are asked for, prints each figure as it comes, and writes the results."""

import dataclasses
from pathlib import Path
from typing import Annotated

import jax
import typer

from benchmarks import machine
from benchmarks.peers import load_peers
from benchmarks.sampling import cliffs, comparison, compiling, report, scaling, targets
from benchmarks.sampling.config import read_config

OWN_SECTIONS = {
    "compile": compiling.compiling,
    "workloads": targets.workloads,
    "one-row": targets.one_row,
    "logprobs": targets.logprobs,
    "state": targets.state,
    "admission": targets.admission,
    "drafts": targets.drafts,
    "rare": targets.rare_samplers,
    "cliffs": cliffs.cliffs,
    "scaling": scaling.scaling,
}
PEER_SECTIONS = {"peers": comparison.peers, "sweep": comparison.sweep}
SECTIONS = [*OWN_SECTIONS, *PEER_SECTIONS]


def main(
    config_path: Annotated[
        Path | None, typer.Option("--config", help="By default, the one for JAX's device.")
    ] = None,
    only: Annotated[str | None, typer.Option(help=f"Sections, with commas: {', '.join(SECTIONS)}.")] = None,
    peers: Annotated[bool, typer.Option("--peers", help="Add the sections peers and sweep.")] = False,
    seconds: Annotated[float | None, typer.Option(min=0, help="The time budget of each figure.")] = None,
    output: Annotated[Path | None, typer.Option(help="The JSON file. Plots go beside it.")] = None,
) -> None:
    """Times one sampling step, in floors (reads of the logits) against its targets, and beside the peers."""
    chosen = {*(only.split(",") if only else OWN_SECTIONS), *(PEER_SECTIONS if peers else ())}
    try:
        if unknown := chosen - set(SECTIONS):
            raise ValueError(f"--only takes {', '.join(SECTIONS)}, got {', '.join(sorted(unknown))}")
        config = read_config(config_path)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    if seconds is not None:
        config = dataclasses.replace(config, seconds=seconds)
    jax.config.update("jax_enable_compilation_cache", False)  # Compile times are measured too.

    sections: dict[str, list[dict]] = {name: [] for name in SECTIONS if name in chosen}
    results = {**machine.describe(), "config": vars(config), "sections": sections}
    print(f"{results['hardware']}, JAX {jax.__version__}. Medians, with quartiles in brackets.")
    print(f"{config.rows} rows of {config.width:,} {config.dtype} logits.")

    missed = []
    for name in filter(OWN_SECTIONS.__contains__, sections):
        print(f"\n{name}")
        for finding in OWN_SECTIONS[name](config):
            finding = finding if config.has_targets else dataclasses.replace(finding, target=None)
            print(report.finding_line(finding), flush=True)
            sections[name].append(report.as_json(finding))
            missed += [name] * finding.missed

    compared = list(filter(PEER_SECTIONS.__contains__, sections))
    loaded = load_peers(config.peers if compared else ())
    results["versions"] |= {name: peer.version for name, peer in loaded.items()}
    for name in compared:
        print(f"\n{name}")
        for cells in PEER_SECTIONS[name](config, loaded):
            print(report.cell_lines(cells), flush=True)
            sections[name] += map(report.as_json, cells)

    output = output or machine.RESULTS / f"sampling-{config.platform}-jax{jax.__version__}.json"
    machine.write_results(output, results)
    print(f"\nWrote {output}")
    if compared:
        from benchmarks.sampling import plots  # Only plots need matplotlib.

        print(*(f"Wrote {path}" for path in plots.draw(output)), sep="\n")
    if missed:
        print(f"Targets missed: {len(missed)}, in {', '.join(dict.fromkeys(missed))}")


if __name__ == "__main__":
    typer.run(main)
