"""The draws that need no row to be written out: from the blocks' masses, and from a shortlist."""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.arrays.rows import all_rows, where_rows
from jax_sampling.ops.arrays.vocab import add_up
from jax_sampling.ops.backends.xla.first_tokens import first_tokens
from jax_sampling.ops.backends.xla.logprobs import read_logprobs
from jax_sampling.ops.backends.xla.reader import Reader
from jax_sampling.ops.draw.batch import Batch, Draw
from jax_sampling.ops.draw.kept import KeptList
from jax_sampling.ops.draw.logprobs import Report
from jax_sampling.ops.draw.outcome import Extras, Outcome, outcome_of
from jax_sampling.ops.draw.race import race_in_blocks, sums_by_block
from jax_sampling.ops.draw.rules import log_weights, reaches_min_p, weights
from jax_sampling.ops.draw.shortlist import SHORT, truncate_listed
from jax_sampling.ops.draw.status import status_of
from jax_sampling.ops.draw.views import View

KNOWN = ("min_p", "top_k", "top_p")

LONG, LONG_IF_SPLIT = 256, 128
"""The longest list. It is shorter for a split vocabulary, since every shard's list travels."""

type Settled = tuple[Outcome, Bool[Array, " rows"]]
"""An outcome, and the rows for which it holds."""


@dataclasses.dataclass(frozen=True)
class Shortcuts:
    batch: Batch
    reader: Reader
    maxima: Float[Array, "rows blocks"]
    top: Float[Array, " rows"]

    def draw(self, wanted: Bool[Array, " rows"], extras: Extras) -> Settled:
        """For rows with no truncation but the `KNOWN`. The batch takes the first route that serves all."""
        rules, worker = self.batch.rules, self.reader.worker
        lengths = (1, SHORT) if "top_k" in rules.truncations else (1,)
        routes = [partial(self._from_lists, length, extras) for length in lengths]
        routes.append(partial(self._from_masses_and_lists, wanted, extras))
        too_short = (wanted & ((rules.top_k == 0) | (rules.top_k > length)) for length in lengths)
        route = sum(worker.any_row(rows).astype(jnp.int32) for rows in too_short)
        (draw, logprobs), is_settled = lax.switch(route, routes)

        is_sound = wanted & jnp.isfinite(self.top)
        if logprobs is not None and (asked := extras.asked) is not None:
            unlisted = is_sound & (rules.greedy | ~rules.has_cutoff)  # These report on all of their tokens.
            report = partial(read_logprobs, self._above_min_p, self.maxima, rules.temperature, draw.token_ids)
            logprobs = worker.when(unlisted, lambda own: where_rows(unlisted, report(asked), own), logprobs)
        return (draw, logprobs), wanted & (is_settled | ~is_sound)

    def _from_lists(self, length: int, extras: Extras, total: Float[Array, " rows"] | None = None) -> Settled:
        """It settles the rows whose list holds all that they keep. With no top-k, that takes a `total`."""
        batch, worker, rules = self.batch, self.reader.worker, self.batch.rules
        listed, kept_weights = truncate_listed(first_tokens(self.reader, self.maxima, length), rules, total)
        holds_nucleus = (listed.logits[:, -1] == -jnp.inf) | (length >= worker.vocab.size)
        holds_all = jnp.where(rules.top_k > 0, rules.top_k <= length, rules.has_cutoff & holds_nucleus)
        kept = KeptList(worker.vocab, listed, kept_weights, status_of(self.top))
        return outcome_of(kept, worker, batch, all_rows, extras), holds_all

    def _from_masses_and_lists(self, wanted: Bool[Array, " rows"], extras: Extras) -> Settled:
        rules, worker = self.batch.rules, self.reader.worker
        uncut = wanted & ~rules.has_cutoff
        if extras.proposals is not None:  # Rejecting a draft takes the whole of both distributions.
            uncut &= extras.proposals.token_ids < 0
        total, uncut_ids = self._weigh(uncut | (wanted & rules.has_cutoff & (rules.top_k == 0)), uncut)

        longest = (LONG_IF_SPLIT if worker.vocab.axes else LONG) if rules.compiles_cutoff else 1
        (draw, logprobs), is_listed = worker.either(
            wanted & rules.has_cutoff & (rules.top_k <= longest),
            partial(self._from_lists, longest, extras, total),
            partial(self._unsettled, extras),
        )
        draw = draw._replace(token_ids=jnp.where(uncut, uncut_ids, draw.token_ids))
        return (draw.of_live_rows(self.batch.live), logprobs), uncut | is_listed

    def _unsettled(self, extras: Extras) -> Settled:
        """Only the statuses."""
        none, (asked, proposals) = jnp.full_like(self.top, -1, jnp.int32), extras
        has_odds = proposals is not None and proposals.reach is not None
        draw = Draw(none, status_of(self.top), jnp.zeros_like(self.top) if has_odds else None)
        return (draw, None if asked is None else Report.none(len(none), asked)), none > 0

    @property
    def _above_min_p(self) -> Reader:
        rules = self.batch.rules

        def adjust(logits: Float[Array, "... 128"], view: View) -> Float[Array, "... 128"]:
            top, temperature, min_p = map(view.per_row, (self.top, rules.temperature, rules.min_p))
            return keep(logits, reaches_min_p(log_weights(logits, top, temperature), min_p))

        return (
            dataclasses.replace(self.reader, adjust=adjust) if "min_p" in rules.truncations else self.reader
        )

    def _weigh(
        self, wanted: Bool[Array, " rows"], uncut: Bool[Array, " rows"]
    ) -> tuple[Float[Array, " rows"], Int[Array, " rows"]]:
        """A second pass, if a row wants it: each row's total weight, and its token if nothing is cut."""
        reader, batch, worker = self._above_min_p, self.batch, self.reader.worker
        vocab, none = worker.vocab, jnp.full_like(batch.rules.top_k, -1)

        def weigh(logits: Float[Array, "... 128"], view: View) -> Float[Array, "... 128"]:
            return weights(logits, view.per_row(self.top), view.per_row(batch.rules.temperature))

        def second_pass() -> tuple[Array, Array]:
            sums = reader.summarize(lambda logits, view: sums_by_block(weigh(logits, view), vocab))
            race = partial(race_in_blocks, sums, partial(reader.take, look=weigh), batch.keys, vocab)
            total = vocab.sum_shards(add_up(jnp.concatenate(sums, -1)))
            return total, worker.when(uncut, lambda _: race(), none)

        return worker.either(wanted, second_pass, lambda: (jnp.zeros_like(self.top), none))
