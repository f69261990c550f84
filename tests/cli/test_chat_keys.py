"""`tools`, `response_format` and `chat_template_kwargs`, in both formats of lines."""

import json
from pathlib import Path

import numpy as np
import pytest

from examples.scripted_model import BYTES_AND_EOS, GreedyTokenizer
from jax_sampling.cli import grammars
from jax_sampling.cli.call_reader import CallReader
from jax_sampling.controllers import ToolCalls
from jax_sampling.engine import CompletionOutput
from tests.cli.conftest import texts
from tests.cli.openai_batch.lines import HELLO, answers, chat, completion
from tests.engine.helpers import EOS, VOCAB

CITY = {"type": "object", "properties": {"city": {"enum": ["Köln"]}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}},
    }
]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
PARSED = {"name": "weather", "arguments": {"city": "Köln"}}


def recite(model, text):
    """Makes the model want to answer any chat with this text."""
    wanted = [*text.encode(), EOS]

    def script(history):
        written = len(history) - bytes(history.astype(np.uint8)).rfind(b"assistant: ") - len("assistant: ")
        return 30.0 * (np.arange(VOCAB) == wanted[np.clip(written, 0, len(wanted) - 1)])

    model.script = script


def test_calls_in_openais_format(batch, model):
    recite(model, f"Wait.\n{CALL}\n{CALL}")
    named = {"type": "function", "function": {"name": "weather"}}
    lines = [
        chat("auto", tools=TOOLS),
        chat("one", tools=TOOLS, parallel_tool_calls=False),
        chat("named", tools=TOOLS, tool_choice=named, response_format={"type": "json_object"}),
        chat("cut", tools=TOOLS, max_tokens=len(CALL) + 12),
        chat("none", tools=TOOLS, tool_choice="none", max_tokens=5),
    ]
    found = {name: answer.choices[0] for name, answer in answers(batch(lines).records).items()}
    assert {
        name: (choice.message.content, len(choice.message.tool_calls or ()), choice.finish_reason)
        for name, choice in found.items()
    } == {
        "auto": ("Wait.", 2, "tool_calls"),
        "one": ("Wait.", 1, "tool_calls"),
        "named": (None, 1, "tool_calls"),
        "cut": ("Wait.\n\n<too", 1, "length"),
        "none": ("Wait.", 0, "length"),
    }
    first, second = found["auto"].message.tool_calls
    assert (first.function.name, first.function.arguments) == ("weather", '{"city": "Köln"}')
    assert first.id != second.id


def test_calls_in_the_commands_own_format(batch, model):
    recite(model, f"Wait.\n{CALL}")
    (record,) = batch([{"messages": HELLO, "tools": TOOLS}], "--regex", "replaced").records
    (output,) = record["outputs"]
    assert (output["text"], output["content"], output["tool_calls"]) == (f"Wait.\n{CALL}", "Wait.", [PARSED])


@pytest.mark.parametrize("line_of", [lambda body: body, lambda body: chat("a", **body)])
def test_a_number_beyond_any_float_fails_its_line_with_the_reason(batch, model, line_of):
    recite(model, '<tool_call>\n{"name": "add", "arguments": {"x": 1e999}}\n</tool_call>')
    tool = {"name": "add", "parameters": {"type": "object", "properties": {"x": {"type": "number"}}}}
    outcome = batch([line_of({"messages": HELLO, "tools": [{"type": "function", "function": tool}]})])
    assert outcome.status == 1
    assert outcome.err.splitlines()[0] == (
        "line 1: the model called 'add' with a number that is too large for a 64-bit float; "
        "give the tool's numbers a minimum and a maximum"
    )


def test_a_call_within_a_thought_is_only_text(batch, model):
    thought = f"<think>{CALL.replace('Köln', 'Oz')}</think>"
    recite(model, thought + CALL)
    (record,) = batch([{"messages": HELLO, "tools": TOOLS}], "--thinking-token-budget", 200).records
    assert (record["outputs"][0]["content"], record["outputs"][0]["tool_calls"]) == (thought, [PARSED])


def test_a_thought_that_was_cut_short_makes_no_call(batch, model):
    thought = f"<think>{CALL.replace('Köln', 'Oz')}"
    recite(model, f"{thought} or not")
    line = chat("a", tools=TOOLS, thinking_token_budget=200, max_tokens=len(thought))
    (choice,) = answers(batch([line]).records)["a"].choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        thought,
        None,
        "length",
    )


