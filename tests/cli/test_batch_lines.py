"""No line can end a batch, and what is said about one is true and safe to print."""

import json
import logging
import warnings
from pathlib import Path

import pytest

from jax_sampling.cli import batch_files, messages, records
from tests.cli.conftest import INPUT, RESULTS, stored, texts
from tests.engine.helpers import make_engine, params

GOOD = {"prompt": "x"}


class Panic(BaseException):
    """As Rust code raises."""


def said(outcome):
    """Standard error without the progress bar."""
    return [line for line in outcome.err.splitlines() if ": " in line]


def before_encoding(model, action):
    encode = model.tokenizer.encode
    model.tokenizer.encode = lambda text, **options: action(text) or encode(text, **options)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (KeyError("role"), "KeyError: 'role'"),
        (Panic("at lib.rs"), "Panic: at lib.rs"),
        (MemoryError(), "MemoryError"),
        (RecursionError(), "it nests too deep to be read"),
    ],
)
def test_whatever_the_tokenizer_or_the_template_raises_spoils_one_line(batch, model, error, words):
    def fail(*arguments):
        raise error

    before_encoding(model, lambda text: text == "bad" and fail())
    model.tokenizer.render_chat = fail
    outcome = batch([{"prompt": "bad"}, {"messages": [{"role": "user", "content": "a"}]}, GOOD])
    assert said(outcome) == [f"line 1: {words}", f"line 2: {words}", "error: 2 of 3 lines failed"]
    assert (outcome.status, texts(outcome.records)) == (1, {3: ["yz"]})


def test_a_line_that_makes_a_step_fail_is_found(batch, model):
    script = model.script
    model.script = lambda history: {}["q"] if history[-1] == ord("q") else script(history)
    outcome = batch([{"prompt": letter} for letter in "tpyw"], "--max-batch-size", 2)
    assert said(outcome) == [
        "warning: a step failed (KeyError: 'q'); trying 4 lines one at a time",
        "line 2: KeyError: 'q'",
        "error: 1 of 4 lines failed",
    ]
    assert len(outcome.records) == 3
    assert texts(outcome.records) == {1: ["uvwxyz"], 3: ["z"], 4: ["xyz"]}


def test_a_device_out_of_memory_ends_the_run_with_advice(batch, model):
    def fail(history):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    model.script = fail
    assert said(batch([GOOD] * 2)) == [
        "error: out of memory; lower --max-batch-size or --max-length (RESOURCE_EXHAUSTED)"
    ]


def test_a_result_that_cannot_be_written_as_json_spoils_one_line(batch, monkeypatch):
    encode = records.encode
    monkeypatch.setattr(
        records, "encode", lambda result, labels, _: encode(result, labels | {"a": labels["id"][0]})
    )
    outcome = batch([GOOD | {"id": []}, GOOD | {"id": [1]}])
    assert (said(outcome)[0].split(": ")[:2], texts(outcome.records)) == (
        ["line 1", "IndexError"],
        {2: ["yz"]},
    )


def test_each_depth_of_nesting_is_answered_or_refused_and_resumes(batch):
    depths = [500, *range(900, 1000), 100_000]
    lines = [f'{{"prompt": "z", "id": {"[" * depth}{"]" * depth}}}' for depth in depths]
    refused = [
        line for line in said(batch(lines, "-o", RESULTS)) if line.endswith("nests too deep to be read")
    ]
    results = RESULTS.read_bytes()
    assert 0 < len(refused) == len(depths) - results.count(b"\n") < len(depths)
    assert (
        f"error: {len(refused)} of {len(refused)} lines failed" in batch(lines, "-o", RESULTS, "--resume").err
    )
    assert RESULTS.read_bytes() == results


