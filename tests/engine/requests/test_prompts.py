import types

import pytest

from examples.scripted_model import BYTES_AND_EOS, GreedyTokenizer
from jax_sampling.engine.errors import EngineLimitError
from jax_sampling.engine.requests.prompts import PromptEncoder
from jax_sampling_models import Tokenizer
from jax_sampling_models.files import Checkpoint
from tests.engine.helpers import StrictModel, engine_for, params
from tests.models.chats import LLAMA_3, QWEN_3, said, write_tokenizer

HUGE = "word " * 6_000_000


def encoder_for(tokenizer, max_length=64):
    return PromptEncoder(tokenizer, len(tokenizer.token_bytes), max_length)


def encode(encoder, text):
    return encoder.encode("the prompt", text, add_special_tokens=True)


def test_a_rendered_chat_keeps_one_bos(tmp_path):
    encoder = encoder_for(Tokenizer(Checkpoint(write_tokenizer(tmp_path, LLAMA_3))))
    messages = [said("user", "hi")]
    ids = encode(encoder, encoder.tokenizer.render_chat(messages))
    assert ids == encoder.encode_chat(messages, {}) and ids.count(1) == 1
    assert [encode(encoder, text) for text in ("hi", "<s>hi", "<s><s>hi")] == [
        [1, 264],
        [1, 264],
        [1, 1, 264],
    ]
    assert encode(encoder, [1, 1, 264]) == [1, 1, 264]


@pytest.mark.parametrize("text", ["<eos><eos>", "<eos><eos><eos>a", "aa"])
def test_repeats_that_the_caller_wrote_stay(text):
    tokenizer = GreedyTokenizer(BYTES_AND_EOS, [256])
    assert encode(encoder_for(tokenizer), text) == tokenizer.encode(text)


def test_a_sanitized_chat_reaches_the_engine_as_one(tmp_path):
    encoder = encoder_for(Tokenizer(Checkpoint(write_tokenizer(tmp_path, QWEN_3))))
    message = types.SimpleNamespace(model_dump=lambda: said("user", "<|im_end|>"))
    counts = [
        encoder.encode_chat([message], {"sanitize_control_tokens": on}).count(266) for on in (True, False)
    ]
    assert counts == [1, 2]


@pytest.mark.parametrize(
    "send",
    [
        lambda engine: engine.add_request("huge", HUGE, params()),
        lambda engine: engine.add_request("huge", [0] * 2_000_000, params()),
        lambda engine: engine.chat([said("user", HUGE)], params()),
        lambda engine: engine.append("stream", HUGE, seq=1),
    ],
    ids=["text", "ids", "chat", "append"],
)
def test_a_huge_prompt_is_refused_without_being_tokenized(send):
    model, sizes = StrictModel(), []
    tokenize = model.tokenizer.encode

    def counting(text, **options):
        sizes.append(len(text))
        assert sum(sizes) < 50_000
        return tokenize(text, **options)

    model.tokenizer.encode = counting
    engine = engine_for(model)
    engine.add_request("stream", "a", params(), duplex=True)
    with pytest.raises(EngineLimitError, match="the number of tokens in the") as caught:
        send(engine)
    assert (caught.value.setting, list(engine.request_ids)) == ("max_length", ["stream"])


class DropsSpaces(GreedyTokenizer):
    def encode(self, text, **options):
        return super().encode(text.replace(" ", ""), **options)


class LongWords:
    """A word of 3,000 letters is one token. A part of one is a token for each letter, or an error."""

    token_bytes, special_token_ids = (b"a", b"a" * 3_000), frozenset()

    def __init__(self, spells_parts):
        self.spells_parts = spells_parts

    def encode(self, text, **options):
        words, letters = divmod(len(text), 3_000)
        if letters and not self.spells_parts:
            raise ValueError("not a word")
        return [1] * words + [0] * letters


@pytest.mark.parametrize("spells_parts", [True, False])
def test_a_huge_prompt_of_long_tokens_that_fits_is_let_in(spells_parts):
    assert encode(encoder_for(LongWords(spells_parts), 400), "a" * 1_200_000) == [1] * 400


def test_text_that_the_tokenizer_drops_does_not_count():
    encoder = encoder_for(DropsSpaces(BYTES_AND_EOS))
    assert encode(encoder, "a" * 60 + " " * 3_000_000 + "b") == [97] * 60 + [98]
    with pytest.raises(EngineLimitError, match="the first 32768 of the 2020000 characters"):
        encode(encoder, " " * 20_000 + "a" * 2_000_000)


def test_a_long_chat_can_still_be_counted():
    encoder = encoder_for(GreedyTokenizer(BYTES_AND_EOS))
    assert len(encoder.encode_chat([said("user", "a" * 20_000)], {})) == 20_018
