import datetime

import numpy as np
import pytest
import tokenizers

from jax_sampling_models import Tokenizer
from jax_sampling_models.files import Checkpoint
from tests.models.checkpoints import (
    MERGES,
    byte_level_tokenizer,
    edit_json,
    sentencepiece_tokenizer,
    write_checkpoint,
    write_json,
)

TEXT = " the café\t\x00\x7f\xa0\xad 日本語 🙂\r\n  ▁"
HELLO = [{"role": "user", "content": "Hi"}]

# The templates here show one feature each, and leave out the rest. test_chats.py tests the warnings.
pytestmark = [
    pytest.mark.filterwarnings("ignore:the chat template (leaves out|never reads)"),
    pytest.mark.oldest,
]


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path)


def read(folder, **settings):
    edit_json(folder / "tokenizer_config.json", **settings)
    return Tokenizer(Checkpoint(folder))


def spell(tokenizer, token_ids):
    return b"".join(tokenizer.token_bytes[token_id] for token_id in token_ids)


def test_byte_level_tokens(folder):
    tokenizer = read(folder)
    assert tokenizer.token_bytes[:256] == tuple(bytes([byte]) for byte in range(256))
    assert tokenizer.encode("é the<|im_end|><think>") == [262, 258, 266, 267]
    assert tokenizer.token_bytes[266:] == (b"<|im_end|>", b"<think>", b"</think>")
    assert tokenizer.special_token_ids == {264, 265, 266}
    assert spell(tokenizer, tokenizer.encode(TEXT)) == TEXT.encode()


def test_sentencepiece_tokens(folder):
    write_json(folder / "tokenizer.json", sentencepiece_tokenizer())
    tokenizer = read(folder)
    assert tokenizer.encode("hi é\n") == [1, 264, 259, 262, 3 + ord("\n")]
    assert tokenizer.encode("hi", add_special_tokens=False) == [264]
    assert tokenizer.special_token_ids == {0, 1, 2}
    assert spell(tokenizer, tokenizer.encode(TEXT)) == b"<s> " + TEXT.replace("▁", " ").encode()


@pytest.mark.parametrize("specification", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_a_file_as_the_installed_library_saves_it(folder, specification):
    path = folder / "tokenizer.json"
    write_json(path, specification())
    original = read(folder)
    tokenizers.Tokenizer.from_file(str(path)).save(str(path))
    saved = read(folder)
    assert (saved.token_bytes, saved.special_token_ids) == (original.token_bytes, original.special_token_ids)
    assert saved.encode(TEXT) == original.encode(TEXT)


def test_the_pipeline_of_llama_3_and_qwen(folder):
    specification = byte_level_tokenizer()
    byte_level = specification["decoder"] | {"use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)"}, "behavior": "Isolated"}
    template = sentencepiece_tokenizer()["post_processor"]
    template["special_tokens"]["<s>"] |= {"ids": [264], "tokens": ["<|endoftext|>"]}
    edit_json(
        folder / "tokenizer.json",
        normalizer={"type": "NFC"},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [split | {"invert": False}, byte_level]},
        post_processor={"type": "Sequence", "processors": [byte_level, template]},
        model=specification["model"] | {"merges": [" ".join(pair) for pair in MERGES], "ignore_merges": True},
    )
    assert read(folder).encode("e\u0301 the7") == [264, 262, 258, ord("7")]


def test_a_metaspace_pipeline(folder):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, metaspace]}
    changes = {"normalizer": None, "pre_tokenizer": metaspace, "decoder": decoder}
    write_json(folder / "tokenizer.json", sentencepiece_tokenizer() | changes)
    tokenizer = read(folder)
    assert [tokenizer.token_bytes[i] for i in tokenizer.encode("hi hi!")] == [b"<s>", b" hi", b" hi", b"!"]


def test_a_token_added_in_the_settings_alone_keeps_its_literal_text(folder):
    tokenizer = read(folder, added_tokens_decoder={"269": {"content": "né Ġ", "special": False}})
    assert tokenizer.encode("né Ġ") == [269]
    assert tokenizer.token_bytes[269] == "né Ġ".encode()


def test_a_token_named_in_the_settings_is_special(folder):
    assert read(folder, pad_token={"content": "<think>"}).special_token_ids == {264, 265, 266, 267}


def test_truncation_and_padding_are_not_inherited(folder):
    edit_json(
        folder / "tokenizer.json",
        truncation={"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        padding={
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "x",
        },
    )
    assert read(folder).encode("wxyz") == list(b"wxyz")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True}}, "WordPiece"),
        ({"model": {}}, "tokenizer.json is not usable"),
    ],
)
def test_an_unusable_tokenizer_is_refused(folder, changes, message):
    edit_json(folder / "tokenizer.json", **changes)
    with pytest.raises(ValueError, match=message):
        read(folder)


def test_text_must_be_unicode(folder):
    with pytest.raises(ValueError, match="lone surrogate at 1"):
        read(folder).encode("a\ud800")
    with pytest.raises(TypeError, match="not bytes"):
        read(folder).encode(b"a")


