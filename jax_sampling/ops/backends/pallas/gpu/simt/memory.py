"""The interpreter's memories, which raise on accesses whose result a GPU leaves undefined.

Values have the axes `[CTAs, warps, lanes]`. An axis has size 1 where they are equal along it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

type Values = Shaped[np.ndarray, "..."]

_THREAD_BITS = 11
_SEVERAL_THREADS = 2**_THREAD_BITS - 1

OPERATORS = {"add": np.add, "min": np.minimum, "max": np.maximum}


class KernelError(RuntimeError):
    """An interpreted kernel did something that would hang a GPU, or give an undefined result there."""


class ActiveThreads(NamedTuple):
    """The threads that execute an instruction."""

    ctas: Int[np.ndarray, "ctas 1 1"]
    """Indices among the CTAs that are interpreted together."""

    mask: Bool[np.ndarray, "#ctas #warps #lanes"]
    indices: Int[np.ndarray, "1 warps lanes"]


class Access:
    """The accesses of one instruction, as flat arrays over the threads that take part."""

    def __init__(
        self, threads: ActiveThreads, indices: Sequence[Values], value: Values | None = None
    ) -> None:
        """A load whose address is equal in several threads is one access. Writes are one for each thread."""
        operands = threads.ctas, threads.mask, *indices, *([] if value is None else [threads.indices])
        self.shape = np.broadcast_shapes(*(each.shape for each in operands))
        self._mask = None if threads.mask.all() else np.broadcast_to(threads.mask, self.shape)
        self.ctas, self.indices = self._flatten(threads.ctas), [self._flatten(each) for each in indices]
        self.values = None if value is None else self._flatten(value)
        is_per_thread = self.shape[1:] == threads.indices.shape[1:]
        self.threads = self._flatten(threads.indices) if is_per_thread else _SEVERAL_THREADS

    def unflatten(self, values: Values) -> Values:
        if self._mask is None:
            return values.reshape(self.shape)
        result = np.zeros(self.shape, values.dtype)
        result[self._mask] = values
        return result

    def _flatten(self, values: Values) -> Values:
        values = np.broadcast_to(values, self.shape)
        return values.ravel() if self._mask is None else values[self._mask]


class Memory:
    """An array in global memory. Inputs are read-only. Outputs are write-only, once for each element."""

    def __init__(self, name: str, array: Values, is_input: bool, needs_wait: bool = False) -> None:
        """With `needs_wait`, an access before `wait_for_previous_kernel` is a race."""
        self.needs_wait = needs_wait
        self.name, self.shape, self.data = name, array.shape, array.reshape(-1)
        self.is_initialized = None if is_input else np.zeros(self.data.size, bool)

    def compute_addresses(self, access: Access, length: int = 1) -> Int[np.ndarray, " accesses"]:
        """Returns offsets into `data`, after checking the bounds of each axis and the alignment."""
        addresses = np.zeros(len(access.ctas), np.intp)
        for axis, (index, size) in enumerate(zip(access.indices, self.shape, strict=True)):
            max_index = size - (length if axis == len(self.shape) - 1 else 1)
            if (is_outside := (index < 0) | (index > max_index)).any():
                raise KernelError(
                    f"out-of-bounds access to {self.name} of shape {self.shape}: "
                    f"index {index[is_outside][0]} on axis {axis}, with vector length {length}"
                )
            addresses = addresses * size + index
        if (is_misaligned := addresses & (length - 1) != 0).any():
            raise KernelError(
                f"misaligned access to {self.name}: offset {addresses[is_misaligned][0]} is not a multiple "
                f"of the vector length {length}"
            )
        return addresses

    def load(self, access: Access, addresses: Values) -> Values:
        if self.is_initialized is not None:
            raise KernelError(f"load from the output {self.name}, which other CTAs may be storing to")
        return self.data[addresses]

    def store(self, access: Access, addresses: Values) -> None:
        if self.is_initialized is None:
            raise KernelError(f"store to the input {self.name}")
        if self.is_initialized[addresses].any() or len(np.unique(addresses)) < len(addresses):
            raise KernelError(f"race on {self.name}: an element of an output is stored twice")
        self.data[addresses], self.is_initialized[addresses] = access.values, True


class SharedMemory(Memory):
    """An array in the shared memory of each CTA.

    Two threads race if they access one element between the same two barriers, unless both load it or both
    apply the same atomic operator.
    """

    def __init__(self, name: str, array: Values, barrier_counts: Int[np.ndarray, " ctas"]) -> None:
        """`array` has a leading axis of CTAs. The interpreter updates `barrier_counts` in place."""
        super().__init__(name, array, is_input=False)
        self.shape, self._size, self._barrier_counts = array.shape[1:], array[0].size, barrier_counts
        self._last_accesses: dict[str, Values] = {}
        """For each kind of access and each element: the barrier interval in the high bits, and the thread."""

    def compute_addresses(self, access: Access, length: int = 1) -> Int[np.ndarray, " accesses"]:
        return super().compute_addresses(access, length) + access.ctas * self._size

    def load(self, access: Access, addresses: Values) -> Values:
        self._record_access("load", access, addresses)
        self._check_initialized(addresses)
        return self.data[addresses]

    def store(self, access: Access, addresses: Values) -> None:
        assert self.is_initialized is not None
        self._record_access("store", access, addresses)
        self.data[addresses], self.is_initialized[addresses] = access.values, True

    def update_atomically(self, operator: str, access: Access, addresses: Values) -> None:
        self._record_access(f"atomic {operator}", access, addresses)
        self._check_initialized(addresses)
        OPERATORS[operator].at(self.data, addresses, access.values)

    def compute_previous_sums(self, access: Access, addresses: Values) -> Values:
        """Returns what an atomic add returns if the threads run in descending order.

        A GPU's order is arbitrary, and this one exposes a kernel that relies on ascending order.
        """
        assert access.values is not None
        order = np.argsort(addresses, stable=True)[::-1]
        values, sorted_addresses = access.values[order], addresses[order]
        prefix_sums = np.cumsum(values, dtype=values.dtype) - values
        is_first = np.diff(sorted_addresses, prepend=-1) != 0
        previous = self.data[addresses]
        previous[order] += prefix_sums - prefix_sums[is_first][np.cumsum(is_first) - 1]
        return previous

    def _check_initialized(self, addresses: Values) -> None:
        if self.is_initialized is not None and not self.is_initialized[addresses].all():
            raise KernelError(f"read of uninitialized memory in {self.name}")

    def _record_access(self, kind: str, access: Access, addresses: Values) -> None:
        intervals = self._barrier_counts[access.ctas] + 1
        stamps = intervals << _THREAD_BITS | access.threads
        if kind not in self._last_accesses:
            self._last_accesses[kind] = np.zeros(self.data.size, np.int32)
        for other_kind, last_accesses in self._last_accesses.items():
            previous = last_accesses[addresses]
            is_shared = previous != stamps
            is_shared |= access.threads == _SEVERAL_THREADS
            is_shared &= previous >> _THREAD_BITS == intervals
            if other_kind == kind:
                last_accesses[addresses] = stamps
                is_shared |= last_accesses[addresses] != stamps
                last_accesses[addresses[is_shared]] |= _SEVERAL_THREADS
            if (other_kind != kind or kind == "store") and is_shared.any():
                raise KernelError(
                    f"race on {self.name}: {other_kind} and {kind} by different threads at offset "
                    f"{addresses[is_shared][0] % self._size}, with no barrier between them"
                )
