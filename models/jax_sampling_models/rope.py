"""Rotary position embeddings, and the scalings that stretch them over longer texts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jax_sampling_models.fields import count, flag, positive

_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")

type Rotation = tuple[Float[Array, "tokens 1 half"], Float[Array, "tokens 1 half"]]


@dataclass(frozen=True)
class Rope:
    """The angle by which each pair of a head's features turns for each position."""

    frequencies: tuple[float, ...]
    max_length: int
    magnitude: float = 1.0

    @classmethod
    def parse(cls, fields: Mapping[str, Any], head_size: int, max_length: int) -> "Rope":
        """Reads either form of config.json: `rope_theta` with `rope_scaling`, or `rope_parameters`."""
        if head_size % 2:
            raise ValueError(f"config.json: head_dim must be even, not {head_size}")
        parameters = _parameters(fields)
        theta = positive(parameters, "rope_theta", 10_000.0)
        frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
        kind = parameters.get("rope_type") or parameters.get("type") or "default"
        if kind not in _TYPES:
            raise ValueError(
                f"config.json: rope_type={kind!r} is not supported; supported are {', '.join(_TYPES)}"
            )
        # Dynamic scaling begins only beyond max_position_embeddings, where this model stops.
        if kind in ("default", "dynamic"):
            return cls(tuple(frequencies), max_length)
        if kind == "linear":
            return cls(tuple(frequencies / positive(parameters, "factor")), max_length)

        trained_length = count(parameters, "original_max_position_embeddings", max_length)
        if kind == "llama3":
            kept = _llama3_kept(parameters, frequencies, trained_length)
            return cls(_stretch(frequencies, positive(parameters, "factor"), kept), max_length)
        factor = positive(parameters, "factor", max_length / trained_length)
        kept = _yarn_kept(parameters, theta, head_size, trained_length)
        max_length = max(max_length, int(trained_length * factor))
        return cls(_stretch(frequencies, factor, kept), max_length, _yarn_magnitude(parameters, factor))

    def rotation(self, positions: Int[Array, " tokens"]) -> Rotation:
        """The cosines and sines for `rotate`."""
        angles = positions[:, None, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude


def rotate(x: Float[Array, "tokens heads size"], rotation: Rotation) -> Float[Array, "tokens heads size"]:
    """Turns each pair of features (i, i + size / 2)."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _parameters(fields: Mapping[str, Any]) -> dict[str, Any]:
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    nested = fields.get(name) or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise ValueError(f"config.json: {name} must be one flat object for all layers, not {nested!r}")
    parameters = {key: fields.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if isinstance(fields.get("rope_parameters"), dict) and parameters["rope_theta"] is None:
        # Model cards say to add rope_scaling by hand, also to a file that keeps its theta in the newer form.
        parameters["rope_theta"] = fields["rope_parameters"].get("rope_theta")
    parameters |= nested
    if (trained_length := fields.get("original_max_position_embeddings")) is not None:
        # Unlike the others, this one wins at the top level, as in transformers.
        parameters["original_max_position_embeddings"] = trained_length
    if (fraction := positive(parameters, "partial_rotary_factor", 1.0)) != 1:
        raise ValueError(f"config.json: partial_rotary_factor={fraction} is not supported; only 1 is")
    return parameters


def _stretch(frequencies: np.ndarray, factor: float, kept: np.ndarray) -> tuple[float, ...]:
    """Blends each frequency between itself (`kept` = 1) and itself slowed by `factor` (`kept` = 0)."""
    return tuple(frequencies * (kept + (1 - kept) / factor))


def _llama3_kept(parameters: Mapping[str, Any], frequencies: np.ndarray, trained_length: int) -> np.ndarray:
    low, high = positive(parameters, "low_freq_factor"), positive(parameters, "high_freq_factor")
    if high <= low:
        raise ValueError(f"config.json: high_freq_factor ({high}) must exceed low_freq_factor ({low})")
    turns = trained_length * frequencies / (2 * math.pi)
    return np.clip((turns - low) / (high - low), 0, 1)


def _yarn_kept(
    parameters: Mapping[str, Any], theta: float, head_size: int, trained_length: int
) -> np.ndarray:
    def pair_that_makes(turns: float) -> float:
        return head_size / 2 * math.log(trained_length / (2 * math.pi * turns), theta)

    first = pair_that_makes(positive(parameters, "beta_fast", 32.0))
    last = pair_that_makes(positive(parameters, "beta_slow", 1.0))
    if flag(parameters, "truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - np.clip((np.arange(head_size // 2) - first) / (last - first or 0.001), 0, 1)


def _yarn_magnitude(parameters: Mapping[str, Any], factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    default = magnitude(1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        default = magnitude(positive(parameters, "mscale")) / magnitude(
            positive(parameters, "mscale_all_dim")
        )
    return positive(parameters, "attention_factor", default)
