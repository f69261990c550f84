import hashlib
import json

import jsonschema
import numpy as np
import pydantic
import pytest

import jax_sampling as js
from examples.scripted_model import ScriptedModel
from jax_sampling.controllers import Chain, ThinkingBudget, ToolCall, ToolCalls
from jax_sampling.engine import NgramDrafter
from tests.controllers.grammars.schemas import SMALL, WORD, record
from tests.controllers.grammars.scripts import TOKENIZERS, written
from tests.controllers.loop import EOS, TEXT, noise, run_one
from tests.engine.helpers import engine_for

pytestmark = pytest.mark.oldest

every_tokenizer = pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
SCHEMAS = {"add": record(a=SMALL, b=SMALL), "say": record(text={"type": "string"}), "now": None}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
ADD, NOW = ToolCall("add", {"a": 1, "b": 2}), ToolCall("now", {})


def bare(call):
    return json.dumps({"name": call.name, "arguments": call.arguments})


def marked(call):
    return f"<tool_call>\n{bare(call)}\n</tool_call>"


def named(name):
    return {"type": "function", "function": {"name": name}}


def parsed(grammar, text, tokenizer):
    """The same whether the output's text shows special tokens or not."""
    token_ids = written(grammar, text, tokenizer, as_ids=True)
    shown, skipped = (
        grammar.parse(b"".join(tokenizer.token_bytes[i] for i in token_ids if i not in left_out).decode())
        for left_out in ({getattr(tokenizer, "eos", EOS)}, tokenizer.special_token_ids)
    )
    assert shown == skipped
    return shown


@every_tokenizer
@pytest.mark.parametrize("fast_forward", [True, False])
def test_auto_gives_text_and_calls(tokenizer, fast_forward):
    grammar = ToolCalls(TOOLS, fast_forward=fast_forward)
    grammar.validate()
    assert parsed(grammar, " No need.\n", tokenizer) == (" No need.\n", [])
    text = f"First:\n{marked(ADD)}\n{marked(NOW)} done"
    assert parsed(grammar, text, tokenizer) == ("First:\n\n done", [ADD, NOW])


@every_tokenizer
def test_a_call_is_held_to_its_tool(tokenizer):
    for wrong in [ToolCall("nod", {}), ToolCall("now", {"a": 1})]:
        assert parsed(ToolCalls(TOOLS), marked(wrong), tokenizer) == ("", [NOW])


@every_tokenizer
def test_a_call_without_its_marker_is_never_taken_for_one(tokenizer):
    content, calls = parsed(ToolCalls(TOOLS), "\n" + bare(ToolCall("add", {"a": "x"})), tokenizer)
    assert (content.startswith('\n{"name": "add"'), calls) == (True, [])


@every_tokenizer
def test_each_tool_choice(tokenizer):
    two = f"{marked(ADD)}\n{marked(NOW)}"
    assert parsed(ToolCalls(TOOLS, "required"), f"\n\n{two} and text", tokenizer) == ("", [ADD, NOW])
    assert parsed(ToolCalls(TOOLS[2:], "required"), "Hello", tokenizer) == ("", [NOW])
    assert parsed(ToolCalls(TOOLS, "required", parallel=False), two, tokenizer) == ("", [ADD])
    assert parsed(ToolCalls(TOOLS, "auto", parallel=False), f"So {two}", tokenizer) == ("So", [ADD])
    assert parsed(ToolCalls(TOOLS, "auto", parallel=False), "So", tokenizer) == ("So", [])
    assert parsed(ToolCalls(TOOLS, named("now")), two, tokenizer) == ("", [NOW])
    content, calls = parsed(ToolCalls(TOOLS, "none"), f"So {two}", tokenizer)
    assert (content[:3], "<tool_call>" in content, calls) == ("So ", False, [])


@every_tokenizer
def test_calls_after_thinking(tokenizer):
    grammar = ToolCalls(TOOLS, "required")
    text = written(Chain(ThinkingBudget(3), grammar), "<think>uvwxyz", tokenizer)
    thought, _, answer = text.partition("</think>")
    assert (thought, grammar.parse(answer)[0], len(grammar.parse(answer)[1])) == ("<think>uvw", "", 1)


