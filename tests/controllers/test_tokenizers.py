"""Text in mid-output gets the tokenizer's own ids, on every kind of tokenizer."""

import json
import re

import jsonschema
import numpy as np
import pytest

from jax_sampling.controllers import Chain, Choice, Context, JsonSchema, Regex, ThinkingBudget
from jax_sampling.params import SamplingParams
from tests.controllers.grammars.schemas import SCHEMAS
from tests.controllers.loop import PieceTokenizer, noise, prefer, run_one
from tests.controllers.real_tokenizers import KINDS, SENTENCEPIECE, tokenizer_like

pytestmark = pytest.mark.oldest


def context_of(tokenizer):
    return Context(tokenizer=tokenizer, prompt_ids=(), params=SamplingParams(), stop_token_ids=frozenset())


def written(controller, tokenizer, *favourites, **options):
    """The pieces from a model that likes these best, and then the lowest ids, which are the bytes."""
    logits = prefer(*tokenizer.ids(*favourites), size=len(tokenizer.token_bytes))
    result = run_one(controller, logits, tokenizer, **{"eos": [tokenizer.eos], "max_tokens": 60, **options})
    assert (result.reason, result.error) == ("stop", None)
    return [piece.replace("Ġ", "▁") for piece in tokenizer.show(result.token_ids)]


@pytest.mark.parametrize("kind", SENTENCEPIECE)
@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("", []),
        ("7", ["7"]),
        ("yes yes", ["yes", "▁yes"]),
        (" yes", ["▁yes"]),
        ("  yes ", ["▁", "▁yes", "▁"]),
        ("\nID", ["<0x0A>", "ID"]),
        ("日語", ["<0xE6>", "<0x97>", "<0xA5>", "語"]),
        ("yes</s>yes", ["yes", "</s>", "yes"]),
        ("</s> yes", ["</s>", "▁yes"]),
    ],
)
def test_encode_adds_no_space(kind, text, pieces):
    tokenizer = tokenizer_like(kind)
    assert tokenizer.show(context_of(tokenizer).encode(text)) == pieces


def test_encode_keeps_what_the_tokenizer_normalizes():
    assert context_of(tokenizer_like("qwen3")).encode("e\u0301") == list("é".encode())


