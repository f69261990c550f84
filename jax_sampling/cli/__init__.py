"""The `jax-sampling` command."""

from jax_sampling.cli.app import main

__all__ = ["main"]
