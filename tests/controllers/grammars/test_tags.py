"""Structural tags, any JSON, and `response_format`, with markers as text and as tokens."""

import json
import re

import jsonschema
import pytest

from jax_sampling.controllers import (
    AnyJson,
    Chain,
    GrammarLimits,
    StructuralTags,
    Tag,
    ThinkingBudget,
)
from jax_sampling.controllers.grammars.response_format import from_response_format
from tests.controllers.grammars.schemas import FLAG, SMALL, record
from tests.controllers.grammars.scripts import TOKENIZERS, written
from tests.controllers.loop import EOS, TEXT, noise, run_one

pytestmark = pytest.mark.oldest

every_tokenizer = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
CALL = Tag("<tool_call>", {"const": 7}, "</tool_call>")
FUNCTIONS = [Tag("<f=a>", record(on=FLAG), "</f>"), Tag("<f=b>", SMALL, ";")]


def allows(grammar, text, tokenizer=TEXT):
    return written(grammar, text, tokenizer) == text


@every_tokenizer
@pytest.mark.parametrize("fast_forward", [True, False])
def test_text_is_free_and_a_trigger_forces_its_tag(tokenizer, fast_forward):
    grammar = StructuralTags([CALL], fast_forward=fast_forward)
    grammar.validate()
    call = "<tool_call>7</tool_call>"
    for text in ["", "é <tool_ca\n{", call, f"a{call}{call}\nb <{call}c"]:
        assert allows(grammar, text, tokenizer)
    assert written(grammar, "a<tool_call>no", tokenizer) == f"a{call}"


@pytest.mark.parametrize("kind", ["added", "special"])
def test_markers_that_have_tokens_are_written_as_those(kind):
    tokenizer = TOKENIZERS[kind]
    ids = written(StructuralTags([CALL]), "a<tool_call>", tokenizer, as_ids=True)
    assert tokenizer.show(ids) == ["a", "<tool_call>", "7", "</tool_call>", "<|im_end|>"]


@pytest.mark.parametrize("kind", ["added", "special"])
def test_spelling_a_marker_out_is_no_way_around_the_schema(kind):
    text = written(StructuralTags([CALL]), "<tool_call>no", TOKENIZERS[kind], by_bytes=True)
    assert text == "<tool_call>7</tool_call>"


@every_tokenizer
@pytest.mark.parametrize("trigger", ["\n", "\n<tool", "\n<tool_call>", "\n<tool_call>x"])
def test_a_trigger_may_end_before_within_or_after_a_token(tokenizer, trigger):
    grammar = StructuralTags([Tag("\n<tool_call>x=", FLAG, "!</tool_call>!")], [trigger])
    assert allows(grammar, "a\n<tool_call>x=true!</tool_call>!b", tokenizer)
    assert not allows(grammar, "a\n<tool_call>x=1", tokenizer)


def test_an_end_marker_may_be_a_stop_id():
    tokenizer = TOKENIZERS["special"]
    grammar = StructuralTags([Tag("<tool_call>", {"const": 7}, "<|im_end|>")])
    ids = written(grammar, "<tool_call>", tokenizer, as_ids=True)
    assert tokenizer.show(ids) == ["<tool_call>", "7", "<|im_end|>"]


def test_tags_share_a_trigger_and_one_without_a_tag_is_never_written():
    grammar = StructuralTags(FUNCTIONS, ["<f=", "<g="])
    assert allows(grammar, 'x<f=b>12;<g<f=a>{"on": true}</f>')
    for text in ["<f=c>", "<f=b>301;", '<f=b>{"on": true};', "<f=b>1</f>", "<f=", "<g="]:
        assert not allows(grammar, text)
    assert allows(StructuralTags(FUNCTIONS), "<f=c>")


def test_a_trigger_that_starts_another_serves_both():
    grammar = StructuralTags([Tag("[", FLAG, "]"), Tag("[[", SMALL, "]]")])
    assert allows(grammar, "[true] [[3]]")
    assert not allows(grammar, "[3]")


@pytest.mark.parametrize("seed", range(6))
def test_random_outputs_hold_only_valid_tags(seed):
    def logits(output, attempt):
        values = noise(seed, favour={EOS: 50 if len(output) > 120 else -50})(output, attempt)
        typed = bytes(i for i in output[-2:] if i < 256)
        values[ord("=" if typed == b"<f" else "f" if typed.endswith(b"<") else "<")] += 6
        return values

    result = run_one(StructuralTags(FUNCTIONS, ["<f="]), logits, TEXT, eos=[EOS], max_tokens=300)
    text = TEXT.decode(result.token_ids)
    found = {0: re.findall("<f=a>(.*?)</f>", text), 1: re.findall("<f=b>(.*?);", text)}
    assert result.reason == "stop"
    assert len(found[0]) + len(found[1]) == text.count("<f=") > 0
    for index, bodies in found.items():
        for body in bodies:
            jsonschema.validate(json.loads(body), FUNCTIONS[index].schema)


