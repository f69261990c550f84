import pytest

from examples.duplex_chat import LISTEN, converse
from jax_sampling_models import load

pytestmark = [pytest.mark.slow, pytest.mark.real_padding]


@pytest.mark.real_model
def test_it_listens_once_for_each_chunk_is_interrupted_and_answers():
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    greeting, story, interruption, answer = converse(model)
    listen = model.tokenizer.encode(LISTEN, add_special_tokens=False)
    assert [(segment.token_ids, segment.text) for segment in (greeting, interruption)] == [(listen, "")] * 2
    assert (len(story.token_ids), story.finish_reason) == (12, "abort")
    assert "Paris" in answer.text
