import copy
import dataclasses
import json
import pickle
import types

import pydantic
import pytest

import jax_sampling as js
from jax_sampling.params import SamplingParams, StructuredOutputsParams


def like_vllms(**fields):
    unset = dict.fromkeys(("json", "regex", "choice", "grammar", "json_object", "structural_tag"))
    options = {"disable_any_whitespace": False, "disable_additional_properties": False}
    return types.SimpleNamespace(**unset | options | {"whitespace_pattern": None, "_backend": "x"} | fields)


@pytest.mark.parametrize("form", [StructuredOutputsParams, dict, like_vllms])
def test_each_form_of_structured_outputs_gives_the_same_params(form):
    params = SamplingParams(structured_outputs=form(choice=["a", "b"], json_object=False))
    assert repr(params) == "SamplingParams(structured_outputs=StructuredOutputsParams(choice=('a', 'b')))"
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params


def test_both_fields_come_back_from_json_and_from_a_preset(tmp_path):
    form = StructuredOutputsParams(json={"type": "integer"}, disable_any_whitespace=True)
    params = SamplingParams(structured_outputs=form, thinking_token_budget=3)
    assert SamplingParams.from_dict(json.loads(json.dumps(dataclasses.asdict(params)))) == params
    preset = tmp_path / "mine.toml"
    preset.write_text('thinking_token_budget = 3\n[structured_outputs.json]\ntype = "integer"')
    assert SamplingParams.from_preset(preset) == params


def test_a_schema_is_copied_or_read_from_its_class():
    class Point(pydantic.BaseModel):
        x: int

    schema = Point.model_json_schema()
    form = StructuredOutputsParams(json=schema)
    schema["properties"].clear()
    assert form == StructuredOutputsParams(json=Point)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "exactly one of json, .*got none"),
        ({"json_object": False}, "got none"),
        ({"regex": "a", "choice": ["a"]}, "got regex and choice"),
        ({"regx": "a"}, "unknown key of structured_outputs 'regx'; did you mean 'regex'"),
        ({"choice": "yes"}, r"structured_outputs\.choice must be a list of strings"),
        ({"choice": []}, "at least one string"),
        ({"json": [1]}, r"structured_outputs\.json must be a dict or JSON text"),
        ({"json": {}, "disable_any_whitespace": False}, "disable_any_whitespace=False.*max_whitespace"),
        (like_vllms(json={}, whitespace_pattern=" *"), "whitespace_pattern=.*max_whitespace"),
        (like_vllms(json={}, disable_additional_properties=True), '"additionalProperties": false'),
        (like_vllms(json={}, from_a_later_release=1), "'from_a_later_release'"),
    ],
)
def test_bad_structured_outputs_are_refused_by_name(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SamplingParams(structured_outputs=given)


@pytest.mark.parametrize(
    "form", [{"json": {"type": "integer"}}, {"regex": ""}, {"choice": ["a", "b"]}, {"json_object": True}]
)
def test_structured_outputs_go_through_json_and_back(form):
    params = SamplingParams(structured_outputs=form, seed=1)
    stored = json.loads(json.dumps(params.changed()))
    assert stored == {"seed": 1, "structured_outputs": form}
    assert SamplingParams.from_dict(stored) == params
    assert repr(params).startswith("SamplingParams(seed=1, structured_outputs=StructuredOutputsParams(")


def test_a_request_body_can_have_both_fields():
    params = SamplingParams.from_openai({"structured_outputs": {"regex": "a"}, "thinking_token_budget": 0.0})
    assert params.structured_outputs == StructuredOutputsParams(regex="a")
    assert params.changed() == {"structured_outputs": {"regex": "a"}, "thinking_token_budget": 0}
    assert SamplingParams(thinking_token_budget=-1) == SamplingParams()
    with pytest.raises(ValueError, match="thinking_token_budget must be an integer of at least -1"):
        SamplingParams(thinking_token_budget=-2)


@pytest.mark.parametrize(
    ("name", "value"), [("structured_outputs", {"regex": "a"}), ("thinking_token_budget", 0)]
)
def test_a_sampler_never_drops_what_needs_a_controller(name, value):
    params = SamplingParams(**{name: value})
    with pytest.raises(ValueError, match=f"^{name}=.*use an Engine"):
        js.Sampler(8).init([params])
    with pytest.raises(ValueError, match=f"^{name} needs a controller"):
        params.for_sampler()


def test_vllms_other_fields_pass_only_where_they_ask_for_nothing():
    assert SamplingParams(best_of=1, detokenize=True, guided_decoding=None, n=2) == SamplingParams(n=2)
    with pytest.raises(TypeError) as refusal:
        SamplingParams(detokenize=False, best_of=3)
    first, second = str(refusal.value).splitlines()
    assert first.startswith("vLLM's detokenize=False is not supported: leave it out")
    assert second.startswith("vLLM's best_of=3 is not supported: ask for n outputs")


def test_a_long_list_is_cut_short_in_the_repr():
    shown = repr(SamplingParams(allowed_token_ids=range(50_000), output_kind="delta"))
    assert shown == (
        "SamplingParams(allowed_token_ids=(0, 1, 2, 3, 4, 5, 6, 7, ... 49992 more), output_kind='delta')"
    )
