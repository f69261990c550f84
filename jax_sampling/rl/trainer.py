"""A trainer's logprobs and entropy from hidden states, without the logits of all positions at once."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Float, Int

from jax_sampling._util import checks
from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.arguments import ArrayInput
from jax_sampling.ops.arrays.exporting import exportable
from jax_sampling.ops.arrays.masks import as_given, keep
from jax_sampling.ops.arrays.modes import sending, standard_promotion
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.draw.kept_sets import KeptSets
from jax_sampling.ops.draw.rules import GREEDY_BELOW
from jax_sampling.params.truncations import TEMPERATURE
from jax_sampling.rl.head.chunked import head_sums
from jax_sampling.rl.head.placement import Placement
from jax_sampling.rl.head.positions import Positions
from jax_sampling.rl.head.products import Products
from jax_sampling.rl.kept_sets import check_kept


@exportable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainerScores:
    """What `trainer_logprobs` returns. Both arrays are float32, and 0 where the token is -1."""

    logprobs: Float[Array, "*positions"]
    entropy: Float[Array, "*positions"] | None
    """In nats, of the distribution that the logprob is from. None unless it was asked for."""


def trainer_logprobs(
    hidden: Float[Array, "*positions d"],
    head: Float[Array, "d width"],
    token_ids: Int[Array, "*positions"],
    temperature: ArrayInput = 1.0,
    kept: KeptSets | None = None,
    entropy: bool = False,
    *,
    vocab_size: int | None = None,
    precision: lax.PrecisionLike = None,
    logits_sharding: NamedSharding | None = None,
) -> TrainerScores:
    """The tokens' logprobs under the softmax of `hidden @ head / temperature`, for a training loss.

    It works a piece at a time, so the logits of all positions never exist at once. The results have
    reverse-mode gradients in `hidden` and `head`. All else is a constant. `docs/rl.md` is the manual.

    Args:
        hidden: The model's last hidden states.
        head: The matrix that turns a hidden state into logits.
        token_ids: The token that each hidden state predicts, or -1, which costs nothing.
        temperature: A number, or one for each row or position. A greedy row's 0 counts as 1.
        kept: Gives the distributions of `kept_logprobs`. They have temperatures of their own, so another
            `temperature` is refused. Only positions that overflowed are multiplied by the whole head.
        entropy: Static. Also return the entropy.
        vocab_size: Columns from here up are padding. By default it is that of `kept`, or the head's width.
        precision: As for `jnp.dot`. Products are summed in float32 in any case.
        logits_sharding: P(row axes, vocabulary axes). It is needed only on Auto mesh axes under `jit`.

    >>> scores = trainer_logprobs(np.eye(2), np.log([[1.0, 3], [1, 1]]), [1, -1])
    >>> np.exp(scores.logprobs).round(2).tolist()
    [0.75, 1.0]
    """
    head = arguments.floats("head", head, ("d", "width"))
    if not head.size:
        raise ValueError(f"head must have at least one row and one column, got shape {head.shape}")
    shape = arguments.integers("token_ids", token_ids).shape
    hidden = arguments.floats("hidden", hidden, (*shape, "d"))
    if hidden.shape[-1] != len(head):
        advice = "; pass head.T" if hidden.shape[-1] == head.shape[1] else ""
        raise ValueError(
            f"head must have shape ({hidden.shape[-1]}, width) to fit hidden, got {head.shape}{advice}"
        )
    placement = Placement.of(hidden, head, logits_sharding)
    if kept is not None:
        check_kept(kept, shape)
        _check_no_conflict(kept, temperature, vocab_size)
        vocab_size = kept.vocab_size
    vocab = placement.vocab(head, vocab_size)
    token_ids = arguments.indices("token_ids", token_ids, vocab.size)
    temperature = _read_temperature(temperature, shape) if kept is None else kept.temperature
    options = placement, vocab, Products.of(hidden, head, precision), checks.boolean("entropy", entropy)
    with sending(hidden, head, token_ids):
        return _trainer_logprobs(*options, head, Positions(hidden, token_ids, temperature, kept))


def _check_no_conflict(kept: KeptSets, temperature: Any, vocab_size: int | None) -> None:
    if not (isinstance(temperature, int | float | np.number) and temperature == 1):
        raise ValueError(
            "temperature cannot be given with kept, which holds the temperature of each draw; "
            "for another, pass dataclasses.replace(kept, temperature=...)"
        )
    if vocab_size not in (None, kept.vocab_size):
        raise ValueError(f"vocab_size is {vocab_size}, but that of kept is {kept.vocab_size}")


def _read_temperature(temperature: Any, shape: tuple[int, ...]) -> Any:
    rows = [
        (*shape[:count], *ones) for count in range(len(shape)) for ones in ((), (1,) * len(shape[count:]))
    ]
    temperature = arguments.numbers("temperature", temperature, *dict.fromkeys([*rows, shape]))
    return arguments.per_row(TEMPERATURE, temperature, temperature.shape)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
@standard_promotion
def _trainer_logprobs(
    placement: Placement, vocab: Vocab, products: Products, entropy: bool, head: Array, positions: Positions
) -> TrainerScores:
    shape, temperature = positions.token_ids.shape, positions.temperature.astype(jnp.float32)
    if not math.prod(shape):
        nothing = jnp.zeros_like(positions.token_ids, jnp.float32)
        return TrainerScores(nothing, nothing if entropy else None)
    temperature = jnp.expand_dims(temperature, range(temperature.ndim, len(shape)))
    positions = positions._replace(temperature=jnp.broadcast_to(temperature, shape))
    rows, columns = placement.positions, PartitionSpec(None, placement.columns)
    on_device = partial(_on_device, vocab, products, entropy)
    return placement.split.run(on_device, (columns, rows), rows, head, positions)


def _on_device(
    vocab: Vocab, products: Products, entropy: bool, head: Array, positions: Positions
) -> TrainerScores:
    shape = positions.token_ids.shape
    flat = jax.tree.map(lambda values: values.reshape(-1, *values.shape[len(shape) :]), positions)
    present = (flat.token_ids >= 0) & (flat.token_ids < vocab.size)
    # On a device bad input cannot be refused, so it shows in the results.
    has_scale, is_unknown = TEMPERATURE.range.holds(flat.temperature), flat.token_ids >= vocab.size
    temperature = lax.stop_gradient(
        jnp.where(~present | (flat.temperature < GREEDY_BELOW), 1, flat.temperature)
    )
    flat = Positions(as_given(flat.hidden), jnp.where(present, flat.token_ids, -1), temperature, flat.kept)
    # On the way back, this marking adds up the devices' gradients.
    head, flat = vary_like((head, flat), head, flat, vocab.first_id)
    sums = head_sums(vocab, products, entropy, head, flat).over_shards(vocab, temperature)
    scores = TrainerScores(sums.logprobs(temperature), sums.entropy())
    scores = jax.tree.map(lambda values: jnp.where(present, jnp.where(has_scale, values, jnp.nan), 0), scores)
    scores = dataclasses.replace(scores, logprobs=keep(scores.logprobs, ~is_unknown))
    return jax.tree.map(lambda values: values.reshape(shape), scores)
