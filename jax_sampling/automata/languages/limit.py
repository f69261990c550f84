"""Limit: bounds the size of one grammar and the work on it, so that refusal is quick."""

from jax_sampling.automata.languages.expressions import Branch

_STEPS_PER_STATE = 60


class TooLargeError(ValueError):
    """Whoever knows what is being compiled adds how to make that smaller."""


class Limit:
    """`max_states` bounds each automaton on the way, and in proportion the work on all of them."""

    def __init__(self, max_states: int) -> None:
        self.max_states, self._steps_left = max_states, max(max_states, 1_000) * _STEPS_PER_STATE
        self.classes: dict[str, Branch] = {}
        """The classes of characters that have been paid for."""
        self._probes_left = max(max_states, 10_000) // 2

    def spend(self, steps: int, num_states: int = 0) -> None:
        self._steps_left -= steps
        if self._steps_left < 0 or num_states > self.max_states:
            raise TooLargeError(f"it is too large for max_states={self.max_states}")

    def spend_probes(self, count: int) -> None:
        """Counted apart, since one wide class has few states but takes as long as thousands of them."""
        self._probes_left -= count
        if self._probes_left < 0:
            raise ValueError(
                f"it has too many distinct classes of characters for max_states={self.max_states}; "
                "raise that, or use fewer classes, above all wide ones such as [^x]"
            )
