import dataclasses
import io
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

from jax_sampling.cli import session
from jax_sampling.cli.options import SamplingOptions
from jax_sampling.params import FIELD_NAMES
from tests.engine.helpers import EVERY_PENALIZER_OPTIONS
from tests.models.checkpoints import write_checkpoint

pytestmark = [pytest.mark.usefixtures("shared_programs"), pytest.mark.slow, pytest.mark.real_padding]


@pytest.fixture
def engine_options():
    return EVERY_PENALIZER_OPTIONS


def test_text_alone_goes_to_standard_output(command):
    outcome = command("generate", "t", "--raw")
    assert (outcome.status, outcome.out, outcome.err) == (0, "uvwxyz\n", "")


def test_the_chat_template_is_the_default(command, model):
    prompts, script = [], model.script
    model.script = lambda history: prompts.append(bytes(history.tolist())) or script(history)
    assert command("generate", "Hi", "--system", "Go", "--max-tokens", 3).out == "abc\n"
    assert prompts[0] == b"system: Go\nuser: Hi\nassistant: "


def test_a_model_that_cannot_chat_points_to_raw(command, model):
    model.tokenizer.render_chat = mock.Mock(side_effect=ValueError("no chats here"))
    assert command("generate", "Hi").err == "error: no chats here (--raw sends the prompt as it is)\n"


def test_the_prompt_can_come_from_standard_input(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"w\r\n")))
    assert command("generate", "-", "--raw").out == "xyz\n"


def test_every_parameter_has_a_flag(command):
    flags = {field.name for field in dataclasses.fields(SamplingOptions)}
    assert set(FIELD_NAMES) - flags == {
        "output_kind",
        "extra_args",
        "structured_outputs",
    }  # See GrammarOptions.
    shown = command("generate", "--help").out
    assert [name for name in flags if f"--{name.replace('_', '-')} " not in shown] == []


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--stop", "xy", "--stop", "q"], "uvw"),
        (["--stop", "xy", "--include-stop-str-in-output"], "uvwxy"),
        (["--stop-token-ids", "5,119"], "uv"),
        (["--ignore-eos", "--max-tokens", 8], "uvwxyza"),
        (["--logit-bias", "119=-inf", "--logit-bias", "122=9"], "uvz"),
        (["--bad-token-sequences", "117,118", "--logit-bias", "122=9"], "uz"),
        (["--allowed-token-ids", "117", "--allowed-token-ids", "118", "--max-tokens", 2], "uv"),
        (["--n", 3, "--max-batch-size", 1, "--max-tokens", 2], "uv\n\nuv\n\nuv"),
        (["--regex", "u[0-9v]=[0-9a]"], "uv=a"),
        (["--choice", "no", "--choice", "up"], "up"),
        (["--json-schema", "schema.json"], '{"é": 1}'),
        (["--lark", "grammar.lark", "--no-fast-forward"], "(a)"),
        (["--preset", "short.toml"], "u"),
        (["--preset", "short.toml", "--max-tokens", 2], "uv"),
    ],
)
def test_flags_take_effect(command, flags, text):
    Path("schema.json").write_text('{"const": {"é": 1}}', encoding="utf-16")
    Path("grammar.lark").write_text('start: "(" /[a-c]/ ")"')
    Path("short.toml").write_text("max_tokens = 1")
    outcome = command("generate", "t", "--raw", "--temperature", 0, *flags)
    assert (outcome.status, outcome.out) == (0, text + "\n")


@pytest.mark.parametrize("flags", [["--ngram-drafts"], ["--draft-model", "small", "--draft-tokens", 4]])
def test_drafts_keep_the_text_and_report_their_acceptance(command, flags):
    outcome = command("generate", "tuvwxyz st", "--raw", "--stats", *flags)
    assert outcome.out == "uvwxyz\n"
    assert "% of drafts accepted" in outcome.err


def test_model_defaults_lie_under_presets_and_flags(command, model):
    model.generation_config = {"max_new_tokens": 2, "repetition_penalty": 1000.0, "eos_token_id": 256}
    arguments = ("generate", "ut", "--raw", "--logit-bias", "65=1", "--top-k", 1)
    assert command(*arguments).out == "Aa\n"
    assert command(*arguments, "--repetition-penalty", 1).out == "uv\n"
    assert command("generate", "ut", "--raw", "--preset", "unmodified").out == "uv\n"
    assert command(*arguments, "--no-model-defaults").out == "uvwxyz\n"
    model.generation_config = {"num_beams": 4}
    assert "num_beams=4" in command(*arguments).err


