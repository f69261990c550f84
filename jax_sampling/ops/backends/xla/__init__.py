"""The back end of TPUs, GPUs and split vocabularies, in plain JAX."""
