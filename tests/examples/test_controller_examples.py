import pytest

import jax_sampling as js
from examples import avoid_phrase, best_branch, confident_branches, json_extraction
from jax_sampling_models import load

pytestmark = [pytest.mark.real_model, pytest.mark.slow, pytest.mark.real_padding]


@pytest.fixture(scope="module")
def engine():
    with js.Engine(
        load("HuggingFaceTB/SmolLM2-135M-Instruct"), 4, max_length=256, batch_buckets=[4]
    ) as engine:
        yield engine


def test_json_extraction(engine):
    assert json_extraction.extract(engine, json_extraction.TEXTS) == [
        {"name": "Maria", "age": 34, "city": "Lisbon"},
        {"name": "Tom", "age": 58, "city": "Oslo"},
    ]


def test_avoid_phrase(engine):
    free, steered = avoid_phrase.compare(engine, "What is the capital of France?", "capital of France")
    assert "capital of France" in free
    assert "capital of france" not in steered.lower()
    assert "Paris" in steered


def test_best_branch(engine):
    branches = best_branch.ranked_branches(engine, "Why do cats purr?", "Cats purr because")
    assert sorted(branch.branch for branch in branches) == [(0,), (1,), (2,), (3,)]
    assert all(branch.text.startswith("Cats purr because ") for branch in branches)
    assert len({branch.text for branch in branches}) == 4
    assert best_branch.score(branches[0]) > best_branch.score(branches[-1])


def test_confident_branches(engine):
    outputs, pruned = confident_branches.answer(engine, "What is the largest planet?")
    assert 0 < len(pruned) < len(outputs) == 4
    assert ["Jupiter" in output.text for output in outputs] == [branch not in pruned for branch in range(4)]
