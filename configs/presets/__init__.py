"""Sampling presets, installed as `jax_sampling.presets`."""
