"""Reads tensors from safetensors files, whole or in shards, and checks them against the config."""

from pathlib import Path, PurePath
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from jax_sampling_models.files import Checkpoint, first_line

_INDEX = "model.safetensors.index.json"
_WHOLE = "model.safetensors"
_FLOAT_TYPES = ("F32", "BF16", "F16", "F64")


class Weights:
    """A checkpoint's tensors, each of which must be taken exactly once."""

    def __init__(self, checkpoint: Checkpoint, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._unread: dict[str, tuple[Path, Any]] = {}
        for name in _file_names(checkpoint):
            path = checkpoint.path(name)
            try:
                file = safe_open(path, framework="numpy")
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or is not safetensors: {first_line(error)}") from None
            self._unread |= dict.fromkeys(file.keys(), (path, file))

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> np.ndarray:
        """The tensor of that name, as it is stored."""
        if name not in self._unread:
            raise ValueError(f"the weights lack {name}, which config.json calls for")
        path, file = self._unread.pop(name)
        header = file.get_slice(name)
        if header.get_dtype() not in _FLOAT_TYPES:
            raise ValueError(
                f"{path}: {name} is {header.get_dtype()}; supported are {', '.join(_FLOAT_TYPES)}"
            )
        if tuple(header.get_shape()) != shape:
            raise ValueError(
                f"{path}: {name} has shape {tuple(header.get_shape())}, but config.json calls for {shape}"
            )
        return file.get_tensor(name)

    def check_all_taken(self) -> None:
        """A tensor left over means that the checkpoint computes something that this model would not."""
        for name, (path, _) in self._unread.items():
            if not name.endswith("rotary_emb.inv_freq"):  # Old checkpoints store what the config implies.
                raise ValueError(f"{path} holds {name}, for which config.json has no place")


def _file_names(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.has(_WHOLE) or not checkpoint.has(_INDEX):
        return [_WHOLE]
    weight_map = checkpoint.read_json(_INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{checkpoint.folder / _INDEX} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or PurePath(name).name != name:
            raise ValueError(f"{checkpoint.folder / _INDEX} must name files beside it, not {name!r}")
    return sorted(set(weight_map.values()))
