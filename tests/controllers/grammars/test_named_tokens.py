"""Tokens that a Lark grammar names, special or merely added."""

import pytest

from jax_sampling.controllers import Chain, Choice, Lark
from tests.controllers.loop import prefer, run_one
from tests.controllers.real_tokenizers import tokenizer_like

pytestmark = pytest.mark.oldest

QWEN = tokenizer_like("qwen3")
END = "<|im_end|>"


def generate(grammar, *wanted, tokenizer=QWEN, **options):
    """A model that writes what is wanted wherever that is allowed, or else the first of it that is."""

    def logits(output, attempt):
        remaining = [*wanted[len(output) :], *wanted]
        return prefer(*tokenizer.ids(*dict.fromkeys(remaining)), size=len(tokenizer.pieces))(output, attempt)

    return run_one(grammar, logits, tokenizer, **{"eos": [tokenizer.eos], "max_tokens": 30, **options})


def written(grammar, *wanted, tokenizer=QWEN, **options):
    result = generate(grammar, *wanted, tokenizer=tokenizer, **options)
    assert (result.reason, result.error) == ("stop", None)
    return tokenizer.show(result.token_ids)


@pytest.mark.parametrize("fast_forward", [True, False])
@pytest.mark.parametrize(
    "name", [END, f"<[{QWEN.eos}]>", f"<[{QWEN.eos - 1}-{QWEN.eos}]>", "<[^0-9]>", "<[*]>"]
)
@pytest.mark.parametrize("options", [{}, {"ignore_eos": True}])
def test_a_grammar_may_end_with_eos(fast_forward, name, options):
    grammar = Lark(f'start: "yes" {name}', fast_forward=fast_forward)
    grammar.validate()
    assert written(grammar, END, **options) == ["yes", END]


def test_a_named_stop_id_is_allowed_only_where_it_completes_the_text():
    assert written(Lark(f'start: "a" ({END} "b" | "c" {END})'), END) == ["a", "c", END]
    assert "allows no token but stop ids" in generate(Lark(f'start: "a" {END} "b"')).error
    assert written(Lark(f'start: "a" {END} "b"'), ignore_eos=True) == ["a", END, "b"]
    call = Lark('start: <tool_call> "a" </tool_call>')
    assert written(call, stop_token_ids=QWEN.ids("</tool_call>")) == ["<tool_call>", "a", "</tool_call>"]


def test_in_a_chain_a_named_stop_id_hands_over():
    assert written(Chain(Lark(f'start: "a" {END}'), Choice(["b"]))) == ["a", "b"]


@pytest.mark.parametrize("kind", ["qwen3", "llama2 with added", "mistral with added"])
@pytest.mark.parametrize("fast_forward", [True, False])
def test_added_tokens_can_be_named_and_are_then_no_text(kind, fast_forward):
    source = 'start: <think> "ID" /(.|\\n)*/ </think> answer\nanswer: %json {"const": 24}'
    grammar = Lark(source, fast_forward=fast_forward)
    grammar.validate()
    wanted = ["<think>", "ID", "<tool_call>", "<think>", "</think>", "x"]
    pieces = written(grammar, *wanted, tokenizer=tokenizer_like(kind))
    assert pieces == ["<think>", "ID", "<tool_call>", "</think>", "24"]


def test_text_or_a_tool_call():
    grammar = Lark('start: TEXT | <tool_call> %json {"const": 20} </tool_call>\nTEXT: /[^{](.|\\n)*/')
    assert written(grammar, "<tool_call>", END) == ["<tool_call>", "20", "</tool_call>"]
    assert written(grammar, "x", "<tool_call>", END) == ["x", END]


def test_a_name_in_a_string_a_regex_or_a_comment_is_text():
    grammar = Lark('start: "\\"<think>" /<tool_call>/ /.{8}/ // </think>')
    assert written(grammar, "</think>") == ['"', "<think>", "<tool_call>", "</think>"]


def test_a_negation_matches_no_special_token():
    assert written(Lark('start: A\nA: ~"a"'), "<|im_start|>", "x", END) == ["x", "x", END]


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match='unknown special token: "<thinking>"'):
        generate(Lark("start: <thinking>"))


def test_a_schema_between_two_closing_tags_is_not_taken_for_a_regex():
    grammar = Lark('start: </think> <tool_call> %json {"const": [1,2]} </tool_call>')
    assert "".join(written(grammar)) == "</think><tool_call>[1,Ġ2]</tool_call>"


def test_a_keyword_of_an_inner_schema_can_be_waived_as_the_refusal_says():
    text = 'start: <tool_call> %json {"type": "array", "uniqueItems": true}'
    with pytest.raises(ValueError, match=r"pass ignore=\['uniqueItems'\]"):
        Lark(text).validate()
    assert "".join(written(Lark(text, ignore=["uniqueItems"]), "<tool_call>", "[", "]")) == "<tool_call>[]"
