"""Matrix products, laid out for the few tokens of a decoding step."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jax_sampling_models.weights import Weights

# Without "highest", accelerators round float32 operands to fewer bits.
_dot = functools.partial(jnp.dot, precision="highest", preferred_element_type=jnp.float32)

MATVEC_IS_SCALAR_LOOP = jax.__version_info__ >= (0, 12)
"""Whether XLA compiles a CPU's matrix-vector `dot` to a scalar loop. A multiplication followed by a sum is
then four times as fast, since it becomes one vectorized kernel. On JAX 0.11 the `dot` is the faster form."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear:
    """One or more of a checkpoint's projections of the same input, stacked into one matrix product.

    With few tokens, the time goes into reading the matrix. XLA's CPU kernels do that fastest with the matrix
    on the left, except in bfloat16, where it is kept transposed and goes on the right.
    """

    matrix: Float[Array, "outputs inputs"] | Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"] | None
    transposed: bool = field(metadata={"static": True})

    @classmethod
    def take(cls, weights: Weights, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Self:
        matrices = [weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [weights.take(f"{name}.bias", size) for name, size in outputs.items() if bias]
        transposed = weights.dtype == jnp.bfloat16
        return cls(
            matrix=_stack(matrices, weights.dtype, transposed),
            bias=jax.device_put(np.concatenate(biases).astype(np.float32)) if bias else None,
            transposed=transposed,
        )

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        x = x.astype(self.matrix.dtype)
        y = lax.platform_dependent(cpu=lambda: self._cpu_product(x), default=lambda: _dot(x, self.columns))
        return y if self.bias is None else y + self.bias

    @property
    def columns(self) -> Float[Array, "inputs outputs"]:
        """The matrix with a column for each output, however it is kept."""
        return self.matrix if self.transposed else self.matrix.T

    def rows(self, indices: Int[Array, " tokens"]) -> Float[Array, "tokens inputs"]:
        """The weights of some outputs: an embedding lookup. An index out of range gives NaN."""
        matrix = self.matrix.at[:, indices] if self.transposed else self.matrix.at[indices]
        rows = matrix.get(mode="fill", wrap_negative_indices=False).astype(jnp.float32)
        return rows.T if self.transposed else rows

    def _cpu_product(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        """Each barrier keeps XLA from folding the slice or transpose after it into a slower `dot`."""
        if self.transposed:
            # On JAX 0.11, one row misses the fast kernel.
            rows = jnp.concatenate([x, x]) if len(x) == 1 else x
            return lax.optimization_barrier(_dot(rows, self.matrix))[: len(x)]
        if len(x) == 1 and MATVEC_IS_SCALAR_LOOP:
            return (self.matrix.astype(jnp.float32) * x.astype(jnp.float32)).sum(-1)[None]
        return lax.optimization_barrier(_dot(self.matrix, x.T)).T


@functools.partial(jax.jit, static_argnums=(1, 2))
def _stack(matrices: list[Array], dtype: np.dtype, transposed: bool) -> Array:
    matrix = jnp.concatenate([part.astype(dtype) for part in matrices])
    return matrix.T if transposed else matrix
