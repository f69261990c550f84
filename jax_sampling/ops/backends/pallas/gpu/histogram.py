"""A histogram in shared memory, with one bin for each thread of the CTA."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from jax_sampling.ops.backends.pallas.gpu.simt import instructions as simt
from jax_sampling.ops.backends.pallas.gpu.simt.collectives import INT32_MAX, Cta
from jax_sampling.ops.backends.pallas.kernel.task import Ref

_FIELDS: list[tuple[simt.Operator, int]] = [
    ("add", 0),
    ("add", 0),
    ("add", 0),
    ("min", INT32_MAX),
    ("max", -INT32_MAX),
]
"""A bin has three sums, a minimum and a maximum. These are their operators and initial values."""


@dataclasses.dataclass(frozen=True)
class Histogram:
    cta: Cta
    bins: Ref

    @staticmethod
    def get_type(thread_count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(_FIELDS), thread_count), jnp.int32)

    def clear(self, field_count: int = len(_FIELDS)) -> None:
        """A barrier must follow before the next `add`."""
        for field, (_, initial_value) in enumerate(_FIELDS[:field_count]):
            simt.store(self.bins, (field, self.cta.thread), initial_value)

    def add(self, bin_index: Int32[Array, ""], values: Sequence[Array | int], first_field: int = 0) -> None:
        for field, value in enumerate(values, first_field):
            simt.update_atomically(_FIELDS[field][0], self.bins, (field, bin_index), value)

    def wait_and_pop_bin(self, field_count: int = len(_FIELDS)) -> list[Int32[Array, ""]]:
        """Waits for every thread's `add`. Returns the first fields of this thread's bin, and clears them."""
        simt.synchronize_threads()
        values = [simt.load(self.bins, (field, self.cta.thread)) for field in range(field_count)]
        self.clear(field_count)
        return values
