"""llama.cpp's sampler chain through its C interface: a row at a time on one thread, as its server runs it."""

import ctypes
import functools
import json
import sys
import weakref
from ctypes import c_bool, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

import numpy as np

from benchmarks.peers import CannotRun
from benchmarks.sampling.workloads import Batch
from jax_sampling import SamplingParams
from jax_sampling._util.timing import Step

PREFIX = Path(__file__).parents[2] / ".venv-llama"
CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class ChainParams(ctypes.Structure):
    _fields_ = (("no_perf", c_bool),)


class Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


SIGNATURES = {
    "chain_init": [ChainParams],
    "chain_add": [c_void_p, c_void_p],
    "init_penalties": [c_int32, c_float, c_float, c_float],
    "init_greedy": [],
    "init_top_k": [c_int32],
    "init_temp": [c_float],
    "init_top_p": [c_float, c_size_t],
    "init_dist": [c_uint32],
    "accept": [c_void_p, c_int32],
    "apply": [c_void_p, ctypes.POINTER(Candidates)],
    "free": [c_void_p],
}


def version() -> str:
    for record in PREFIX.glob("conda-meta/llama.cpp-*.json"):
        _library()
        return f"b{json.loads(record.read_text())['version']}"
    raise FileNotFoundError(f"it is not in {PREFIX}; `make bench` puts it there if micromamba is installed")


def step(batch: Batch) -> Step:
    if batch.logits.dtype != np.float32:
        raise CannotRun("takes float32 alone")
    library, logits = _library(), batch.unpadded_logits
    histories = [prompt + output for prompt, output in zip(batch.prompt_ids, batch.output_ids, strict=True)]
    chains = [_chain(params, history) for params, history in zip(batch.params, histories, strict=True)]
    ids, entries = np.arange(batch.vocab_size, dtype=np.int32), np.zeros(batch.vocab_size, CANDIDATE)

    def sample_row(chain: int, row: np.ndarray) -> int:
        entries["id"], entries["logit"] = (
            ids,
            row,
        )  # llama_sampler_sample, which needs a model, fills this list too.
        candidates = Candidates(entries.ctypes.data, len(entries), -1, False)
        library.llama_sampler_apply(chain, candidates)
        return c_int32.from_address(candidates.data + candidates.selected * CANDIDATE.itemsize).value

    for chain in chains:
        weakref.finalize(sample_row, library.llama_sampler_free, chain)
    return Step(
        lambda: np.fromiter(map(sample_row, chains, logits), np.int32),
        note="" if batch.bitmask is None else "no mask",
    )


def _chain(params: SamplingParams, history: list[int]) -> int:
    """The temperature comes before top-p, for the same distribution as the others."""
    library = _library()
    penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
    links = [library.llama_sampler_init_penalties(len(history), *penalties)]
    if params.temperature == 0:
        links.append(library.llama_sampler_init_greedy())
    else:
        links.append(library.llama_sampler_init_top_k(params.top_k))
        links.append(library.llama_sampler_init_temp(params.temperature))
        links.append(library.llama_sampler_init_top_p(params.top_p, 1))
        links.append(library.llama_sampler_init_dist(params.seed))
    chain = library.llama_sampler_chain_init(ChainParams(no_perf=True))
    for link in links:
        library.llama_sampler_chain_add(chain, link)
    for token_id in history:
        library.llama_sampler_accept(chain, token_id)
    return chain


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(PREFIX / "lib" / f"libllama.{'dylib' if sys.platform == 'darwin' else 'so'}")
    for name, arguments in SIGNATURES.items():
        function = getattr(library, f"llama_sampler_{name}")
        function.argtypes, function.restype = arguments, c_void_p if "init" in name else None
    return library
