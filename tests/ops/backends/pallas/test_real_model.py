"""The command line with the interpreted kernels, on a real model."""

import functools

import pytest

from jax_sampling.cli import main, session
from jax_sampling.ops.backends import registry
from tests.ops.backends.pallas.setups import on_each_kernel

REQUEST = ["generate", "Tell me a story.", "--seed", "3", "--max-tokens", "40", "--temperature", "0.9"]
RULES = ["--top-p", "0.95", "--min-p", "0.001", "--repetition-penalty", "1.1"]


@pytest.mark.real_model
@on_each_kernel
def test_a_seed_gives_the_defaults_text(backend, capsys, monkeypatch):
    monkeypatch.setattr(session, "use_compilation_cache", lambda: None)
    kind, launches = registry.BACKENDS[backend], []
    noting = functools.partial(lambda launch, *given: launches.append(backend) or launch(*given), kind.launch)
    monkeypatch.setattr(kind, "launch", noting)

    def text(*flags):
        assert main([*REQUEST, *RULES, *flags]) == 0
        return capsys.readouterr().out

    expected = text()
    assert len(expected.split()) > 20 and not launches
    assert text("--backend", backend) == expected and launches
