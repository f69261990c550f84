"""Kernels for NVIDIA GPUs from Hopper on, in Mosaic GPU."""
