"""Compiles the sampler for accelerators that are not there, and reads the programs. See `compiled.mk`."""
