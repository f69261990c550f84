"""The device half loads nothing of the host half, and importing it leaves JAX as it was."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import jax_sampling as js

pytestmark = pytest.mark.oldest

PROGRAM = """
import json, sys
import jax, numpy as np
from jax._src import xla_bridge

before = dict(jax.config.values)
import jax_sampling as js
js.Sampler, js.sample, js.ops, js.penalizers
sampler = js.Sampler(4, backend="accelerator")
sampler.check(js.SamplingParams(frequency_penalty=1, dry_multiplier=1, logit_bias={1: 2}), 3)
backend_started = xla_bridge.backends_are_initialized()

def step(logits):
    state = sampler.init([js.SamplingParams()], [[1]])
    return sampler.update(state, sampler.sample(state, logits).token_ids)

jax.eval_shape(step, np.zeros((1, 4), np.float32))
changed = [name for name, value in before.items() if jax.config.values[name] != value]
print(json.dumps({"backend_started": backend_started, "changed": changed, "modules": list(sys.modules)}))
"""


@pytest.fixture(scope="module")
def fresh_process():
    return json.loads(
        subprocess.run([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, check=True).stdout
    )


def test_importing_and_checking_start_no_backend(fresh_process):
    assert not fresh_process["backend_started"]


def test_no_setting_of_jax_changes(fresh_process):
    assert fresh_process["changed"] == []


def test_using_a_sampler_loads_nothing_of_the_host_half(fresh_process):
    heavy = {"flax", "optax", "tokenizers", "llguidance", "huggingface_hub", "jax_sampling_models"}
    host = {"jax_sampling.engine", "jax_sampling.controllers", "jax_sampling.cli"}
    assert "jax_sampling.sampler" in fresh_process["modules"]
    assert not (heavy | host).intersection(fresh_process["modules"])


def test_every_public_name_is_there_and_no_other():
    for module in (js, js.ops, js.penalizers):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []
    with pytest.raises(AttributeError, match="Samplr"):
        js.Samplr  # noqa: B018


def test_every_folder_of_the_package_is_installed():
    root = Path(__file__).parents[1]
    listed = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {".".join(file.parent.relative_to(root).parts) for file in root.glob("jax_sampling/**/*.py")}
    models = root / "models"
    folders |= {".".join(file.parent.relative_to(models).parts) for file in models.glob("**/*.py")}
    assert folders == set(listed) - {"jax_sampling.presets"}
