"""vLLM's Triton sampler, from bfloat16 logits to token ids.

"stock" is the sequence of `Sampler.sample`, without its gathers of the parameters. The other variants fuse
or omit passes of that sequence. Parameters are in device memory, where vLLM reads them from the host's.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample

from benchmarks.gpu import torch_framework
from benchmarks.gpu.torch_framework import Sample
from jax_sampling import SamplingParams

framework = torch_framework


def build_variants(params: SamplingParams, row_count: int, width: int) -> dict[str, Sample]:
    def fill_rows(value: float, dtype: torch.dtype) -> Tensor:
        return torch.full((row_count,), value, dtype=dtype, device=framework.DEVICE)

    request_indices = torch.arange(row_count, dtype=torch.int32, device=framework.DEVICE)
    seeds, positions = request_indices.long(), fill_rows(0, torch.int64)
    temperature = fill_rows(params.temperature, torch.float32)
    top_k = fill_rows(params.top_k, torch.int32) if params.top_k > 0 else None
    top_p = fill_rows(params.top_p, torch.float32) if params.top_p < 1 else None

    def sample(logits: Float[Tensor, "rows width"], *, is_scaled: bool) -> Int[Tensor, " rows"]:
        if top_k is not None or top_p is not None:
            logits = apply_top_k_top_p_triton(logits.float(), top_k, top_p)
        return gumbel_sample(
            logits,
            request_indices,
            temperature,
            seeds,
            positions,
            apply_temperature=not is_scaled,
            is_drafting=False,
        )

    def sample_stock(logits: Float[Tensor, "rows width"]) -> Int[Tensor, " rows"]:
        if params.temperature not in (0, 1):
            logits = logits.float()
            apply_temperature(logits, request_indices, temperature)
        return sample(logits, is_scaled=True)

    variants: dict[str, Sample] = {"stock": sample_stock}
    if params.temperature == 0:
        variants["greedy_argmax"] = greedy_argmax
    elif params.temperature != 1 and top_p is None:  # Top-k's support does not depend on the temperature.
        variants["temperature in gumbel_sample"] = lambda logits: sample(logits, is_scaled=False)
    elif params.temperature != 1:
        variants["temperature in the copy"] = lambda logits: sample(
            logits / temperature[:, None], is_scaled=True
        )
    return variants
