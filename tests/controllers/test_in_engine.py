"""Grammars under the real engine and sampler."""

import json

import jsonschema
import pytest

import jax_sampling as js
from examples.scripted_model import BYTES_AND_EOS, ScriptedModel
from jax_sampling.controllers import Choice, JsonSchema
from tests.controllers.grammars.schemas import SCHEMAS
from tests.controllers.loop import WORDS
from tests.engine.helpers import engine_for


@pytest.fixture(scope="module")
def engine():
    # Words take the place of control characters, which keeps the vocabulary's size that of other tests.
    words = [word.encode() for word in WORDS if word != "<eos>"]
    with engine_for(ScriptedModel(token_bytes=[*words, *BYTES_AND_EOS[len(words) :]])) as engine:
        yield engine


@pytest.mark.parametrize("fast_forward", [True, False])
def test_every_output_validates_with_children_penalties_and_min_tokens(engine, fast_forward):
    params = js.SamplingParams(
        n=3, seed=1, min_tokens=12, repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=0.5
    )
    grammars = [JsonSchema(schema, fast_forward=fast_forward) for schema in SCHEMAS.values()]
    results = engine.generate(list(SCHEMAS), params, controller=grammars)
    assert len(results) >= 20
    for schema, result in zip(SCHEMAS.values(), results, strict=True):
        assert [output.finish_reason for output in result.outputs] == ["stop"] * 3
        for output in result.outputs:
            jsonschema.validate(json.loads(output.text), schema, format_checker=jsonschema.FormatChecker())
    assert len({output.text for result in results for output in result.outputs}) > 2 * len(results)


def test_forced_bytes_never_show_half_a_character(engine):
    params = js.SamplingParams(n=8, seed=0, temperature=100, output_kind="delta")
    engine.add_request("a", "Pick", params, controller=Choice(["一", "三"]))
    pieces = []
    while engine.has_work():
        pieces += [output.text for result in engine.step() for output in result.outputs if output.text]
    assert len(pieces) == 8
    assert set(pieces) == {"一", "三"}
