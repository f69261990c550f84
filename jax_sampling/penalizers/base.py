"""The Penalizer interface."""

import abc
from typing import Any

from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jax_sampling.ops.arrays.vocab import Vocab


class Penalizer(abc.ABC):
    """Changes logits from a request's value and the tokens so far. Three pure functions, written for one row.

    The sampler maps them over rows, hides empty rows, -1 and requests that don't ask for the penalizer,
    and runs `update` over drafts. This one lowers the token that came last:

    >>> import jax.numpy as jnp
    >>> import jax_sampling as js
    >>> class NoEcho(js.Penalizer):
    ...     name = "no_echo"
    ...     default = 0.0
    ...
    ...     def init(self, value, prompt_ids, vocab):
    ...         return jnp.int32(-1)
    ...
    ...     def apply(self, value, state, logits, vocab):
    ...         return logits - jnp.where(vocab.ids == state, value, 0)
    ...
    ...     def update(self, value, state, token_id, vocab):
    ...         return token_id
    >>> sampler = js.Sampler(3, penalizers=[NoEcho()])
    >>> state = sampler.init([js.SamplingParams(extra_args={"no_echo": 2})], [[0]], output_ids=[[1]])
    >>> sampler.apply_penalties(state, jnp.zeros((1, 3))).tolist()
    [[0.0, -2.0, 0.0]]
    """

    name: str
    """The key of its value in `SamplingParams.extra_args`."""

    default: PyTree = 0.0
    """A number, an array or a tree of them. Every request's value gets its structure, shapes and dtypes."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for extra_args[{getattr(self, 'name', None)!r}]>"

    def parse(self, value: Any) -> PyTree:
        """Checks a request's value on the host, and may convert it, such as by padding a list."""
        return value

    def init(self, value: PyTree, prompt_ids: Int[Array, " length"], vocab: Vocab) -> PyTree:
        """The row's state before any output. The prompt's ids come first, and then any number of -1."""
        return ()

    @abc.abstractmethod
    def apply(
        self, value: PyTree, state: PyTree, logits: Float[Array, " width"], vocab: Vocab
    ) -> Float[Array, " width"]:
        """One row's new logits, from the request's `value` and the row's `state`. Banned tokens are -inf."""

    def update(self, value: PyTree, state: PyTree, token_id: Int[Array, ""], vocab: Vocab) -> PyTree:
        """The state after one more token of output."""
        return state

    def overflowed(self, value: PyTree, state: PyTree) -> Bool[Array, ""] | bool:
        """Whether the state has lost something that `apply` needs. The row then has status `OVERFLOW`."""
        return False
