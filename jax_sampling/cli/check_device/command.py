"""The command's flags and exit status. JAX is imported late, to keep --help quick."""

import math
from pathlib import Path
from typing import Annotated

import typer

from jax_sampling.cli.check_device import table
from jax_sampling.cli.messages import report

_FILE_START = b'{\n "command": "check-device"'


def check_device(
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON file.")] = Path(
        "check-device.json"
    ),
    rows: Annotated[
        int | None, typer.Option(help="Rows of logits; 32 if unset, or 16 on a CPU.", min=1, max=4096)
    ] = None,
    width: Annotated[int, typer.Option(help="The vocabulary's size.", min=256, max=2**20)] = 151_936,
    backend: Annotated[
        list[str] | None,
        typer.Option(help="Only this back end, even if it is meant for another platform. Repeatable."),
    ] = None,
    seconds: Annotated[float, typer.Option(help="Time each case for so long; 0 times nothing.", min=0)] = 2.0,
) -> int:
    """Check and time the back ends on the device that JAX finds.

    Each is held to a float64 reference and to the CPU's tokens. It needs no network and no model.
    """
    if not math.isfinite(seconds):
        raise typer.BadParameter(f"{seconds} is not a finite number.", param_hint="'--seconds'")
    _refuse_other_files(output)

    from jax_sampling._util import device_timing, machine
    from jax_sampling.cli.check_device import cases, devices
    from jax_sampling.cli.check_device.run import Run

    device_timing.enable_graph_profiling()
    device, cpu = devices.find()
    rows = rows or (16 if device.platform == "cpu" else 32)
    try:
        plans = devices.plan_backends(backend or (), device, width)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="'--backend'") from None
    results = {
        "command": "check-device",
        **machine.describe(),
        "runtime": devices.describe_runtime(device),
        "settings": {"rows": rows, "width": width, "seconds": seconds},
        "backends": {name: plan._asdict() for name, plan in plans.items()},
        "passed": None,
        "cases": [],
    }
    machine.write_results(output, results)  # A file that cannot be written stops the command here.
    print(table.heading(results), flush=True)

    run = Run(device, cpu, plans, rows, width, seconds)
    for number, case in enumerate(cases.CASES, start=1):
        report(f"{number} of {len(cases.CASES)}", f"{case.name}, {case.dtype}")
        results["cases"].append(run.case(case))
        if output.is_file():  # So that a driver that kills the process leaves what was found until then.
            machine.write_results(output, results)

    failures = table.failures(results["cases"])
    results["passed"] = not failures
    machine.write_results(output, results)
    print(table.body(results["cases"]))
    print(f"\n{'FAILED' if failures else 'Passed'}. The results are in {output}", flush=True)
    for failure in failures:
        report("error", failure)
    return int(bool(failures))


def _refuse_other_files(output: Path) -> None:
    if output.is_file():
        with output.open("rb") as file:
            if file.read(len(_FILE_START) + 1).replace(b"\r", b"")[: len(_FILE_START)] not in (
                b"",
                _FILE_START,
            ):
                raise typer.BadParameter(
                    f"{output} exists and is not from check-device; give another --output"
                )
