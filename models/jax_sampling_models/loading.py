"""Puts a model together from a checkpoint's files."""

import os
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_sampling_models.config import Config
from jax_sampling_models.files import Checkpoint
from jax_sampling_models.model import Model
from jax_sampling_models.tokenizer import Tokenizer
from jax_sampling_models.weights import Weights

_DTYPES = ("float32", "bfloat16", "float16")


def load(
    name_or_folder: str | os.PathLike[str], dtype: DTypeLike = "float32", revision: str | None = None
) -> Model:
    """Loads a Llama, SmolLM2, Qwen2 or Qwen3 checkpoint, for `jax_sampling.Engine` or a loop of your own.

    None of its files is run as code. A model from the hub is downloaded on first use.

    >>> model = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> model.vocab_size, model.tokenizer.decode(model.tokenizer.encode("Hello"))
    (49152, 'Hello')

    Args:
        name_or_folder: A folder, or else a model's name on the Hugging Face hub.
        dtype: The precision of the matrices and the cache: "float32", "bfloat16" or "float16".
        revision: A branch, tag or commit on the hub.

    Raises:
        OSError: The model or one of its files cannot be found or fetched.
        ValueError: The model is not supported, or its files are damaged or disagree.
    """
    weight_dtype = _parse_dtype(dtype)
    checkpoint = Checkpoint.find(name_or_folder, revision)
    fields = checkpoint.read_json("config.json")
    config = Config.parse(fields)
    tokenizer = Tokenizer(checkpoint)
    vocab_size = len(tokenizer.token_bytes)
    if vocab_size > config.num_embeddings:
        raise ValueError(
            f"the tokenizer has {vocab_size} tokens, but config.json has vocab_size {config.num_embeddings}"
        )
    generation_config = checkpoint.read_json("generation_config.json", required=False)
    eos_token_ids = _eos_token_ids(generation_config, fields, vocab_size)
    # A chat model's configs often keep the base model's EOS, while its turns end with the tokenizer's.
    if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in eos_token_ids:
        eos_token_ids += (tokenizer.eos_token_id,)
    return Model(config, Weights(checkpoint, weight_dtype), tokenizer, eos_token_ids, generation_config)


def _parse_dtype(dtype: DTypeLike) -> np.dtype:
    for name in _DTYPES:
        if dtype == name or dtype in (getattr(jnp, name), jnp.dtype(name).type):
            return jnp.dtype(name)
    raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")


def _eos_token_ids(
    generation_config: Mapping[str, Any], fields: Mapping[str, Any], vocab_size: int
) -> tuple[int, ...]:
    for file, content in (("generation_config.json", generation_config), ("config.json", fields)):
        value = content.get("eos_token_id")
        if value is None:
            continue
        ids = value if isinstance(value, list) else [value]
        ids = [int(each) if isinstance(each, float) and each.is_integer() else each for each in ids]
        if not all(type(token_id) is int and 0 <= token_id < vocab_size for token_id in ids):
            raise ValueError(f"{file}: eos_token_id must be ids from 0 to {vocab_size - 1}, not {value!r}")
        return tuple(dict.fromkeys(ids))
    return ()
