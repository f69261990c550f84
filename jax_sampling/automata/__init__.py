"""Constraints as arrays, for decoding that never leaves the device."""

from jax_sampling.automata.automaton import Automaton
from jax_sampling.automata.capacity import Capacity

__all__ = ["Automaton", "Capacity"]
