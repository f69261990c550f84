"""`sample`: one draw from logits, with no state."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Int, PRNGKeyArray, UInt32

from jax_sampling._util import suggestions
from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.arguments import ArrayInput
from jax_sampling.ops.arrays.masks import as_given
from jax_sampling.ops.arrays.modes import sending, standard_promotion
from jax_sampling.ops.arrays.sharding import Layout
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.registry import check_backend, on_backend, passes_check_vma
from jax_sampling.ops.draw.batch import Batch, Source
from jax_sampling.ops.draw.noise import key_words, make_seeds, seeds_from
from jax_sampling.ops.draw.rules import Rules
from jax_sampling.params import FIELD_NAMES
from jax_sampling.params.truncations import PARAMETERS, TRUNCATIONS, parameters_of


# `sample` tells a default from an equal value that it was given by its type.
class _DefaultInt(int): ...


class _DefaultFloat(float): ...


_NO_TOP_K, _NO_TOP_P, _NO_MIN_P = _DefaultInt(0), _DefaultFloat(1), _DefaultFloat(0)


def sample(
    key: PRNGKeyArray,
    logits: ArrayInput,
    temperature: ArrayInput = 1.0,
    top_k: ArrayInput = _NO_TOP_K,
    top_p: ArrayInput = _NO_TOP_P,
    min_p: ArrayInput = _NO_MIN_P,
    bitmask: ArrayInput | None = None,
    *,
    vocab_size: int | None = None,
    backend: str = "auto",
    logits_sharding: NamedSharding | None = None,
    **truncations: ArrayInput,
) -> Int[Array, "*rows"]:
    """Draws a token from each row of `logits` `[..., width]`: a replacement for `jax.random.categorical`.

    `key` is one key, or `[...]` of them. With a key for each row, a row's token is the one that it would get
    alone with that key, wherever it is in the batch.

    Each parameter is a scalar or has one value for each row, and is traced. A row gives -1 if it has no
    allowed token, NaN or +inf at an allowed one, or a parameter out of range that could not be refused
    because it was on a device. Sharded logits need `logits_sharding` only on Auto mesh axes under `jit`.

    Further truncations go by their names in `SamplingParams`, such as `typical_p=0.9`. Only those that are
    given are compiled.

    >>> logits = jnp.array([[0.0, 1, 5, 2], [9, 0, 0, 0]])
    >>> sample(jax.random.key(0), logits, temperature=0.8, top_p=0.5).tolist()
    [2, 0]
    """
    logits = arguments.logits(logits)
    leading = logits.shape[:-1]
    layout, vocab = Layout.of_call(logits, logits_sharding, vocab_size)
    check_backend(backend, vocab)
    given = _given(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, **truncations)
    values = {name: arguments.per_row(PARAMETERS[name], value, leading) for name, value in given.items()}
    bitmask = None if bitmask is None else arguments.words("bitmask", bitmask, (*leading, "words"))
    with sending(key, logits, bitmask, *values.values()):
        return _sample(key, logits, values, bitmask, vocab, backend, layout)


def _given(**values: ArrayInput) -> dict[str, ArrayInput]:
    """The temperature, and every parameter of each truncation that was given any."""
    for name in values.keys() - PARAMETERS.keys():
        if name in (*FIELD_NAMES, "truncations"):
            raise TypeError(f"sample() does not take {name}; that needs a Sampler")
        known = (*PARAMETERS, "bitmask", "vocab_size", "backend", "logits_sharding")
        raise TypeError(f"sample() got an {suggestions.unknown('keyword', name, known)}")
    given = {name for name, value in values.items() if not isinstance(value, _DefaultInt | _DefaultFloat)}
    chosen = [each.name for each in TRUNCATIONS if any(own.name in given for own in each.parameters)]
    return {each.name: values.get(each.name, each.default) for each in parameters_of(chosen)}


@partial(jax.jit, static_argnums=(4, 5, 6))
@standard_promotion
def _sample(
    key: PRNGKeyArray,
    logits: Array,
    values: dict[str, Array],
    bitmask: Array | None,
    vocab: Vocab,
    backend: str,
    layout: Layout,
) -> Array:
    split, leading = layout.here(), logits.shape[:-1]
    if not math.prod(leading):
        return jnp.zeros(leading, jnp.int32)

    def on_device(seeds: Array, logits: Array, values: dict[str, Array], bitmask: Array | None) -> Array:
        shape = logits.shape[:-1]
        logits, bitmask, seeds = jax.tree.map(
            lambda rows: rows.reshape(math.prod(shape), rows.shape[-1]), (logits, bitmask, seeds)
        )
        values = jax.tree.map(lambda value: jnp.broadcast_to(value, shape).reshape(-1), values)
        logits = vary_like(as_given(logits), seeds, values, bitmask)
        seeds, values = vary_like((seeds, values), logits, but=vocab.axes)
        live = jnp.stack([PARAMETERS[name].range.holds(value) for name, value in values.items()]).all(0)
        batch = Batch(Source(logits, bitmask), live, Rules.of(values, vocab.size, seeds), seeds)
        draw = on_backend(backend, vocab, split.row_axes, lambda chosen, batch: chosen.draw(batch), batch)
        return draw.of_live_rows(live).token_ids.reshape(shape)

    rows = split.rows if leading else PartitionSpec()
    split.check_rows("the number of rows of logits", leading[0] if leading else 0)
    value_specs = {name: rows if value.ndim else PartitionSpec() for name, value in values.items()}
    if key_words(key).ndim == 1:
        seeds = layout.callers_rows(partial(make_seeds, key), math.prod(leading)).reshape(*leading, 2)
    else:
        seeds = _seed_of_each(key_words(key), leading)
    specs = rows, split.wide(logits.ndim), value_specs, rows
    token_ids = split.run(
        on_device, specs, rows, seeds, logits, values, bitmask, check_vma=passes_check_vma(backend)
    )
    return layout.agreed(token_ids)


def _seed_of_each(words: UInt32[Array, "... words"], leading: tuple[int, ...]) -> UInt32[Array, "... 2"]:
    if words.shape[:-1] != leading:
        raise ValueError(
            f"key must be a single PRNG key, or one for each row, {leading}, "
            f"got keys of shape {words.shape[:-1]}"
        )
    return jnp.vectorize(lambda own: seeds_from(own, 1)[0], signature="(words)->(two)")(words)
