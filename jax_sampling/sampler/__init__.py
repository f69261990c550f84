"""The stateful sampler: its public methods, its state, and the jitted programs between them."""

from jax_sampling.ops.draw.status import Status
from jax_sampling.sampler.sampler import Sampler
from jax_sampling.sampler.state import SamplerOutput, SamplerState

__all__ = ["Sampler", "SamplerOutput", "SamplerState", "Status"]