def test_json_shows_logprobs(command):
    (record,) = command("generate", "xy", "--raw", "--json", "--logprobs", 1, "--prompt-logprobs", 0).records
    (output,) = record["outputs"]
    assert (output["text"], output["token_ids"], output["finish_reason"]) == ("z", [122, 256], "stop")
    assert output["logprobs"][0]["top"] == [{"token_id": 122, "logprob": pytest.approx(0, abs=1e-6)}]
    assert [entry and entry["token_id"] for entry in record["prompt_logprobs"]] == [None, 121]


def test_a_grammar_cut_short_is_pointed_out(command):
    outcome = command("generate", "t", "--regex", "a{9}", "--max-tokens", 2)
    assert (outcome.out, outcome.err.split(";")[0]) == ("aa\n", "warning: the output was cut short")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Missing argument"),
        ([""], "the prompt is empty"),
        (["!", "--raw"], "the output failed"),
        (["a" * 600], "over the limit of 512; raise it with --max-length"),
        (["a", "--json", "--logprobs", 21], "over the limit of 20; raise it with --max-logprobs"),
        (["a", "--json", "--logprobs", 3, "--max-logprobs", 2], "logprobs is 3, over the limit of 2;"),
        (["a", "--temprature", 1], "--temperature"),
        (["a", "--top-k", "many"], "Invalid value for '--top-k'"),
        (["a", "--top-p", 2], "top_p must be a number in (0, 1], got 2"),
        (["a", "--logit-bias", "5"], "takes ID=BIAS"),
        (["a", "--stop-token-ids", "5;6"], "takes token ids"),
        (["a", "--stop-token-ids", "999"], "999"),
        (["a", "--preset", "gredy"], "did you mean 'greedy'"),
        (["a", "--json-schema", "absent.json"], "absent.json: No such file"),
        (["a", "--regex", "("], "unclosed group"),
        (["a", "--regex", "a", "--choice", "b"], "one grammar at most"),
        (["a", "--json-schema-ignore", "not"], "needs --json-schema"),
        (["a", "--logprobs", 1], "need --json"),
        (["a", "--logprob-token-ids", 0], "--logprob-token-ids needs --json"),
        (["a", "--json", "--logprobs-mode", "raw_logits"], "Invalid value for '--logprobs-mode'"),
        (["a", "--draft-tokens", 2], "needs --ngram-drafts or --draft-model"),
        (["a", "--raw", "--system", "s"], "--raw"),
    ],
)
def test_a_mistake_gets_one_line(command, arguments, message):
    outcome = command("generate", *arguments)
    assert outcome.status != 0
    assert outcome.out.strip() == ""
    (line,) = outcome.err.splitlines()
    assert message in line


def test_compilations_are_kept_in_the_users_cache_folder(tmp_path):
    code = f"import jax, {session.__name__} as s; s.use_compilation_cache(); jax.jit(lambda x: x + 1)(1)"
    environment = {k: v for k, v in os.environ.items() if "CACHE" not in k} | {
        "XDG_CACHE_HOME": str(tmp_path)
    }
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert any((tmp_path / "jax-sampling" / "xla").iterdir())


@pytest.mark.parametrize(("ending", "status"), [("closed pipe", 1), ("Ctrl-C", 130)])
def test_a_real_process_streams_and_ends_cleanly(tmp_path, ending, status):
    arguments = ["generate", "Hi", "--model", write_checkpoint(tmp_path / "model"), "--regex", "(xy?)+"]
    cache = jax.config.jax_compilation_cache_dir or str(tmp_path / "cache")
    with subprocess.Popen(
        [sys.executable, "-m", "jax_sampling.cli", *arguments, "--ignore-eos"],
        env={**os.environ, "JAX_COMPILATION_CACHE_DIR": cache},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout.read(1) == b"x"
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        # Whether a wait is long enough to be announced depends on the machine.
        waits = (b"note: jax_sampling is compiling", b"still loading: ")
        said = [line for line in process.stderr if not line.startswith(waits)]
        assert (said, process.wait(60)) == ([], status)


def test_a_wrong_back_end_is_refused_before_the_model_loads(command, monkeypatch):
    monkeypatch.setattr("jax_sampling_models.load", pytest.fail)
    outcome = command("generate", "Hi", "--backend", "palas")
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("error: backend must be one of auto, cpu,")