def test_the_generation_prompt_is_on_by_default(folder):
    turn = "<|im_start|>user\nHi<|im_end|>\n"
    assert read(folder).render_chat(HELLO) == turn + "<|im_start|>assistant\n"
    assert read(folder).render_chat(HELLO, add_generation_prompt=False) == turn


def test_the_template_file_wins(folder):
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n{{ eos_token }}")
    assert read(folder).render_chat(HELLO) == "Hi\n<|im_end|>"


def test_named_templates(folder):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools[0] }}"}]
    tokenizer = read(folder, chat_template=templates)
    assert (tokenizer.render_chat(HELLO), tokenizer.render_chat(HELLO, tools=["saw"])) == ("plain", "saw")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for i in range(5) %}{{ i }}{% if i == 1 %}{% break %}{% endif %}{% endfor %}", "01"),
        ("  {% if tools is none %}\nx{% endif %}", "x"),
        ("{% generation %}{{ enable_thinking }}{% endgeneration %}", "False"),
    ],
)
def test_what_real_templates_use(folder, template, expected):
    assert read(folder, chat_template=template).render_chat(HELLO, enable_thinking=False) == expected


def test_templates_can_read_the_date(folder):
    before = datetime.date.today()
    text = read(folder, chat_template="{{ strftime_now('%Y-%m-%d') }}").render_chat(HELLO)
    assert before <= datetime.date.fromisoformat(text) <= datetime.date.today()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "the chat template failed"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_spoils_only_chats(folder, template, message):
    tokenizer = read(folder, chat_template=template)
    with pytest.raises(ValueError, match=message):
        tokenizer.render_chat(HELLO)
    assert tokenizer.encode("x") == [ord("x")]


@pytest.mark.parametrize("messages", ["Hi", [], HELLO[0], ["Hi"], [{"role": "user", "text": "Hi"}]])
def test_malformed_messages_are_refused(folder, messages):
    with pytest.raises(ValueError, match=r"^messages"):
        read(folder).render_chat(messages)


@pytest.mark.parametrize("content", [None, 5, {"text": "Hi"}, [{"type": "image_url"}], [{"type": "text"}]])
def test_content_that_is_not_text_is_refused_and_not_printed(folder, content):
    tokenizer = read(folder, chat_template="{{ messages[0].content }}")
    with pytest.raises(ValueError, match=r"the content of messages\[0\] must be text"):
        tokenizer.render_chat([{"role": "user", "content": content}])


def test_tools_may_answer_with_data_and_calls_need_no_content(folder):
    tokenizer = read(folder, chat_template="{{ messages[1].content | tojson }}")
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "now"}]}
    assert tokenizer.render_chat([call, {"role": "tool", "content": {"hour": 5}}]) == '{"hour": 5}'


@pytest.mark.parametrize("specification", [byte_level_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("text", [TEXT, "hi é", ""])
def test_decode_agrees_with_the_library(folder, specification, skips, text):
    write_json(folder / "tokenizer.json", specification())
    tokenizer, library = read(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    token_ids = [*tokenizer.encode(text), tokenizer.eos_token_id or 2]
    library = library if hasattr(library, "decode") else library.compile()
    expected = library.decode(token_ids, skip_special_tokens=skips)
    assert tokenizer.decode(token_ids, skip_special_tokens=skips) == expected
    assert tokenizer.decode(np.array(token_ids), skip_special_tokens=skips) == expected


def test_decode_takes_one_id_and_refuses_what_is_no_id(folder):
    tokenizer = read(folder)
    assert [tokenizer.decode(each) for each in (97, np.int32(97), [np.int64(97), 0xC3])] == [
        "a",
        "a",
        "a\ufffd",
    ]
    for bad, message in [([-1], "padding"), ([269], "from 0 to 268"), ([[1]], "an integer"), ("a", "a list")]:
        with pytest.raises((TypeError, ValueError), match=message):
            tokenizer.decode(bad)


def test_apply_chat_template_has_the_defaults_of_transformers(folder):
    template = "{{ messages[0].content }}{% if add_generation_prompt %}>{% endif %}"
    tokenizer = read(folder, chat_template=template)
    assert tokenizer.apply_chat_template(HELLO) == list(b"Hi")
    assert tokenizer.apply_chat_template(HELLO, return_dict=False, padding=False) == list(b"Hi")
    for name, value in {"return_tensors": "np", "return_dict": True, "max_length": 1}.items():
        with pytest.raises(TypeError, match=f"{name}=.* is not supported"):
            tokenizer.apply_chat_template(HELLO, **{name: value})
    with pytest.raises(ValueError, match="messages must be a list"):
        tokenizer.apply_chat_template(HELLO[0])
    assert (
        tokenizer.apply_chat_template([HELLO] * 2, tokenize=False, add_generation_prompt=True) == ["Hi>"] * 2
    )
