import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from examples.scripted_model import ScriptedModel
from jax_sampling.cli import main, session
from jax_sampling.engine import Engine
from tests.engine.helpers import ENGINE_OPTIONS, EOS, VOCAB

INPUT, RESULTS = Path("in.jsonl"), Path("out.jsonl")


def alphabet(history):
    """Goes on from the last letter ("a" after anything else), and ends after "z". "!" gives NaN."""
    last = history[-1]
    wanted = EOS if last == ord("z") else last + 1 if ord("a") <= last < ord("z") else ord("a")
    logits = 30.0 * (np.arange(VOCAB) == wanted)
    return logits * np.nan if last == ord("!") else logits


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]


def texts(records):
    return {record["line"]: [output["text"] for output in record["outputs"]] for record in records}


def stored():
    return [json.loads(line) for line in RESULTS.read_text().splitlines()]


@pytest.fixture
def engine_options():
    return ENGINE_OPTIONS


@pytest.fixture
def shared_programs(monkeypatch, engine_options):
    """Gives the command's engine the sampler and shapes that other tests have compiled already."""
    monkeypatch.setattr(
        "jax_sampling.engine.Engine",
        lambda *arguments, **options: Engine(*arguments, **options | engine_options),
    )


@pytest.fixture
def batch(command, shared_programs):
    def run(lines, *flags):
        INPUT.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
        return command("batch", INPUT, "--raw", "--max-batch-size", 4, *flags)

    return run


@pytest.fixture
def model(monkeypatch):
    """The model that the command loads, whatever its name."""
    model = ScriptedModel(alphabet)
    monkeypatch.setattr("jax_sampling_models.load", lambda *arguments: model)
    monkeypatch.setattr(session, "use_compilation_cache", lambda: None)
    return model


@pytest.fixture
def command(model, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())
