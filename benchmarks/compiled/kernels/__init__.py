"""What goes on inside the Pallas kernels, which the text of an XLA program does not show."""
