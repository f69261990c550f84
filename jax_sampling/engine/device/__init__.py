"""The engine's work on the device: the model's calls, the sampler's state and the draw."""
