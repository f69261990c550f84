"""Processed logprobs and greedy tokens against vLLM's sampler, on random parameters."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import vllm
from vllm.v1.sample import logits_processor
from vllm.v1.sample.sampler import Sampler as VllmSampler

import jax_sampling as js
from benchmarks.peers.vllm_step import sampling_metadata
from benchmarks.sampling.workloads import Batch
from examples.integrations.tpu_inference import from_vllm

ROWS, WIDTH, EOS = 48, 1000, 2
SAMPLER = js.Sampler(WIDTH, eos_token_ids=[EOS], logprobs_mode="processed")


def random_request(rng, logits):
    """Ids come from the row's likeliest tokens, where a difference would show."""
    likeliest = np.argsort(-logits)[:12]

    def ids(low, high):
        return rng.choice(likeliest, rng.integers(low, high)).tolist()

    prompt_ids, output_ids = ids(1, 8), ids(0, 12)
    choices = {
        "top_k": int(WIDTH ** rng.random()),
        "top_p": rng.uniform(0.05, 0.99),
        "min_p": rng.uniform(0, 0.3) ** 2,
        "repetition_penalty": rng.uniform(0.5, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "logit_bias": {token_id: rng.uniform(-5, 5) for token_id in ids(1, 5)},
        "allowed_token_ids": ids(3, 9) + rng.choice(WIDTH, 40).tolist(),
        "min_tokens": int(rng.integers(1, 12)),
        "stop_token_ids": ids(1, 3),
    }
    chosen = {name: value for name, value in choices.items() if rng.random() < 0.5}
    temperature = rng.uniform(0.2, 2) if rng.random() < 0.8 else 0
    params = vllm.SamplingParams(temperature=temperature, seed=int(rng.integers(2**31)), **chosen)
    params.update_from_generation_config({}, EOS)
    if rng.random() < 0.5:  # What its tokenizer would make of bad_words: one token, a match, and mostly none.
        params._bad_words_token_ids = [ids(1, 2), output_ids[-2:] + ids(1, 2), ids(2, 4)]
    return params, prompt_ids, output_ids


def run_vllm(requests, batch):
    config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=ROWS), speculative_config=None)
    processors = [
        kind(config, torch.device("cpu"), False) for kind in logits_processor.BUILTIN_LOGITS_PROCESSORS
    ]
    added = [(row, *request) for row, request in enumerate(requests)]
    for processor in processors:
        processor.update_state(
            logits_processor.BatchUpdate(batch_size=ROWS, removed=[], added=added, moved=[])
        )
    all_params = [params for params, _, _ in requests]
    forbidden = [~np.isin(range(WIDTH), params.allowed_token_ids or range(WIDTH)) for params in all_params]
    metadata = dataclasses.replace(
        sampling_metadata(batch),
        max_num_logprobs=-1,
        logitsprocs=logits_processor.LogitsProcessors(processors),
        allowed_token_ids_mask=torch.tensor(np.array(forbidden)),
        bad_words_token_ids={
            row: params.bad_words_token_ids
            for row, params in enumerate(all_params)
            if params.bad_words_token_ids
        },
    )
    output = VllmSampler("processed_logprobs")(torch.tensor(batch.logits), metadata)
    return output.sampled_token_ids[:, 0].numpy(), output.logprobs_tensors.logprobs.numpy()


@pytest.mark.parametrize("seed", range(12))
def test_processed_logprobs(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2.5, (ROWS, WIDTH)).astype(np.float32)
    logits[:, EOS] += 6
    requests = [random_request(rng, row) for row in logits]
    vllm_params, prompt_ids, output_ids = map(list, zip(*requests, strict=True))
    batch = Batch(logits, WIDTH, list(map(from_vllm, vllm_params)), prompt_ids, output_ids, None)
    expected_ids, expected = run_vllm(requests, batch)

    state = SAMPLER.init(batch.params, prompt_ids, output_ids=output_ids)
    output = SAMPLER.sample(state, logits, max_logprobs=0)
    token_ids, greedy = np.asarray(output.token_ids), batch.column("temperature") == 0
    assert 0 < greedy.sum() < ROWS
    np.testing.assert_array_equal(token_ids[greedy], expected_ids[greedy])
    np.testing.assert_allclose(output.logprobs, expected[range(ROWS), token_ids], atol=1e-4)
    # This compares the places of -inf too, which are the tokens that truncation and the masks removed.
    distribution = np.asarray(SAMPLER.log_distribution(state, logits))
    np.testing.assert_allclose(distribution[~greedy], expected[~greedy], atol=1e-4, rtol=1e-5)