def test_a_huge_prompt_is_refused_before_it_is_tokenized_whole(batch, model):
    lengths = []
    before_encoding(model, lambda text: lengths.append(len(text)))
    outcome = batch([{"prompt": "a" * 3_000_000}, GOOD])
    assert said(outcome)[0].endswith("over the limit of 512; raise it with --max-length")
    assert texts(outcome.records) == {2: ["yz"]}
    assert sum(lengths) < 100_000


def test_damaged_utf_16_spoils_its_own_line_alone(tmp_path):
    path = tmp_path / INPUT
    path.write_bytes('{"a": "\ud800"}\n{"a": 1}\n'.encode("utf-16", "surrogatepass") + b"{")
    damaged, whole, cut = batch_files.read_lines(path)
    assert whole.parse() == {"a": 1}
    for line in (damaged, cut):
        with pytest.raises(ValueError, match="not UTF-8 or UTF-16"):
            line.parse()


def test_labels_are_copied_even_if_null(batch):
    lines = [{"prompt": [120.0], "id": None, "metadata": None}, GOOD | {"id": "\x9b\x1b"}, GOOD]
    outcome = batch(lines)
    labels = {r["line"]: {key: r[key] for key in r.keys() & {"id", "metadata"}} for r in outcome.records}
    assert labels == {1: {"id": None, "metadata": None}, 2: {"id": "\x9b\x1b"}, 3: {}}
    assert outcome.out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"n": 5000}, "over the limit of 4096; spread the outputs over several requests"),
        ({"stop": list(map(str, range(300)))}, "over the limit of 256; no flag raises that limit"),
        ({"stop_token_ids": list(range(65))}, "over the limit of 64; no flag raises that limit"),
        ({"regex": "a" * 1_000_001}, "over the limit of 1000000; no flag raises that limit"),
        ({"max_completion_tokens": 1}, "did you mean 'max_tokens'? (data of your own goes under 'metadata')"),
        ({"guided_json": {}}, "did you mean 'json_schema'? (data of your own goes under 'metadata')"),
        ({"lark": 'start: %json {"uniqueItems": true}'}, '["uniqueItems"] on a line of a batch'),
        ({"topic": 1}, "unknown key 'topic' (data of your own goes under 'metadata')"),
        ({"json_schema_ignore": ["not"]}, "a json_schema or a lark on the same line"),
    ],
)
def test_advice_can_be_followed_on_the_command_line(batch, fields, ending):
    assert said(batch([GOOD | fields]))[0].endswith(ending)


@pytest.mark.parametrize(("count", "start"), [(1, "statistics: 1 token, "), (2, "statistics: 2 tokens, ")])
def test_the_statistics_count_tokens_in_good_english(batch, count, start):
    assert batch([GOOD | {"max_tokens": count}], "--stats").err.splitlines()[-1].startswith(start)


def test_input_that_reads_like_advice_is_quoted_as_it_is(batch):
    value = "raise it with Engine(max_length=...)"
    assert said(batch([GOOD | {"n": value}]))[0].endswith(f"got {value!r}")


def test_the_advice_is_for_python_again_once_the_command_has_ended(batch):
    assert said(batch([GOOD | {"n": 5000}]))[0].endswith("spread the outputs over several requests")
    with pytest.raises(ValueError, match=r"; raise it with Engine\(max_n=\.\.\.\)$"):
        make_engine().add_request("a", "a", params(n=5000))


def test_a_keyword_that_cannot_be_enforced_is_waived_by_a_key_or_a_flag(batch):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    line = GOOD | {"json_schema": schema}
    outcome = batch([line, line | {"json_schema_ignore": ["uniqueItems"]}])
    assert "--json-schema-ignore uniqueItems" in said(outcome)[0]
    assert "JsonSchema(" not in outcome.err
    assert texts(outcome.records) == {2: ["[1, 1]"]}
    Path("schema.json").write_text(json.dumps(schema))
    outcome = batch([line, GOOD], "--json-schema", "schema.json", "--json-schema-ignore", "uniqueItems")
    assert texts(outcome.records) == {1: ["[1, 1]"], 2: ["[1, 1]"]}


