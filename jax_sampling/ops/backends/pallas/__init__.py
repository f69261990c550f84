"""The back ends that run the whole draw in Pallas kernels. docs/kernels.md has the method."""
