import sys

import pytest

from jax_sampling.cli import batch_files
from tests.cli.conftest import INPUT, RESULTS, stored, texts

pytestmark = [pytest.mark.usefixtures("shared_programs"), pytest.mark.oldest]


def test_each_line_has_its_own_parameters_over_the_flags(batch):
    lines = [
        {"prompt": "a", "max_tokens": None},
        {"prompt": [119], "n": 2, "id": 7, "metadata": {"note": "é\u2028\ud800"}},
        "",
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "seed": 5},
        {"prompt": "a", "choice": ["no", "by"]},
        {"prompt": "a", "regex": "[0-9b]X"},
        {"prompt": "a", "json_schema": {"const": 12}},
        {"prompt": "a", "preset": "greedy", "logit_bias": {"98": "-inf", "122": 1}},
    ]
    outcome = batch(lines, "--max-tokens", 4)
    assert outcome.status == 0
    assert texts(outcome.records) == {
        1: ["bcde"],
        2: ["xyz"] * 2,
        4: ["a"],
        5: ["by"],
        6: ["bX"],
        7: ["12"],
        8: ["z"],
    }
    records = {record["line"]: record for record in outcome.records}
    assert (records[2]["id"], records[2]["metadata"]) == (7, lines[1]["metadata"])
    assert records[4]["outputs"] == [
        {
            "index": 0,
            "text": "a",
            "token_ids": [97],
            "finish_reason": "length",
            "stop_reason": None,
            "seed": 5,
        }
    ]
    assert "7/7" in outcome.err


def test_results_come_as_they_finish(batch):
    assert list(texts(batch([{"prompt": "a"}, {"prompt": "y"}]).records)) == [2, 1]


