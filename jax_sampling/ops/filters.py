"""The filters of `jax_sampling.ops`: masks and truncations as functions of plain arrays."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Bool, Float

from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.arguments import ArrayInput
from jax_sampling.ops.arrays.masks import allowed_logits, as_given, keep, unpack_bitmask
from jax_sampling.ops.arrays.modes import sending, standard_promotion
from jax_sampling.ops.arrays.rows import Select
from jax_sampling.ops.arrays.sharding import Layout
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.interface import Backend
from jax_sampling.ops.backends.registry import on_backend
from jax_sampling.ops.draw.rules import Rules
from jax_sampling.ops.draw.survivors import Survivors
from jax_sampling.ops.draw.truncations import apply_rules
from jax_sampling.params.truncations import PARAMETERS, TRUNCATIONS

type Logits = Float[Array, "... width"]


def apply_bitmask(logits: ArrayInput, bitmask: ArrayInput) -> Logits:
    """Keeps the tokens whose bit is 1, least significant first. Ids beyond the last word are removed.

    >>> apply_bitmask(jnp.array([1.0, 2, 3]), jnp.array([0b101])).tolist()
    [1.0, -inf, 3.0]
    """
    logits = arguments.logits(logits)
    return _apply_bitmask(logits, arguments.words("bitmask", bitmask, (*logits.shape[:-1], "words")))


def top_k(logits: ArrayInput, k: ArrayInput) -> Logits:
    """Keeps exactly the first k tokens: by value, and among equals by lowest id. 0 and -1 keep all.

    >>> top_k(jnp.array([5.0, 4, 4, 1]), 2).tolist()
    [5.0, 4.0, -inf, -inf]
    """
    return _filter(logits, "top_k", k)


def top_p(logits: ArrayInput, p: ArrayInput) -> Logits:
    """Keeps the fewest first tokens whose probabilities add up to p.

    >>> jnp.isfinite(top_p(jnp.log(jnp.array([0.5, 0.3, 0.2])), 0.7)).tolist()
    [True, True, False]
    """
    return _filter(logits, "top_p", p)


def min_p(logits: ArrayInput, p: ArrayInput) -> Logits:
    """Keeps the tokens with at least p times the top probability. The others' logits become -inf.

    >>> jnp.isfinite(min_p(jnp.log(jnp.array([0.5, 0.3, 0.2])), 0.5)).tolist()
    [True, True, False]
    """
    return _filter(logits, "min_p", p)


def top_n_sigma(logits: ArrayInput, n: ArrayInput) -> Logits:
    """Keeps the logits within n standard deviations (of the finite ones) of the highest. 0 keeps all."""
    return _filter(logits, "top_n_sigma", n)


def typical_p(logits: ArrayInput, p: ArrayInput) -> Logits:
    """Keeps the tokens whose surprise is nearest to the entropy, until their probabilities add up to p."""
    return _filter(logits, "typical_p", p)


def epsilon_cutoff(logits: ArrayInput, epsilon: ArrayInput) -> Logits:
    """Keeps the tokens with a probability of at least epsilon, and those with the highest logit."""
    return _filter(logits, "epsilon_cutoff", epsilon)


def eta_cutoff(logits: ArrayInput, eta: ArrayInput) -> Logits:
    """`epsilon_cutoff` at the lower of eta and sqrt(eta) * exp(-entropy)."""
    return _filter(logits, "eta_cutoff", eta)


def xtc(logits: ArrayInput, threshold: ArrayInput) -> Logits:
    """Removes all but the last of the tokens with a probability of at least `threshold`, always."""
    return _filter(logits, "xtc_threshold", threshold)


@jax.jit
@standard_promotion
def _apply_bitmask(logits: Logits, bitmask: Array) -> Logits:
    return keep(logits, unpack_bitmask(bitmask, Vocab(logits.shape[-1], logits.shape[-1])))


def _filter(logits: Any, name: str, value: Any) -> Logits:
    logits = arguments.logits(logits)
    value = arguments.per_row(PARAMETERS[name], value, logits.shape[:-1])
    with sending(logits, value):
        return _truncate(logits, name, value, *Layout.of_call(logits))


@partial(jax.jit, static_argnums=(1, 3, 4))
@standard_promotion
def _truncate(logits: Logits, name: str, value: Array, layout: Layout, vocab: Vocab) -> Logits:
    """A row with NaN or +inf is returned as it is, and one whose parameter is out of range as all NaN."""
    split = layout.here()
    if not logits.size:
        return logits

    def on_device(logits: Logits, value: Array) -> Array:
        rows = vary_like(as_given(logits).reshape(-1, vocab.width), value)
        values = vary_like(jnp.broadcast_to(value, logits.shape[:-1]).reshape(-1), rows, but=vocab.axes)
        rules = Rules.of({"temperature": jnp.ones_like(values, jnp.float32), name: values}, vocab.size, None)
        mask = on_backend("auto", vocab, split.row_axes, _kept, rows, rules)
        return mask.reshape(logits.shape)

    wide, rows = split.wide(logits.ndim), split.rows if value.ndim else PartitionSpec()
    mask = split.run(on_device, (wide, rows), wide, jax.lax.stop_gradient(logits), value)
    return jnp.where(PARAMETERS[name].range.holds(value)[..., None], keep(logits, mask), jnp.nan)


def _kept(backend: Backend, logits: Float[Array, "rows width"], rules: Rules) -> Bool[Array, "rows width"]:
    def of_rows(select: Select) -> Array:
        allowed = allowed_logits(select(logits), backend.vocab)
        row = Survivors(allowed, backend.vocab.max(allowed))
        return apply_rules(TRUNCATIONS, backend.worker, row, select(rules)).logits > -jnp.inf

    return backend.worker.map_rows(of_rows, len(logits))
