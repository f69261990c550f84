"""The entry point, which turns every mistake into one line and an exit status."""

import sys
from collections.abc import Sequence

import typer

from jax_sampling._util.advice import advised_by
from jax_sampling.cli.advice import CommandLineAdviser
from jax_sampling.cli.batch import batch
from jax_sampling.cli.check_device.command import check_device
from jax_sampling.cli.generate import generate
from jax_sampling.cli.messages import report, report_crash, reporting_warnings
from jax_sampling.cli.options import flatten_groups
from jax_sampling.cli.session import is_out_of_device_memory

# Plain help, since Rich's tables cut long flags short at 80 columns.
app = typer.Typer(
    help="Generate text with exact, fast sampling in JAX.", add_completion=False, rich_markup_mode=None
)
app.command()(flatten_groups(generate))
app.command()(flatten_groups(batch))
app.command()(check_device)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `jax-sampling` command on these arguments, or on `sys.argv`, and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    command = typer.main.get_command(app)
    try:
        with reporting_warnings(), advised_by(CommandLineAdviser()):
            return command.main(arguments or ["--help"], "jax-sampling", standalone_mode=False) or 0
    except typer.TyperException as error:
        report("error", error.format_message())
        return 2
    except (ValueError, TypeError, OSError, MemoryError) as error:
        report("error", error)
        return 1
    except Exception as error:
        if is_out_of_device_memory(error):
            report("error", f"out of memory; lower --max-batch-size or --max-length ({error})")
        else:
            report_crash(error)
        return 1
