"""The samplers that are timed. Their modules are imported only in the worker processes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

TRUNCATIONS_ONLY = {"penalizers": (), "truncations": ("min_p", "top_k", "top_p")}


class Contender(NamedTuple):
    module: str
    """Has `build_variants(params, row_count, width, **options)`, whose values map logits to token ids, and
    `framework`, which has `upload_batches`, `bind_calls` and `time_calls`."""

    options: Mapping[str, Any] = {}
    distribution: str | None = None
    """A peer's package."""


CONTENDERS = {
    "pallas_gpu": Contender("benchmarks.gpu.library", {"backend": "pallas_gpu", **TRUNCATIONS_ONLY}),
    "accelerator": Contender("benchmarks.gpu.library", {"backend": "accelerator", **TRUNCATIONS_ONLY}),
    "default": Contender("benchmarks.gpu.library"),
    "vllm": Contender("benchmarks.gpu.vllm_variants", distribution="vllm"),
    "flashinfer": Contender("benchmarks.gpu.flashinfer_variants", distribution="flashinfer-python"),
    "flashinfer_cake": Contender("benchmarks.gpu.flashinfer_variants", {"cake": True}, "flashinfer-python"),
}