def test_arguments_may_quote_a_call():
    call = ToolCall("say", {"text": marked(NOW) + "é"})
    text = f"<tool_call>\n{json.dumps({'name': 'say', 'arguments': call.arguments}, ensure_ascii=False)}"
    assert parsed(ToolCalls(TOOLS), text, TEXT) == ("", [call])


def test_a_call_that_was_cut_short_stays_in_the_text():
    grammar, text = ToolCalls(TOOLS), marked(NOW) + marked(ADD)
    whole = text.rindex("}") + 1
    for end in range(len(marked(NOW)), len(text) + 1):
        expected = ("", [NOW, ADD]) if end >= whole else (text[len(marked(NOW)) : end].strip(), [NOW])
        assert grammar.parse(text[:end]) == expected


@pytest.mark.parametrize("markers", [{}, {"begin": "", "end": ""}])
def test_what_looks_like_a_call_within_a_cut_call_is_none(markers):
    grammar = ToolCalls([*TOOLS, {"name": "later", "parameters": {}}], **markers)
    write = bare if markers else marked
    later = ToolCall("later", {"job": {"name": "add", "arguments": {"a": "not a number"}}, "at": 9})
    text = write(NOW) + write(later)
    assert parsed(grammar, text, TEXT) == ("", [NOW, later])
    for end in range(len(write(NOW)), text.rindex("}")):
        assert grammar.parse(text[:end]) == (text[len(write(NOW)) : end].strip(), [NOW])


@pytest.mark.parametrize(
    "parameters", [{"nullable": True}, {"type": ["object", "null"]}, {"anyOf": [{}, {"type": "null"}]}]
)
def test_arguments_are_never_null(parameters):
    grammar = ToolCalls([{"name": "f", "parameters": parameters}])
    content, (call,) = parsed(grammar, marked(ToolCall("f", None)), TEXT)
    assert (content, type(call.arguments)) == ("", dict)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "str"}, "Invalid type: str"),
        ({"type": "string", "pattern": "("}, "regex parse error"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"oneOf": [WORD, {"type": "string"}]}, "oneOf is supported only where .*; use anyOf"),
    ],
)
@pytest.mark.parametrize("position", [0, 3])
def test_a_schema_that_llguidance_refuses_is_named_by_its_tool(schema, reason, position):
    grammar = ToolCalls([*TOOLS[:position], {"name": "f", "parameters": record(a=schema)}, *TOOLS[position:]])
    for use in (grammar.validate, lambda: written(grammar, "")):
        with pytest.raises(ValueError, match=f"cannot be used: in the schema of the tool 'f': {reason}"):
            use()


@pytest.mark.parametrize("begin", ["", "<|im_start|>", "call: "])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_other_models_formats(begin, choice):
    grammar = ToolCalls(TOOLS, choice, begin=begin, end="", arguments_key="parameters")
    text = begin + '{"name": "add", "parameters": {"a": 1, "b": 2}}'
    assert parsed(grammar, text, TOKENIZERS["special"]) == ("", [ADD])


def test_hundreds_of_tools():
    tools = [{"name": hashlib.sha256(bytes(number)).hexdigest()[:20]} for number in range(500)]
    call = ToolCall(tools[7]["name"], {})
    assert parsed(ToolCalls(tools), f"A {marked(call)}", TEXT) == ("A", [call])
    assert parsed(ToolCalls(tools, begin="", end=""), f"A {bare(call)}", TEXT) == ("A", [call])
    content, calls = parsed(ToolCalls(tools), bare(call), TEXT)
    assert (content, calls) == (bare(call).removesuffix(" {}}"), [])


def test_each_way_to_give_a_tool():
    class Sum(pydantic.BaseModel):
        a: int
        b: int

    untyped = {key: value for key, value in SCHEMAS["add"].items() if key != "type"}
    for parameters in (Sum, untyped, {}):
        for kind in ({}, {"type": "function"}):
            grammar = ToolCalls([{**kind, "name": "add", "parameters": parameters}], {**kind, "name": "add"})
            assert parsed(grammar, marked(ADD), TEXT) == ("", [ADD])
    (call,) = parsed(ToolCalls([{"name": "add", "parameters": {}}]), marked(ToolCall("add", 3)), TEXT)[1]
    assert isinstance(call.arguments, dict)


