"""What transformers' `generate` does with a step's logits."""

import numpy as np
import torch
import transformers

from benchmarks.peers import CannotRun
from benchmarks.sampling.workloads import Batch
from jax_sampling._util.timing import Step


def version() -> str:
    return f"{transformers.__version__} (torch {torch.__version__})"


def step(batch: Batch) -> Step:
    if batch.has_penalties or batch.bitmask is not None:
        raise CannotRun("has no frequency or presence penalty")
    if not batch.is_uniform:
        raise CannotRun("has no parameters for each row")
    params = batch.params[0]
    logits = torch.tensor(
        batch.unpadded_logits.astype(np.float32), dtype=getattr(torch, batch.logits.dtype.name)
    )
    if params.temperature == 0:
        return Step(lambda: logits.float().argmax(-1))
    warpers = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(params.temperature)])
    if params.top_k:
        warpers.append(transformers.TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(params.top_p))
    no_input_ids = torch.zeros((len(logits), 0), dtype=torch.long)
    return Step(lambda: torch.multinomial(warpers(no_input_ids, logits.float()).softmax(-1), 1)[:, 0])