def test_bad_lines_are_reported_by_number_and_the_rest_go_on(batch):
    bad = {
        '{"prompt": "a"': "it is not JSON",
        '"a"': "must be an object",
        "[" * 100_000: "nests too deep",
        '{"prompt": "a", "prompt": "b"}': "'prompt' is given twice",
        '{"promt": "a"}': "did you mean 'prompt'",
        '{"seed": 1}': "either 'prompt' or 'messages'",
        '{"prompt": ""}': "empty",
        '{"prompt": 5}': "text or a list of token ids",
        '{"prompt": [999]}': "999",
        '{"prompt": "\\ud800"}': "surrogate",
        '{"messages": [{"content": "a"}]}': "'role'",
        '{"messages": [{"role": "User", "content": "a"}]}': "lower-case word",
        '{"prompt": "a", "temperature": NaN}': "temperature must be",
        '{"prompt": "a", "id": Infinity}': "strict JSON",
        '{"prompt": "a", "regex": "("}': "unclosed group",
        '{"prompt": "a", "choice": "yes"}': "list of strings",
        '{"prompt": "a", "json_schema": {"not": {"const": 1}}}': "'not'",
        '{"prompt": "a", "preset": "in.jsonl"}': "unknown preset",
        '{"prompt": "a", "output_kind": "delta"}': "output_kind",
        '{"prompt": "!"}': "NaN",
    }
    outcome = batch([*bad, {"prompt": "x"}])
    reports = dict(line.split(": ", 1) for line in outcome.err.splitlines() if ": " in line)
    for number, message in enumerate(bad.values(), start=1):
        assert message in reports[f"line {number}"]
    assert (outcome.status, reports["error"]) == (1, "20 of 21 lines failed")
    assert texts(outcome.records) == {20: [""], 21: ["yz"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / INPUT
    path.write_bytes(newline.join(['{"prompt": "é\u2028"}', " ", '\ufeff{"prompt": "b"} ']).encode(encoding))
    lines = batch_files.read_lines(path)
    assert [(line.number, line.parse()["prompt"]) for line in lines] == [(1, "é\u2028"), (3, "b")]


def test_bytes_of_another_encoding_spoil_their_own_line_alone(command):
    INPUT.write_bytes('{"prompt": "é"}\n{"prompt": "y"}'.encode("cp1252"))
    outcome = command("batch", INPUT, "--raw", "--max-batch-size", 4)
    assert "line 1: it is not UTF-8" in outcome.err
    assert texts(outcome.records) == {2: ["z"]}


def test_after_ctrl_c_resume_does_only_the_rest(batch, model):
    script = model.script

    def interrupt(history):
        if history[-1] == ord("e"):
            raise KeyboardInterrupt
        return script(history)

    lines = [{"prompt": "a"}, {"prompt": "y"}]
    model.script = interrupt
    outcome = batch(lines, "-o", RESULTS)
    assert (outcome.status, texts(stored())) == (130, {2: ["z"]})
    assert "--resume" in outcome.err
    model.script = script
    assert batch(lines, "-o", RESULTS, "--resume").status == 0
    assert [record["line"] for record in stored()] == [2, 1]
    assert "nothing to do" in batch(lines, "-o", RESULTS, "--resume").err


def test_a_file_cut_at_any_byte_resumes(batch):
    batch([{"prompt": "y", "id": "é"}, {"prompt": "x"}], "-o", RESULTS)
    whole = RESULTS.read_bytes()
    for size in range(len(whole) + 1):
        RESULTS.write_bytes(whole[:size])
        with RESULTS.open("a+b") as file:
            finished = batch_files.finished_lines(file)
        assert len(finished) == whole[: size + 1].count(b"\n")
        assert RESULTS.read_bytes() == b"".join(whole.splitlines(keepends=True)[: len(finished)])


def test_resume_follows_content_when_the_input_was_edited(batch):
    batch([{"prompt": "y", "seed": 1}, {"promt": "x"}, {"prompt": "w"}], "-o", RESULTS)
    lines = [{"prompt": "v"}, '{"seed":1,"prompt":"y"}', {"prompt": "x"}, {"prompt": "w"}, {"prompt": "w"}]
    assert batch(lines, "-o", RESULTS, "--resume").status == 0
    assert texts(stored()[2:]) == {1: ["wxyz"], 3: ["yz"], 5: ["xyz"]}


def test_results_of_the_first_release_still_resume(batch):
    RESULTS.write_text('{"line": 2, "digest": "69331ee3871551b6", "outputs": []}\n')
    batch([{"prompt": "y"}] * 3, "-o", RESULTS, "--resume")
    assert sorted(record["line"] for record in stored()) == [1, 2, 3]


def test_overwrite_starts_again(batch):
    RESULTS.write_text("old\n")
    batch([{"prompt": "y"}], "-o", RESULTS, "--overwrite")
    assert texts(stored()) == {1: ["z"]}


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ([{"prompt": "a"}], ["-o", RESULTS], "add --resume"),
        ([{"prompt": "a"}], ["-o", RESULTS, "--resume"], "line 1 of out.jsonl is not a batch result"),
        ([{"prompt": "a"}], ["-o", INPUT, "--overwrite"], "must not be the input"),
        ([{"prompt": "a"}], ["-o", "absent/out.jsonl"], "No such file"),
        ([{"prompt": "a"}], ["--resume"], "needs --output"),
        ([[{"prompt": "a"}]], ["-o", RESULTS, "--overwrite"], "one JSON document"),
        (["{", '"prompt": "a"', "}"], [], "one JSON document"),
        ([" "], [], "holds no requests"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(batch, lines, flags, message):
    RESULTS.write_text("precious")
    outcome = batch(lines, *flags)
    (line,) = outcome.err.splitlines()
    assert (outcome.status, RESULTS.read_text()) == (1, "precious")
    assert message in line


def test_no_progress_bar_is_drawn_into_results_on_a_terminal(batch, monkeypatch):
    monkeypatch.setattr(sys.stdout.buffer, "isatty", lambda: True)
    outcome = batch([{"prompt": "x"}])
    assert (texts(outcome.records), outcome.err) == ({1: ["yz"]}, "")