@every_tokenizer
def test_a_trigger_counts_only_after_the_thought(tokenizer):
    chain = Chain(ThinkingBudget(40), StructuralTags([CALL]))
    thought = "<think>use <tool_call>?</think>"
    assert written(chain, f"{thought}a<tool_call>", tokenizer) == f"{thought}a<tool_call>7</tool_call>"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: StructuralTags([]), ValueError, "at least one Tag"),
        (lambda: StructuralTags([{"begin": "a"}]), TypeError, "each of tags must be a Tag"),
        (
            lambda: StructuralTags([CALL], ["<f"]),
            ValueError,
            "'<tool_call>' starts with none of the triggers",
        ),
        (lambda: StructuralTags([CALL], [""]), ValueError, "each of triggers must hold at least one"),
        (lambda: StructuralTags([CALL], ["<tool", "oo"]), ValueError, "'oo', which would fire first"),
        (lambda: StructuralTags([CALL], limits=3), TypeError, "limits must be a GrammarLimits"),
        (lambda: StructuralTags([Tag("a", SMALL, "0")]).validate(), ValueError, "'a' starts with a digit"),
        (lambda: Tag("", {}, ""), ValueError, "begin must hold at least one character"),
        (lambda: Tag("a", {}, None), TypeError, "end must be a string"),
        (lambda: Tag("a", 3, ""), TypeError, "schema must be a dict"),
        (
            lambda: StructuralTags([CALL, Tag("<s>", {"uniqueItems": True}, "")]).validate(),
            ValueError,
            "StructuralTags grammar cannot be used: in the schema of the tag '<s>': .*uniqueItems",
        ),
    ],
)
def test_bad_tags(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_keyword_can_be_waived():
    assert allows(
        StructuralTags([Tag("<s>", {"uniqueItems": True}, ".")], ignore=["uniqueItems"]), "<s>[1, 1]."
    )


def test_any_json():
    values = ['{"a": [1, {"b": null}], "": "\\n"}', "{}", "[[[[[[]]]]]]", "-1.5e3", '"é"', "true"]
    assert [text for text in [*values, "{a}", "[1,]", "", "01"] if allows(AnyJson(), text)] == values
    assert [text for text in values if allows(AnyJson(objects_only=True), text)] == values[:2]


def test_random_json_parses():
    closing = {ord(character): 4 for character in '"]}'}
    for seed in range(8):
        result = run_one(
            AnyJson(objects_only=True), noise(seed, favour=closing), TEXT, eos=[EOS], max_tokens=900
        )
        assert isinstance(json.loads(TEXT.decode(result.token_ids)), dict)


STRUCTURES = [{"begin": "<f=b>", "schema": SMALL, "end": ";"}]
UNIQUE = {"uniqueItems": True}


@pytest.mark.parametrize(
    ("response_format", "good", "bad"),
    [
        ({"type": "json_object", "json_schema": None}, '{"a": 1}', "[]"),
        ({"type": "json_schema", "json_schema": {"name": "n", "strict": False, "schema": SMALL}}, "5", "301"),
        ({"type": "json_schema", "name": "n", "schema": SMALL}, "5", "301"),
        ({"type": "structural_tag", "structures": STRUCTURES, "triggers": ["<f="]}, "a<f=b>5;", "<f=c"),
        ({"type": "structural_tag", "structures": STRUCTURES}, "<f=c", "<f=b>x"),
    ],
)
def test_response_formats(response_format, good, bad):
    grammar = from_response_format(response_format)
    assert (allows(grammar, good), allows(grammar, bad)) == (True, False)


@pytest.mark.parametrize(
    ("response_format", "begin", "end"),
    [
        ({"type": "json_schema", "json_schema": {"schema": UNIQUE}}, "", ""),
        ({"type": "json_schema", "schema": UNIQUE}, "", ""),
        ({"type": "structural_tag", "structures": [{"begin": "<", "schema": UNIQUE, "end": ">"}]}, "<", ">"),
        ({"type": "json_object"}, '{"a": ', "}"),
    ],
)
def test_a_response_format_takes_options(response_format, begin, end):
    assert allows(from_response_format(response_format, ignore=["uniqueItems"]), f"{begin}[1, 1]{end}")
    limits = GrammarLimits(effort=5)
    grammar = from_response_format(response_format, max_whitespace=2, fast_forward=False, limits=limits)
    assert repr(grammar).endswith(f"max_whitespace=2, fast_forward=False, limits={limits})")


def test_text_needs_no_controller():
    assert from_response_format({"type": "text"}) is from_response_format(None) is None


@pytest.mark.parametrize(
    ("response_format", "message"),
    [
        ("json", "response_format must be a dict"),
        ({"type": "json"}, "response_format.type must be .*got 'json'"),
        ({"type": "json_object", "schema": {}}, "unknown key 'schema'"),
        ({"type": "json_schema"}, "lacks 'json_schema'"),
        ({"type": "json_schema", "json_schema": {"name": "n"}}, "json_schema lacks 'schema'"),
        ({"type": "json_schema", "json_schema": SMALL}, "unknown key 'type'; it takes schema"),
        ({"type": "structural_tag", "format": {}}, "xgrammar's form, is not supported"),
        ({"type": "structural_tag", "structures": [{"begin": "a", "end": ""}]}, r"\[0\] lacks 'schema'"),
    ],
)
def test_bad_response_formats(response_format, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_response_format(response_format)