@pytest.mark.parametrize(
    ("prompt", "written", "specials", "content"),
    [
        ("<think>\n\n</think>\n\n", CALL, [], ""),
        ("<think>\n\n</think>\n\n", f"{CALL}</think>", [], "</think>"),
        ("<think>\n", f"{CALL}</think>{CALL}", [], f"{CALL}</think>"),
        ("Hi", f"<think>{CALL}</think>{CALL}", ["<think>", "</think>"], CALL),
    ],
)
def test_a_thought_ends_where_the_grammar_began(prompt, written, specials, content):
    tokenizer = GreedyTokenizer(
        [*BYTES_AND_EOS, *map(str.encode, specials)], range(EOS, VOCAB + len(specials))
    )
    text = written
    for special in specials:
        text = text.replace(special, "")
    output = CompletionOutput(index=0, text=text, token_ids=tokenizer.encode(written))
    reader = CallReader(ToolCalls(TOOLS), has_thinking_budget=True)
    found, calls = reader.read(tokenizer.encode(prompt), output, tokenizer)
    assert (found, [vars(call) for call in calls]) == (content, [PARSED])


@pytest.mark.parametrize("line_of", [lambda body: body, lambda body: chat("a", **body)])
def test_the_template_gets_tools_arguments_and_history(batch, model, line_of):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Rain"},
    ]
    seen = []
    model.tokenizer.render_chat = lambda given, **arguments: seen.append((list(given), arguments)) or "z"
    body = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    assert batch([line_of(body)]).status == 0
    assert seen == [(messages, {"tools": TOOLS, "enable_thinking": False})]


def test_a_response_format_takes_the_waivers_of_the_line_and_of_the_flags(batch):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    line = {"prompt": "x", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    assert texts(batch([line, line | {"json_schema_ignore": ["uniqueItems"]}]).records) == {2: ["[1, 1]"]}
    tags = {"type": "structural_tag", "structures": [{"begin": "y", "schema": schema, "end": "z"}]}
    outcome = batch([line, line | {"response_format": tags}], "--json-schema-ignore", "uniqueItems")
    assert texts(outcome.records) == {1: ["[1, 1]"], 2: ["y[1, 1]z"]}


def test_the_advice_to_waive_a_keyword_works_in_an_openai_body(batch):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    bodies = {
        "format": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        "vllm": {"structured_outputs": {"json": schema}},
    }
    waiver = {"json_schema_ignore": ["uniqueItems"]}
    lines = [completion(name, **body) for name, body in bodies.items()]
    waived = [completion(f"{name}!", **body, **waiver) for name, body in bodies.items()]
    found = answers(batch([*lines, *waived]).records)
    assert all(json.dumps(waiver)[1:-1] in found[name].message for name in bodies)
    flagged = answers(batch(lines, "--json-schema-ignore", "uniqueItems").records)
    assert [each.choices[0].text for each in (found["format!"], found["vllm!"], *flagged.values())] == 4 * [
        "[1, 1]"
    ]


@pytest.mark.parametrize(
    "form", [{"json": {"const": 1}}, {"regex": "ab"}, {"choice": ["ab"]}, {"json_object": True}]
)
@pytest.mark.parametrize("fast_forward", [True, False])
def test_structured_outputs_fast_forward_as_the_flag_says(form, fast_forward):
    _, grammar = grammars.asked_for({"structured_outputs": form}, grammars.Options(fast_forward=fast_forward))
    assert grammar._fast_forward is fast_forward


def test_structured_outputs_that_a_flag_cannot_reach_are_refused(batch):
    tag = {"begin": "y", "schema": {"uniqueItems": True}, "end": "z"}
    forms = [{"grammar": 'root ::= "ab"'}, {"structural_tag": {"structures": [tag]}}]
    lines = [{"prompt": "x", "structured_outputs": form} for form in forms]
    outcome = batch(lines, "--json-schema-ignore", "uniqueItems")
    assert texts(outcome.records) == {1: ["ab"]}
    assert "line 2: ignoring uniqueItems does not reach structured_outputs.structural_tag" in outcome.err
    assert batch(lines, "--no-fast-forward").err.count("--no-fast-forward does not reach") == 2


def test_a_lines_grammar_replaces_that_of_a_preset(batch):
    Path("mine.toml").write_text('structured_outputs = {regex = "A"}')
    keys = [{}, {"regex": "B"}, {"response_format": {"type": "text"}}]
    outcome = batch([{"prompt": "x"} | each for each in keys], "--preset", "mine.toml")
    assert texts(outcome.records) == {1: ["A"], 2: ["B"], 3: ["yz"]}


def test_keys_that_cannot_be_honoured_together_fail_their_line(batch):
    bad = {
        "got regex and response_format": {"regex": "a", "response_format": {"type": "json_object"}},
        "got regex and structured_outputs": {"regex": "a", "structured_outputs": {"regex": "b"}},
        "regex cannot go with tools": {"regex": "a", "tools": TOOLS, "tool_choice": "required"},
        "needs the chat template": {"chat_template_kwargs": {"enable_thinking": False}},
        "tools goes beside": {"chat_template_kwargs": {"tools": TOOLS}},
        "tools must be a list": {"tools": json.dumps(TOOLS)},
    }
    outcome = batch([{"prompt": "x"} | keys for keys in [*bad.values(), {}]])
    assert [
        words for words, said in zip(bad, outcome.err.splitlines(), strict=False) if words not in said
    ] == []
    assert texts(outcome.records) == {7: ["yz"]}
