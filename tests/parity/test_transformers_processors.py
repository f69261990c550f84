"""What is drawn from, against transformers' logits processors in the same order."""

import numpy as np
import pytest
import torch
import transformers

import jax_sampling as js

ROWS, WIDTH = 32, 500
SAMPLER = js.Sampler(WIDTH)

# Each field's processor, and a random value for it.
FIELDS = {
    "no_repeat_ngram_size": (transformers.NoRepeatNGramLogitsProcessor, lambda rng: int(rng.integers(1, 5))),
    "repetition_penalty": (transformers.RepetitionPenaltyLogitsProcessor, lambda rng: rng.uniform(0.5, 2)),
    "temperature": (transformers.TemperatureLogitsWarper, lambda rng: rng.uniform(0.3, 2)),
    "min_p": (transformers.MinPLogitsWarper, lambda rng: rng.uniform(0, 0.3) ** 2),
    "top_k": (transformers.TopKLogitsWarper, lambda rng: int(WIDTH ** rng.random())),
    "top_p": (transformers.TopPLogitsWarper, lambda rng: rng.uniform(0.05, 0.99)),
    "typical_p": (transformers.TypicalLogitsWarper, lambda rng: rng.uniform(0.05, 0.99)),
    "epsilon_cutoff": (transformers.EpsilonLogitsWarper, lambda rng: 10 ** rng.uniform(-4, -0.05)),
    "eta_cutoff": (transformers.EtaLogitsWarper, lambda rng: 10 ** rng.uniform(-4, -0.05)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "names", [*([name] for name in FIELDS), ["temperature", "typical_p"], list(FIELDS)], ids="+".join
)
def test_log_distribution(names, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2.5, (ROWS, WIDTH)).astype(np.float32)
    # So few different tokens that n-grams repeat, also across the end of the prompt.
    texts = [rng.choice(np.argsort(-row)[:3], rng.integers(2, 60)).tolist() for row in logits]
    splits = [rng.integers(1, len(text) + 1) for text in texts]
    values = [{name: FIELDS[name][1](rng) for name in names} for _ in range(ROWS)]

    expected = []
    for row, text, fields in zip(logits, texts, values, strict=True):
        processors = transformers.LogitsProcessorList(
            FIELDS[name][0](value) for name, value in fields.items()
        )
        expected.append(processors(torch.tensor([text]), torch.tensor(row[None]))[0].log_softmax(-1).numpy())
    state = SAMPLER.init(
        [js.SamplingParams(**fields) for fields in values],
        [text[:split] for text, split in zip(texts, splits, strict=True)],
        output_ids=[text[split:] for text, split in zip(texts, splits, strict=True)],
    )
    assert not np.allclose(expected, torch.tensor(logits).log_softmax(-1), atol=0.1)
    np.testing.assert_allclose(SAMPLER.log_distribution(state, logits), expected, atol=1e-4, rtol=1e-5)
