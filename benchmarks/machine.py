"""Where the benchmarks' results go, with a description of what they were measured on."""

from pathlib import Path

from jax_sampling._util.machine import describe, write_results

__all__ = ["RESULTS", "describe", "write_results"]

RESULTS = Path(__file__).parent / "results"
