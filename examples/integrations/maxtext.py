"""A replacement for `sampling` in MaxText's `inference/inference_utils.py`."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

import jax_sampling as js

ALGORITHMS = ("greedy", "weighted", "nucleus", "topk", "composite")


def sampling(
    logits: Float[Array, "batch sequence vocab"],
    rng: PRNGKeyArray,
    algorithm: str,
    topk: int = 0,
    nucleus_topp: float = 0,
    temperature: float = 1.0,
) -> Int[Array, "batch sequence"]:
    """MaxText passes every setting of its configuration, and the algorithm says which of them apply.

    A row with no token to give, such as an unused slot full of NaN, gives token 0.
    """
    if algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {', '.join(ALGORITHMS)}, got {algorithm!r}")
    uses_top_k, uses_top_p = algorithm in ("topk", "composite"), algorithm in ("nucleus", "composite")
    if uses_top_k and isinstance(topk, int) and topk < 1:
        raise ValueError(f"topk must be at least 1 for {algorithm!r}, got {topk}")
    token_ids = js.sample(
        rng,
        logits,
        temperature=0.0 if algorithm == "greedy" else temperature,
        top_k=topk if uses_top_k else 0,
        top_p=nucleus_topp if uses_top_p else 1.0,
    )
    return jnp.maximum(token_ids, 0)
