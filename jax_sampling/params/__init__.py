"""What a request asks for, as plain data. Nothing here loads JAX."""

from jax_sampling.params.sampling_params import FIELD_NAMES as FIELD_NAMES
from jax_sampling.params.sampling_params import HOST_FIELDS as HOST_FIELDS
from jax_sampling.params.sampling_params import OutputKind as OutputKind
from jax_sampling.params.sampling_params import SamplingParams as SamplingParams
from jax_sampling.params.structured_outputs import StructuredOutputsParams as StructuredOutputsParams
