"""The benchmark of one sampling step: `python -m benchmarks.sampling --help`."""