def test_a_long_text_with_many_added_tokens_is_encoded_in_linear_work():
    tokenizer, lengths = tokenizer_like("llama2 with added"), []

    class Counting:
        token_bytes, special_token_ids = tokenizer.token_bytes, tokenizer.special_token_ids

        def encode(self, text, **options):
            lengths.append(len(text))
            return tokenizer.encode(text, **options)

    work = []
    for count in (20, 200):
        lengths.clear()
        token_ids = context_of(Counting()).encode(("yes" + " yes" * 80 + "<think>") * count)
        assert tokenizer.show(token_ids) == ["yes", *["▁yes"] * 80, "<think>"] * count
        work.append(sum(lengths))
    assert work[1] < 12 * work[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_word_is_banned_with_and_without_a_space(kind):
    tokenizer = tokenizer_like(kind)
    banned = SamplingParams(bad_words=["bad"]).for_sampler(tokenizer).bad_token_sequences
    assert sorted([tokenizer.token_bytes[i] for i in ids] for ids in banned) == [[b" bad"], [b"bad"]]


def test_bad_words_need_only_encode():
    class Bare:
        def encode(self, text, *, add_special_tokens=True):
            return list(text.encode())

    assert set(SamplingParams(bad_words=["a"]).for_sampler(Bare()).bad_token_sequences) == {(97,), (32, 97)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fast_forward", [True, False])
@pytest.mark.parametrize(
    ("pattern", "pieces"),
    [
        ("ID-2024-[a-z]", ["ID", "-", "20", "24", "-", "x"]),
        ("[a-z]-ID yes", ["x", "-", "ID", "▁yes"]),
        (" yes  ID", ["▁yes", "▁", "▁ID"]),
        ("-b[a-z]", ["-", "b", "x"]),  # "b" is left to the model, since it could be the start of "ba".
    ],
)
def test_forced_text_has_the_tokenizers_ids(kind, fast_forward, pattern, pieces):
    assert written(Regex(pattern, fast_forward=fast_forward), tokenizer_like(kind), "x") == pieces


@pytest.mark.parametrize("kind", SENTENCEPIECE)
@pytest.mark.parametrize("fast_forward", [True, False])
def test_forced_text_after_a_character_in_bytes(kind, fast_forward):
    grammar = Regex("(日|本)語-ID(é|ê)-yes", fast_forward=fast_forward)
    pieces = written(grammar, tokenizer_like(kind), "<0xA9>")
    assert pieces == ["<0xE6>", "<0x97>", "<0xA5>", "語", "-", "ID", "<0xC3>", "<0xA9>", "-", "yes"]


@pytest.mark.parametrize("kind", ["llama2 with added", "mistral with added", "qwen3"])
def test_an_added_token_is_text_to_a_grammar_and_a_special_one_is_not(kind):
    tokenizer = tokenizer_like(kind)
    assert written(Choice(["yes<think>ID<think> ID"]), tokenizer) == [
        "yes",
        "<think>",
        "ID",
        "<think>",
        "▁ID",
    ]
    text = f"yes{tokenizer.pieces[tokenizer.eos]}yes"
    pieces = written(Choice([text]), tokenizer)
    assert "".join(pieces) == text
    assert pieces[0] == pieces[-1] == "yes"
    assert len(pieces) > 3


def test_forced_text_that_has_no_token_is_an_error():
    result = run_one(Regex("1x2"), prefer(2))
    assert result.token_ids == [1]
    assert result.error.endswith("the tokenizer cannot spell what must come next")


def test_forced_text_is_never_normalized():
    tokenizer = tokenizer_like("qwen3")
    pieces = written(Choice(["yes e\u0301 yes"]), tokenizer)
    assert pieces == ["yes", "▁", *tokenizer.show("e\u0301".encode()), "▁yes"]


@pytest.mark.parametrize("kind", ["llama2", "mistral with added", "qwen3"])
def test_every_finished_output_is_valid(kind):
    tokenizer = tokenizer_like(kind)
    options = {"eos": [tokenizer.eos], "max_tokens": 400}
    for seed, schema in enumerate(list(SCHEMAS.values())[:12]):
        logits = noise(seed, len(tokenizer.token_bytes), {tokenizer.eos: 3, tokenizer.ids('"')[0]: 3})
        result = run_one(JsonSchema(schema), logits, tokenizer, **options)
        assert (result.reason, result.error) == ("stop", None)
        text = tokenizer.text(result.token_ids).removesuffix(tokenizer.pieces[tokenizer.eos])
        jsonschema.validate(json.loads(text), schema)
        result = run_one(Regex(r"(.{3} ID é){3}"), logits, tokenizer, **options)
        assert re.fullmatch(r"(.{3} ID é){3}", tokenizer.text(result.token_ids))


@pytest.mark.parametrize("kind", KINDS)
def test_thinking_markers_have_no_stray_space(kind):
    pieces = written(Chain(ThinkingBudget(1), Choice(["yes"])), tokenizer_like(kind), "x")
    if kind in ("llama2", "mistral"):
        assert pieces == ["<", "think", ">", "x", "</", "think", ">", "yes"]
    else:
        assert pieces == ["<think>", "x", "</think>", "yes"]


@pytest.mark.parametrize(
    ("kind", "expected"), [("llama2", ["<", "/", "think", ">", "yes"]), ("qwen3", ["<", "</think>", "yes"])]
)
def test_a_begun_marker_is_finished_unless_it_has_a_token_of_its_own(kind, expected):
    tokenizer = tokenizer_like(kind)
    chain = Chain(ThinkingBudget(1), Choice(["yes"]))
    assert written(chain, tokenizer, "<", prompt=context_of(tokenizer).encode("<think>")) == expected


def test_a_marker_that_cannot_be_spelled_is_an_error():
    result = run_one(ThinkingBudget(0, opening="0", closing="x"), prefer(1))
    assert "closing must be text that the tokenizer can spell, got 'x'" in result.error


@pytest.mark.parametrize("kind", ["llama2", "qwen3"])
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(
    ("budget", "thought"), [(3, "日"), (4, "日本"), (5, "日本"), (6, "日本"), (7, "日本😀")]
)
def test_a_budget_ends_on_a_whole_character(kind, drafts, budget, thought):
    tokenizer = tokenizer_like(kind)
    wanted = [tokenizer.token_bytes.index(bytes([byte])) for byte in "日本😀語".encode() * 3]
    result = run_one(
        Chain(ThinkingBudget(budget), Choice(["yes"])),
        lambda output, attempt: np.eye(len(tokenizer.token_bytes))[wanted[len(output)]],
        tokenizer,
        prompt=context_of(tokenizer).encode("<think>"),
        drafter=(lambda output: wanted[len(output) :][:4]) if drafts else None,
        max_tokens=30,
    )
    assert tokenizer.text(result.token_ids) == f"{thought}</think>yes"


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({}, [2, 5, 4]),
        ({"stop_token_ids": [4, 5]}, [2]),
        ({"allowed_token_ids": [2, 3, 6]}, [2]),
        ({"logit_bias": {5: -np.inf}}, [2, 4, 4]),
    ],
)
def test_past_the_budget_a_character_is_finished_if_it_can_be_and_no_other_begun(fields, thought):
    tokenizer = PieceTokenizer(["[", "]", b"\xe6", b"\x97\xa5\xe6", b"\x97", b"\xa5", "x"])

    def logits(output, attempt):
        return prefer(2, 3, 6, *([5, 4] if len(output) == 1 else [4, 5]), size=7)(output, attempt)

    result = run_one(ThinkingBudget(1, opening=0, closing=1), logits, tokenizer, **fields)
    assert result.token_ids[: len(thought) + 1] == [*thought, 1]
