"""Logprobs as a CPU does them best: in two passes that write no row, and a third for the entropy."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jax_sampling.ops.arrays.one_pass import highest, in_one_pass, sum_and_count
from jax_sampling.ops.arrays.order import comes_before
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.cpu.window import Window, for_each_block
from jax_sampling.ops.draw.logprobs import Asked, Report, Totals, model_logits, report, surprises
from jax_sampling.ops.draw.rules import weights
from jax_sampling.ops.draw.shortlist import BestBlocks, Shortlist


def logprobs_in_place(
    logits: Float[Array, "rows width"],
    vocab: Vocab,
    temperature: Float[Array, " rows"],
    token_ids: Int[Array, " rows"],
    asked: Asked,
) -> Report:
    """Under the softmax of the `model_logits` over the temperature."""

    def look(window: Window) -> Float[Array, "rows n 128"]:
        return model_logits(window.of_blocks(logits, -jnp.inf), window.columns, window.seen(vocab))

    def logits_at(ids: Int[Array, "rows m"]) -> Float[Array, "rows m"]:
        return model_logits(vocab.take(logits, ids, -jnp.inf), ids, vocab)

    count = max(asked.max_logprobs, 1)
    maxima = for_each_block(lambda window: highest(look(window)), vocab)
    listed = BestBlocks.of(lambda block_ids: look(Window(block_ids)), maxima, count).shortlist(count, vocab)
    token = Shortlist(
        logits_at(token_ids[:, None]), jnp.where(token_ids < vocab.size, token_ids, -1)[:, None]
    )

    def measure(window: Window) -> list[Float[Array, "rows n"]]:
        own, scale = look(window), (listed.logits[:, :1], temperature[:, None])
        before = comes_before(own, window.columns, token.logits[:, None], token.token_ids[:, None])
        sums = list(sum_and_count(weights(own, *scale), before))
        if asked.entropy:
            # Beside the weights in one pass, neither sum would be vectorised.
            sums.append(sum_and_count(surprises(own, *scale), own > 0)[0])
        return sums

    totals = Totals(*in_one_pass(sums=for_each_block(measure, vocab)))
    return report(asked, listed, totals, temperature, token, asked.named(logits_at))
