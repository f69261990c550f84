"""Warnings about what a chat leaves out."""

import inspect
import warnings


def warn(message: str) -> None:
    """Points at the caller's own line, however many of an engine's frames lie between."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("jax_sampling"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
