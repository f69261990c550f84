import pytest

from jax_sampling._util import suggestions
from jax_sampling.params import FIELD_NAMES

KNOWN = (*FIELD_NAMES, "definitions", "additionalProperties")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("topK", "top_k"),
        ("tpo_k", "top_k"),
        ("sead", "seed"),
        ("max_token", "max_tokens"),
        ("presense_penalti", "presence_penalty"),
        ("additonalProperties", "additionalProperties"),
        ("max_completion_tokens", "max_tokens"),
        ("maxOutputTokens", "max_tokens"),
        ("min_new_tokens", "min_tokens"),
        ("stop_sequences", "stop"),
    ],
)
def test_a_near_miss_or_an_equivalent_gets_a_hint(name, meant):
    assert str(suggestions.unknown("key", name, KNOWN)) == f"unknown key {name!r}; did you mean {meant!r}?"


@pytest.mark.parametrize(
    "name", ["response_format", "function", "length_penalty", "top_a", "num_tokens", "k", "", 5, "tools"]
)
def test_any_other_name_gets_none(name):
    assert str(suggestions.unknown("key", name, KNOWN)) == f"unknown key {name!r}"
