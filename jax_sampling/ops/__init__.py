"""Array in, array out: the steps of sampling, with no state.

Each filter takes logits `[..., width]`, and returns them with -inf at the tokens that it removes. Its
parameter is a scalar, or has one value for each row. Divide the logits by the temperature first.
"""

from jax_sampling.ops.draft_layouts import pad_ragged, tree_from_siblings
from jax_sampling.ops.filters import (
    apply_bitmask,
    epsilon_cutoff,
    eta_cutoff,
    min_p,
    top_k,
    top_n_sigma,
    top_p,
    typical_p,
    xtc,
)
from jax_sampling.ops.scoring import token_logprobs

__all__ = [
    "apply_bitmask",
    "epsilon_cutoff",
    "eta_cutoff",
    "min_p",
    "pad_ragged",
    "token_logprobs",
    "top_k",
    "top_n_sigma",
    "top_p",
    "tree_from_siblings",
    "typical_p",
    "xtc",
]