def test_a_keyword_in_a_lark_grammar_is_waived_in_the_same_ways(batch, command):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    line = GOOD | {"lark": f"start: %json {json.dumps(schema | {'not': {'const': [2]}})}"}
    outcome = batch([line, line | {"json_schema_ignore": ["not"]}], "--json-schema-ignore", "uniqueItems")
    assert "--json-schema-ignore not" in said(outcome)[0]
    assert texts(outcome.records) == {2: ["[1]"]}
    Path("one.lark").write_text(line["lark"])
    assert command("generate", "x", "--lark", "one.lark", "--json-schema-ignore", "not").out == "[1]\n"


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_conversations_own_instructions_beat_the_flags(command, shared_programs, model, role):
    prompts = []
    before_encoding(model, prompts.append)
    INPUT.write_text(json.dumps({"messages": [{"role": role, "content": "Own"}], "max_tokens": 1}))
    assert command("batch", INPUT, "--system", "Flag", "--max-batch-size", 4).status == 0
    assert prompts == [f"{role}: Own\nassistant: "]


def test_a_models_bad_words_cannot_ban_its_eos(batch, model):
    model.generation_config = {"bad_words_ids": [[256]], "max_new_tokens": 5}
    batch([GOOD, GOOD | {"ignore_eos": True}], "-o", RESULTS)
    assert texts(stored()) == {1: ["yz"], 2: ["yzab"]}


@pytest.mark.filterwarnings("default")
def test_warnings_name_their_line_and_do_not_flood(batch, model):
    before_encoding(model, lambda text: warnings.warn(f"odd\n{text}\x1b[2J", stacklevel=1))
    outcome = batch([{"prompt": letter} for letter in "xxxxy"])
    assert said(outcome) == [
        r"warning: line 1: odd x\x1b[2J",
        r"warning: line 2: odd x\x1b[2J",
        r"warning: line 3: odd x\x1b[2J (not shown for later lines)",
        r"warning: line 5: odd y\x1b[2J",
    ]
    assert (outcome.status, len(outcome.records)) == (0, 5)


@pytest.mark.filterwarnings("default")
def test_a_warning_about_the_flags_is_given_once_and_log_records_are_one_line(capsys):
    logger = logging.Logger("with no handler")
    with messages.reporting_warnings():
        warnings.warn("odd flag", stacklevel=1)
        with messages.naming_line(1):
            warnings.warn("odd flag", stacklevel=1)
        logger.error("it %s", "failed", exc_info=KeyError("\x1b"))
    assert capsys.readouterr().err == "warning: odd flag\nwarning: it failed: KeyError: '\\x1b'\n"


def test_terminal_codes_are_escaped_and_long_values_cut_short(batch):
    codes = "\x1b]0;title\x07\x9b2J\u202e"
    lines = [
        GOOD | {"json_schema": {"type": "string", "format": codes}, "max_tokens": 1},
        GOOD | {"json_schema": {"properties": {codes * 1000: {"type": 5}}}},
        GOOD | {"regex": codes + "("},
        GOOD | {"stop": {codes: "a" * 10_000}},
    ]
    outcome = batch(lines)
    assert all(f"line {number}: " in outcome.err for number in range(1, 5))
    assert all(line.isprintable() and len(line) <= 500 for line in outcome.err.splitlines())
    assert r"\x1b]0;title\x07\x9b2J\u202e" in outcome.err


def test_flags_and_crashes_are_escaped_too(command, monkeypatch):
    assert command("batch", "\x1b[2J").err == "error: \\x1b[2J: No such file or directory\n"
    assert "\x1b" not in command("batch", "--\x1b[2J").err

    def crash(path):
        raise AssertionError("\x1b[2J")

    monkeypatch.setattr(batch_files, "read_lines", crash)
    outcome = command("batch", INPUT)
    assert (outcome.status, outcome.err.splitlines()[-1]) == (1, r"AssertionError: \x1b[2J")
