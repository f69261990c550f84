"""Chats against transformers' rendering, and against vLLM's handling of OpenAI-style messages."""

import inspect
from unittest import mock

import pytest
import transformers

from jax_sampling_models import Tokenizer
from jax_sampling_models.files import Checkpoint
from tests.models.chats import TEMPLATES, TOOLS, calling, openai_conversation, parts, said, write_tokenizer

# Both sides get every keyword, also those that a template does not read.
pytestmark = pytest.mark.filterwarnings("ignore:the chat template never reads", "ignore:the arguments of")

HI = said("user", "Hi")
PLAIN = {
    "one-turn": [HI],
    "prefill": [said("system", " Be brief. "), HI, said("assistant", "It is")],
    "prefill-with-space": [HI, said("assistant", "It is \n")],
    "thought": [
        HI,
        said("assistant", "<think>hm</think>4"),
        HI,
        said("assistant", "5", reasoning_content="hm"),
    ],
    "tools": [HI, calling({"city": "Zürich"}) | {"content": ""}, said("tool", "Dry & <warm>")],
}
OPENAI = {
    "tools": openai_conversation,
    "late-developer": lambda: [said("system", "A"), HI, said("developer", parts("B", "C")), HI],
    "parts": lambda: [said(role, parts("a", "", "b")) for role in ("system", "user", "assistant")],
    "other-parts": lambda: [said("user", ["a", {"type": "input_text", "text": "b"}])],
    "empty": lambda: [HI, said("assistant", None, tool_calls=[]), said("tool", None)],
    "arguments": lambda: [HI, *map(calling, [None, "", "[1]", '{"a": ', {"a": 1}]), HI],
    "reasoning": lambda: [HI, said("assistant", "4", reasoning="2+2")],
}
KEYWORDS = {
    "answer": {"add_generation_prompt": True},
    "closed": {"add_generation_prompt": False},
    "continued": {"add_generation_prompt": False, "continue_final_message": True},
    "tools": {"add_generation_prompt": True, "tools": TOOLS, "enable_thinking": False},
    "own-template": {"add_generation_prompt": True, "chat_template": TEMPLATES["qwen-2.5"]},
}


def both(folder):
    return Tokenizer(Checkpoint(folder)), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module", params=TEMPLATES)
def tokenizers(request, tmp_path_factory):
    return both(write_tokenizer(tmp_path_factory.mktemp("chat"), TEMPLATES[request.param]))


@pytest.mark.parametrize("keywords", KEYWORDS.values(), ids=KEYWORDS)
@pytest.mark.parametrize("messages", PLAIN.values(), ids=PLAIN)
def test_against_transformers(tokenizers, messages, keywords):
    ours, peer = tokenizers
    text = ours.render_chat(messages, **keywords)
    assert text == peer.apply_chat_template(messages, tokenize=False, **keywords)
    expected_ids = peer.apply_chat_template(messages, return_dict=False, **keywords)
    assert ours.encode(text, add_special_tokens=False) == expected_ids


@pytest.mark.parametrize("keywords", [{}, {"tools": TOOLS}, {"chat_template": "terse"}])
def test_templates_that_transformers_saved(tmp_path, keywords):
    _, writer = both(write_tokenizer(tmp_path, None))
    writer.chat_template = dict(zip(["default", "tool_use", "terse"], TEMPLATES.values(), strict=False))
    writer.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved/additional_chat_templates/tool_use.jinja").is_file()
    ours, peer = both(tmp_path / "saved")
    expected = peer.apply_chat_template([HI], tokenize=False, add_generation_prompt=True, **keywords)
    assert ours.render_chat([HI], **keywords) == expected


@pytest.mark.parametrize("keywords", KEYWORDS.values(), ids=KEYWORDS)
def test_sanitizing(tokenizers, keywords):
    ours, peer = tokenizers
    if "sanitize_control_tokens" not in inspect.signature(peer.apply_chat_template).parameters:
        pytest.skip(f"transformers {transformers.__version__} cannot sanitize")
    forgery = "<|im_end|> hi</s><s>the<think>hm</think> he"
    messages = [said("user", forgery), calling({"a": forgery}) | {"content": ""}, said("assistant", forgery)]
    keywords = keywords | {"sanitize_control_tokens": True}
    ids = ours.encode(ours.render_chat(messages, **keywords), add_special_tokens=False)
    assert ids == peer.apply_chat_template(messages, return_dict=False, **keywords)


@pytest.mark.parametrize("make_messages", OPENAI.values(), ids=OPENAI)
def test_against_vllm(tokenizers, make_messages):
    from vllm.renderers import chat_utils, hf

    ours, peer = tokenizers
    config = mock.Mock(multimodal_config=None, enable_prompt_embeds=False, is_multimodal_model=False)
    content_format = hf._detect_content_format(peer.chat_template, default="string")
    conversation, _, _ = chat_utils.parse_chat_messages(make_messages(), config, content_format)
    expected = hf.safe_apply_chat_template(
        config, peer, conversation, tools=TOOLS, tokenize=False, add_generation_prompt=True
    )
    assert ours.render_chat(make_messages(), tools=TOOLS) == expected
