"""Runs the table's truncations in order, on whole rows. Each leaves -inf at the tokens that it removes."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.draw import truncation_rules
from jax_sampling.ops.draw.rules import Rules
from jax_sampling.ops.draw.survivors import Survivors
from jax_sampling.ops.draw.worker import RowWorker
from jax_sampling.params.truncations import TRUNCATION_NAMES, TRUNCATIONS, Truncation

_START, _STOP = TRUNCATION_NAMES.index("top_k"), TRUNCATION_NAMES.index("top_p") + 1
assert _STOP - _START == 2, "top-k and top-p share a cut-off, so nothing can come between them"

# Back ends have ways of their own to find top-k and top-p, and run the rest before and after them.
BEFORE_CUTOFF, TOP_K_TOP_P, AFTER_CUTOFF = (
    TRUNCATIONS[:_START],
    TRUNCATIONS[_START:_STOP],
    TRUNCATIONS[_STOP:],
)


def truncate(worker: RowWorker, row: Survivors, rules: Rules) -> Survivors:
    row = _apply_rule(TOP_K_TOP_P, worker, apply_rules(BEFORE_CUTOFF, worker, row, rules), rules)
    return apply_rules(AFTER_CUTOFF, worker, row, rules)


def apply_rules(
    truncations: Sequence[Truncation], worker: RowWorker, row: Survivors, rules: Rules
) -> Survivors:
    """Those of the `truncations` that the rules have."""
    compiled = [each for each in truncations if each.name in rules.truncations]

    def in_order(row: Survivors) -> Survivors:
        for _, sharing in itertools.groupby(compiled, lambda each: each.rule):
            row = _apply_rule(list(sharing), worker, row, rules)
        return row

    return worker.group(rules.uses(compiled), in_order, row) if len(compiled) > 1 else in_order(row)


def _apply_rule(sharing: Sequence[Truncation], worker: RowWorker, row: Survivors, rules: Rules) -> Survivors:
    """One rule, in the rows that have it on. A row with no finite top is left as it is."""
    rule, wanted = getattr(truncation_rules, sharing[0].rule), rules.uses(sharing) & jnp.isfinite(row.top)

    def change(row: Survivors) -> Survivors:
        logits = keep(row.logits, rule(worker, row, rules) | ~wanted[:, None])
        return Survivors(logits, worker.vocab.max(logits) if sharing[0].can_drop_top else row.top)

    with jax.named_scope(sharing[0].rule):
        return worker.when(wanted, change, row)