def test_without_tools_the_text_is_free():
    assert parsed(ToolCalls([], begin=""), "Hi", TEXT) == parsed(ToolCalls(None), "Hi", TEXT) == ("Hi", [])


def test_random_calls_are_valid():
    schemas = {"add": SCHEMAS["add"], 'ü "x"': record(word=WORD)}
    grammar = ToolCalls([{"name": name, "parameters": each} for name, each in schemas.items()], "required")
    names = set()
    for seed in range(8):
        result = run_one(grammar, noise(seed, favour={EOS: 1}), TEXT, eos=[EOS], max_tokens=2_000)
        text = TEXT.decode(result.token_ids)
        content, calls = grammar.parse(text)
        assert (result.reason, content, len(calls)) == ("stop", "", text.count("<tool_call>"))
        for call in calls:
            jsonschema.validate(call.arguments, schemas[call.name])
            names.add(call.name)
    assert names == set(schemas)


def test_in_an_engine():
    grammar, engine = ToolCalls(TOOLS, named("add")), engine_for(ScriptedModel())
    (result,) = engine.generate(["Sum:"], js.SamplingParams(n=2, seed=0, max_tokens=100), controller=grammar)
    for output in result.outputs:
        content, (call,) = grammar.parse(output.text)
        assert (output.finish_reason, content, call.name, list(call.arguments)) == (
            "stop",
            "",
            "add",
            ["a", "b"],
        )


@pytest.mark.parametrize(("stop", "calls"), [("!", [ADD, ADD]), ("</tool_call>", [ADD]), ('"b"', [])])
def test_with_drafts_and_a_stop_string(stop, calls):
    script = f"Sum:{marked(ADD) * 2}!".encode()
    model = ScriptedModel(
        lambda history: 9.0 * (np.arange(257) == script[min(len(history), len(script) - 1)])
    )
    grammar, engine = ToolCalls(TOOLS), engine_for(model, drafter=NgramDrafter())
    params = js.SamplingParams(temperature=0, max_tokens=200, stop=stop)
    text = engine.generate(["Sum:"], params, controller=grammar)[0].outputs[0].text
    assert text == script.decode()[4:].partition(stop)[0]
    assert grammar.parse(text) == ("" if calls else text, calls)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([TOOLS[0]], "tools must be a list"),
        ([["add"]], r"tools\[0\] must be a dict"),
        ([[{"type": "custom"}]], 'only "function" is supported'),
        ([[{"function": {}}]], r"tools\[0\] must give a function's name"),
        ([TOOLS * 2], "two functions named 'add'"),
        ([[{"name": "f", "input_schema": {}}]], "'input_schema', but its schema must be under"),
        ([[{"name": "f", "arguments": [{"name": "a"}]}]], "'arguments', but its schema must be under"),
        ([[{"name": "f", "args_schema": pydantic.BaseModel}]], "'args_schema', but its schema must be"),
        ([[{**named("f"), "parameters": {}}]], '"parameters" beside "function"'),
        ([[{"name": "f", "parameters": {"city": WORD}}]], "have 'city', which is no keyword"),
        ([[{"name": "f", "parameters": {"type": "object", "city": "str"}}]], "'city', which is no keyword"),
        ([[{"name": "f", "parameters": {"schema": SCHEMAS["add"]}}]], "'schema', which is no keyword"),
        ([[{"name": "f", "parameters": SMALL}]], "must have the type \"object\", got 'integer'"),
        ([[{"name": "f", "parameters": "{}"}]], "must be a dict or a Pydantic class"),
        ([[{"name": "f", "parameters": {"if": {}, "then": {}}}]], "in the schema of the tool 'f': .*'if'"),
        ([TOOLS, "any"], "tool_choice must be"),
        ([TOOLS, named("sub")], r"names 'sub', but tools has only \['add', 'say', 'now'\]"),
        ([[], "required"], "needs at least one tool"),
        ([TOOLS, "auto", "no"], "parallel must be true or false"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ToolCalls(*arguments).validate()
