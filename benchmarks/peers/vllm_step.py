"""vLLM's sampler, from its CPU build."""

import os

os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import numpy as np
import torch
import vllm
import xgrammar
from vllm.triton_utils import HAS_TRITON
from vllm.v1.sample.logits_processor import LogitsProcessors
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.sampler import Sampler

from benchmarks.sampling.workloads import Batch
from jax_sampling._util.timing import Step


def version() -> str:
    return f"{vllm.__version__} (CPU build, {'with' if HAS_TRITON else 'without'} Triton)"


def step(batch: Batch) -> Step:
    original = torch.tensor(
        batch.unpadded_logits.astype(np.float32), dtype=getattr(torch, batch.logits.dtype.name)
    )
    logits, sampler, metadata = original.clone(), Sampler(), sampling_metadata(batch)
    bitmask = None if batch.bitmask is None else torch.tensor(batch.bitmask)

    @torch.inference_mode()
    def sample() -> torch.Tensor:
        if bitmask is not None:
            xgrammar.apply_token_bitmask_inplace(logits, bitmask)
        return sampler(logits, metadata).sampled_token_ids[:, 0]

    return Step(sample, reset=lambda: logits.copy_(original))


def sampling_metadata(batch: Batch) -> SamplingMetadata:
    """As vLLM's input batch makes it: what no row asks for is None, so that the sampler skips it."""
    temperature, top_p = batch.column("temperature"), batch.column("top_p")
    top_k = batch.column("top_k", np.int32)
    longest = max(map(len, batch.prompt_ids))
    prompts = [prompt + [batch.vocab_size] * (longest - len(prompt)) for prompt in batch.prompt_ids]
    return SamplingMetadata(
        temperature=torch.tensor(temperature) if temperature.any() else None,
        all_greedy=not temperature.any(),
        all_random=bool(temperature.all()),
        top_p=torch.tensor(top_p) if (top_p < 1).any() else None,
        top_k=torch.tensor(np.where(top_k > 0, top_k, batch.vocab_size)) if (top_k > 0).any() else None,
        generators={row: torch.Generator().manual_seed(each.seed) for row, each in enumerate(batch.params)},
        max_num_logprobs=None,
        no_penalties=not batch.has_penalties,
        prompt_token_ids=torch.tensor(prompts, dtype=torch.long),
        frequency_penalties=torch.tensor(batch.column("frequency_penalty")),
        presence_penalties=torch.tensor(batch.column("presence_penalty")),
        repetition_penalties=torch.tensor(batch.column("repetition_penalty")),
        output_token_ids=batch.output_ids,
        allowed_token_ids_mask=None,
        bad_words_token_ids={},
        logitsprocs=LogitsProcessors(),
    )
