"""Llama-family decoders in plain JAX, loaded from Hugging Face checkpoints."""

from jax_sampling_models.loading import load
from jax_sampling_models.model import Model
from jax_sampling_models.row_cache import RowCache
from jax_sampling_models.tokenizer import Tokenizer
from jax_sampling_models.transformer import Transformer

__all__ = ["Model", "RowCache", "Tokenizer", "Transformer", "load"]
