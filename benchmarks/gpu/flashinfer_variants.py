"""FlashInfer's samplers, from bfloat16 logits to token ids.

They get their fastest arguments: one k and p for the batch, a seed that is a constant of the graph, and
`deterministic=False`. FlashInfer's `batch_invariant=True` samplers need a Blackwell GPU, and are not timed.
"""

import functools
import itertools

import torch
from flashinfer import cake_sampling, sampling, topk
from jaxtyping import Float, Int
from torch import Tensor

from benchmarks.gpu import torch_framework
from benchmarks.gpu.torch_framework import Sample
from jax_sampling import SamplingParams

framework = torch_framework

_seeds = itertools.count()
"""Each graph gets its own, since a rejection sampler's round count depends on it."""


def build_variants(
    params: SamplingParams, row_count: int, width: int, cake: bool = False
) -> dict[str, Sample]:
    """`cake_sampling` needs a top-k, so with `cake` other workloads have no variant."""
    temperature = torch.full((row_count, 1), params.temperature, device=framework.DEVICE)

    def scale(logits: Float[Tensor, "rows width"]) -> Float[Tensor, "rows width"]:
        return logits.float() if params.temperature == 1 else logits / temperature

    softmaxes = {
        "flashinfer.softmax": lambda logits: sampling.softmax(logits, params.temperature),
        "torch.softmax": lambda logits: scale(logits).softmax(-1),
    }

    def prepend_softmaxes(name: str, sample: Sample) -> dict[str, Sample]:
        return {
            f"{softmax_name}, {name}": lambda logits, softmax=softmax: sample(softmax(logits))  # type: ignore[misc]
            for softmax_name, softmax in softmaxes.items()
        }

    def sample_top_k(logits: Float[Tensor, "rows width"], *, is_sorted: bool) -> Int[Tensor, " rows"]:
        """The fast path of `top_k_top_p_sampling_from_logits`, with the temperature after the selection."""
        values, token_ids = topk.top_k(logits, params.top_k, sorted=is_sorted, deterministic=is_sorted)
        indices = _sample_by_rejection(scale(values).softmax(-1), params.replace(top_k=0))
        return token_ids.gather(1, indices[:, None])[:, 0]

    if cake:
        sample_cake = functools.partial(_sample_by_radix_select, params=params)
        return prepend_softmaxes("cake_sampling", sample_cake) if params.top_k > 0 else {}
    if params.temperature == 0:
        return {"torch.argmax": lambda logits: logits.argmax(-1)}

    variants: dict[str, Sample] = {}
    if params.top_k > 0:
        variants["top_k sorted, from_probs"] = functools.partial(sample_top_k, is_sorted=True)
        variants["top_k unsorted, from_probs"] = functools.partial(sample_top_k, is_sorted=False)
    elif params.top_p == 1:
        variants["from_logits"] = lambda logits: sampling.sampling_from_logits(
            scale(logits), **_create_options()
        )
    if params.top_k <= 0 or params.top_p == 1:
        variants |= prepend_softmaxes("from_probs", functools.partial(_sample_by_rejection, params=params))
    return variants


def _sample_by_rejection(probs: Float[Tensor, "rows width"], params: SamplingParams) -> Int[Tensor, " rows"]:
    """With at most one of `top_k` and `top_p`."""
    if params.top_k > 0:
        return sampling.top_k_sampling_from_probs(probs, params.top_k, **_create_options())
    if params.top_p < 1:
        return sampling.top_p_sampling_from_probs(probs, params.top_p, **_create_options())
    return sampling.sampling_from_probs(probs, **_create_options())


def _sample_by_radix_select(
    probs: Float[Tensor, "rows width"], params: SamplingParams
) -> Int[Tensor, " rows"]:
    if (route := cake_sampling.cake_sampling_route(probs, params.top_k)) != "pipeline":
        raise ValueError(f"cake_sampling does not run its own kernels: its route is {route!r}")
    return cake_sampling.top_k_top_p_sampling_from_probs(
        probs, params.top_k, params.top_p, philox_seed=next(_seeds), philox_offset=0
    )


def _create_options() -> dict[str, int]:
    return {"deterministic": False, "seed": next(_seeds), "offset": 0}
