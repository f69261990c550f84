"""Device time of one sampling step on an NVIDIA GPU, beside vLLM's and FlashInfer's samplers."""
