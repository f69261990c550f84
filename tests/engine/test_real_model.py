import pytest

import jax_sampling as js
from jax_sampling_models import load

pytestmark = pytest.mark.real_model


def test_sixteen_children_run_their_prompt_through_the_model_once():
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with js.Engine(model, 16, max_length=128) as engine:
        (result,) = engine.chat([messages], js.SamplingParams(n=16, seed=0, temperature=0.5, max_tokens=8))
        length, statistics = len(result.prompt_token_ids), engine.statistics
    assert statistics.prompt_tokens_computed == length - 1 + 16
    assert statistics.prompt_tokens_reused == 16 * (length - 1)
    assert sum("Paris" in output.text for output in result.outputs) >= 12
