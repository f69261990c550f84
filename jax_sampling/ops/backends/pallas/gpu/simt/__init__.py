"""Kernels written as the scalar program of one thread, and an interpreter that checks them on a CPU."""
