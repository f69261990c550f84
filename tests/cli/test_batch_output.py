"""A batch never destroys what it reads, nor doubles or loses what it has written."""

import errno
import fcntl
import io
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from jax_sampling.cli import batch_files, output
from tests.cli.conftest import INPUT, RESULTS, stored, texts

REQUESTS = '{"prompt": "x"}\n'
FIRST, SECOND = b'{"line": 1, "digest": "a"}', b'{"line": 2, "digest": "b"}'


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("mode", ["--overwrite", "--resume"])
@pytest.mark.parametrize(
    ("name", "flags", "role"),
    [
        (INPUT, [], "the input file"),
        ("schema.json", ["--json-schema", "schema.json"], "the schema"),
        ("a.lark", ["--lark", "a.lark"], "the grammar"),
        ("mine.toml", ["--preset", "mine.toml"], "the preset"),
        ("config.json", ["--model", "."], "a file of the model"),
    ],
)
def test_no_file_that_is_read_can_be_the_output(command, link, mode, name, flags, role):
    for path in (INPUT, Path(name)):
        path.write_text(REQUESTS)
    link(name, RESULTS)
    outcome = command("batch", INPUT, "-o", RESULTS, mode, *flags)
    assert (outcome.status, outcome.err) == (1, f"error: --output must not be {role}, got {RESULTS}\n")
    assert Path(name).read_text() == REQUESTS


@pytest.mark.parametrize("is_piped", [False, True])
def test_nor_can_the_file_behind_standard_input(command, is_piped):
    INPUT.write_text(REQUESTS)
    stdin = io.TextIOWrapper(io.BytesIO(REQUESTS.encode())) if is_piped else INPUT.open()
    with stdin, mock.patch.object(sys, "stdin", stdin):
        outcome = command("batch", "-", "-o", INPUT, "--overwrite")
    assert (outcome.status, INPUT.read_text()) == (1, REQUESTS)
    assert "must not be the input file" in outcome.err


def test_results_are_overwritten_from_a_pipe(batch, command, monkeypatch):
    batch([{"prompt": "y", "metadata": {"prompt": "y"}}], "-o", RESULTS)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(REQUESTS.encode())))
    command("batch", "-", "--raw", "--max-batch-size", 4, "-o", RESULTS, "--overwrite")
    assert texts(stored()) == {1: ["yz"]}


def test_standard_output_cannot_be_appended_to_the_input(command):
    INPUT.write_text(REQUESTS)
    with INPUT.open("a") as stdout, mock.patch.object(sys, "stdout", stdout):
        outcome = command("batch", INPUT)
    assert (outcome.err, INPUT.read_text()) == (
        "error: standard output must not be the input file\n",
        REQUESTS,
    )


@pytest.mark.parametrize("flags", [["--resume"], ["--overwrite"], []])
def test_a_second_run_on_one_output_is_refused_until_the_first_ends(batch, flags):
    with output.open_results(RESULTS) as first:
        output.write(first, FIRST[:12])
        outcome = batch([REQUESTS], "-o", RESULTS, *flags)
        assert (outcome.status, RESULTS.read_bytes()) == (1, FIRST[:12])
        assert outcome.err.startswith("error: another run is writing out.jsonl")
    assert batch([REQUESTS], "-o", RESULTS, "--resume").status == 0
    assert texts(stored()) == {1: ["yz"]}


def test_the_output_is_locked_for_as_long_as_lines_are_answered(batch, model):
    script = model.script

    def second_run(history):
        with pytest.raises(ValueError, match="another run"), output.open_results(RESULTS):
            pass
        return script(history)

    model.script = second_run
    assert batch([REQUESTS], "-o", RESULTS).status == 0


def test_a_file_system_without_locks_gets_a_warning(batch, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    assert "warning: out.jsonl cannot be locked (No locks)" in batch([REQUESTS], "-o", RESULTS).err
    assert texts(stored()) == {1: ["yz"]}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_failed_write_names_the_file_and_the_way_on(batch):
    outcome = batch([REQUESTS], "-o", "/dev/full")
    assert (outcome.status, outcome.err.splitlines()[-1]) == (
        1,
        "error: cannot write to /dev/full: No space left on device; "
        "once that is mended, --resume does the rest",
    )


@pytest.mark.parametrize("written", [0, 5, 40, -1, None])
def test_ctrl_c_within_a_write_leaves_a_file_that_resumes(batch, written):
    lines, write = [{"prompt": "y"}, {"prompt": "w"}, {"prompt": "u"}], output.write

    def interrupted(file, data):
        is_second = data.startswith(b'{"line": 2')
        write(file, data[:written] if is_second else data)
        if is_second:
            raise KeyboardInterrupt

    RESULTS.write_text("old\n")
    with mock.patch.object(output, "write", interrupted):
        outcome = batch(lines, "-o", RESULTS, "--overwrite")
    assert outcome.status == 130
    assert "give --resume in place of --overwrite" in outcome.err
    assert batch(lines, "-o", RESULTS, "--resume").status == 0
    assert [record["outputs"][0]["text"] for record in stored()] == ["z", "xyz", "vwxyz"]


def resumed(path, data):
    path.write_bytes(data)
    with path.open("a+b") as file:
        return batch_files.finished_lines(file)


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b"\xef\xbb\xbf\n"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("tail", [b"", b"\x1a", b"\0" * 9, b'{"line": 3, "di\0\0'])
def test_results_resume_as_editors_and_power_cuts_leave_them(tmp_path, start, newline, tail):
    whole = start + FIRST + newline + SECOND + newline
    assert resumed(tmp_path / RESULTS, whole + tail) == [(1, "a"), (2, "b")]
    assert (tmp_path / RESULTS).read_bytes() in (whole, whole + b"\n")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FIRST + SECOND, "line 1 of .* is not a batch result"),
        (b'{"line": 1e999, "digest": "a"}\n', "line 1 of .* is not a batch result"),
        (b'{"line": 1, "text": "of another tool"}', "line 1 of .* is not a batch result"),
        *(
            (f"{FIRST.decode()}\n".encode(name), "as UTF-8 first")
            for name in ("utf-16", "utf-16-be", "utf-16-le")
        ),
    ],
)
def test_what_cannot_be_resumed_is_left_as_it_is(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        resumed(tmp_path / RESULTS, data)
    assert (tmp_path / RESULTS).read_bytes() == data
