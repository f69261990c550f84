"""The sums of all positions on one device. The way back computes each piece of the logits again."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jax_sampling.ops.arrays.modes import standard_promotion
from jax_sampling.ops.arrays.rows import put_rows, take_rows
from jax_sampling.ops.arrays.varying import vary_like
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.rl.head.all_columns import AllColumns
from jax_sampling.rl.head.listed_columns import ListedColumns
from jax_sampling.rl.head.positions import Positions, for_chunks
from jax_sampling.rl.head.products import Products
from jax_sampling.rl.head.stored import Stored
from jax_sampling.rl.head.sums import Sums

type Route = AllColumns | ListedColumns
type Saved = tuple[Array, Positions, Array]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def head_sums(
    vocab: Vocab, products: Products, entropy: bool, head: Float[Array, "d width"], positions: Positions
) -> Sums:
    """Over this device's columns. Devices take different numbers of turns, so nothing here is collective."""
    return _forward(vocab, products, entropy, head, positions)[0]


@standard_promotion
def _forward(
    vocab: Vocab, products: Products, entropy: bool, head: Array, positions: Positions
) -> tuple[Sums, Saved]:
    def add(route: Route, head: Stored, wanted: Bool[Array, " positions"], sums: Sums) -> Sums:
        def add_chunk(indices: Array, sums: Sums) -> Sums:
            start = vary_like(Sums.empty(len(indices), entropy), indices)
            return put_rows(sums, indices, route.add(head, positions.take(indices), start))

        return for_chunks(wanted, route.chunk_size(positions), add_chunk, sums)

    sums, stored = Sums.empty(len(positions.hidden), entropy), Stored.of(head)
    if positions.kept is not None:
        sums = add(ListedColumns(vocab, products), stored.transposed(), positions.listed, sums)
    sums = add(AllColumns(vocab, products), stored, positions.unlisted, sums)
    return sums, (head, positions, sums.top)


@standard_promotion
def _backward(
    vocab: Vocab, products: Products, entropy: bool, saved: Saved, slopes: Sums
) -> tuple[Array, Positions]:
    head, positions, top = saved
    stored = Stored.of(head)

    def add(route: Route, head: Stored, wanted: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        def add_chunk(indices: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
            in_hidden, in_head = gradients
            own_top = top.at[indices].get(mode="fill", fill_value=0)
            own, in_head = route.gradients(
                head, positions.take(indices), own_top, take_rows(slopes, indices), in_head
            )
            return put_rows(in_hidden, indices, own.astype(in_hidden.dtype)), in_head

        return for_chunks(wanted, route.chunk_size(positions), add_chunk, gradients)

    in_hidden, in_head = jnp.zeros_like(positions.hidden), jnp.zeros(head.shape, jnp.float32)
    if positions.kept is not None:
        listed = ListedColumns(vocab, products)
        in_hidden, transposed = add(listed, stored.transposed(), positions.listed, (in_hidden, in_head.T))
        in_head = transposed.T
    in_hidden, in_head = add(AllColumns(vocab, products), stored, positions.unlisted, (in_hidden, in_head))
    return in_head.astype(head.dtype), Positions(in_hidden, None, None, None)  # type: ignore[arg-type]


head_sums.defvjp(_forward, _backward)
