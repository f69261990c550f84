import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from jax_sampling.controllers import GrammarLimits, JsonSchema
from tests.controllers.grammars.schemas import SCHEMAS, array, record
from tests.controllers.loop import EOS, TEXT, noise, prefer, run_one

pytestmark = pytest.mark.oldest

ROOT = {"$ref": "#"}


def generate(grammar, logits=None, **options):
    return run_one(grammar, logits or noise(0), TEXT, **{"eos": [EOS], "max_tokens": 300, **options})


def text_of(grammar, logits=None, **options):
    result = generate(grammar, logits, **options)
    assert (result.reason, result.error) == ("stop", None)
    return TEXT.decode(result.token_ids)


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("options", [{}, {"fast_forward": False}, {"max_whitespace": 2}])
def test_outputs_validate(name, options):
    for seed in range(3):
        text = text_of(JsonSchema(SCHEMAS[name], **options), noise(seed, favour={EOS: 3, ord("n"): 2}))
        jsonschema.validate(json.loads(text), SCHEMAS[name], format_checker=jsonschema.FormatChecker())


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf", "bud"] = "leaf"


class Twig(pydantic.BaseModel, extra="forbid"):
    kind: Literal["twig"] = "twig"
    end: "Leaf | Twig" = pydantic.Field(discriminator="kind")


def test_a_tagged_union_of_pydantic_classes_always_has_its_tag():
    texts = [text_of(JsonSchema(Twig), noise(seed)) for seed in range(12)]
    assert {Twig.model_validate_json(text).end.kind for text in texts} == {"leaf", "bud", "twig"}
    for text in texts:
        jsonschema.validate(json.loads(text), Twig.model_json_schema())


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.5},
        {"exclusiveMinimum": 3, "exclusiveMaximum": 3.25},
        {"minimum": -0.5, "exclusiveMaximum": 0},
        {"minimum": -2.5, "exclusiveMaximum": -2},
    ],
)
def test_an_excluded_bound_of_a_narrow_range_is_never_written(bounds):
    schema = {"type": "number", **bounds}
    for favoured in ([EOS], [EOS, ord("0")]):
        text = text_of(JsonSchema(schema), prefer(*favoured, size=len(TEXT.token_bytes)))
        jsonschema.validate(json.loads(text), schema)


def test_a_schema_can_be_text_or_a_pydantic_class():
    class Pet(pydantic.BaseModel, extra="forbid"):
        legs: int = pydantic.Field(ge=2, le=4, description="How many")
        tame: bool

    assert Pet.model_validate_json(text_of(JsonSchema(Pet))).legs in (2, 3, 4)
    assert text_of(JsonSchema('{"const": [1, 2]}')) == "[1, 2]"


def test_whitespace_is_bounded():
    spaces = noise(0, favour={ord(" "): 50})
    assert text_of(JsonSchema(array({"const": 1}, 2, 2)), spaces) == "[1, 1]"
    assert text_of(JsonSchema(array({"const": 1}, 2, 2), max_whitespace=2), spaces) == "[  1  ,  1  ]"


def nested(levels):
    """The constant has one spelling, unlike 0, which llguidance 1.11 also allows as `-0`."""
    return array(nested(levels - 1), 1, 1) if levels else {"const": 1}


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        (JsonSchema("{"), "it is not JSON"),
        (JsonSchema("[1]"), "must be an object or a boolean"),
        (JsonSchema("[" * 100_000), "nests too deep"),
        (JsonSchema('{"maximum": NaN}'), "must be finite, got nan at #/maximum"),
        (JsonSchema({"maximum": "10"}), "maximum"),
        (JsonSchema({"maximum": None}), "maximum"),
        (JsonSchema({"type": None}), "type"),
        (JsonSchema(nested(150), limits=GrammarLimits(max_depth=200)), "move inner parts into"),
        (JsonSchema(False), "matches nothing"),
        (JsonSchema({"type": "strin"}), "Invalid type"),
        (JsonSchema({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (JsonSchema({"$ref": "#/$defs/absent"}), "absent"),
        (JsonSchema(record(a={"uniqueItems": True})), "'uniqueItems' at #/properties/a is not supported"),
        (
            JsonSchema(array({"maxlength": 3})),
            "at #/items, unknown keyword 'maxlength'; did you mean 'maxLength'",
        ),
        (JsonSchema({"type": "integer", "min": 3}), "unknown keyword 'min'; did you mean 'minimum'"),
        (JsonSchema({"regex": "a+"}), "did you mean 'pattern'"),
        (JsonSchema({"choices": ["a"]}), "did you mean 'enum'"),
        (JsonSchema({**SCHEMAS["draft 7"], "dependentRequired": {"a": ["b"]}}), "'dependentRequired'"),
        (JsonSchema({"x-guidance": {"lenient": True}}), "'x-guidance'"),
        (JsonSchema({"enum": [2**53 + 1]}), "got 9007199254740993 at #/enum"),
        (
            JsonSchema(nested(100)),
            r"nesting is 101, over the limit of 100.*max_depth",
        ),
        (JsonSchema({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "use anyOf$"),
        (
            JsonSchema(array({"properties": {str(i): {} for i in range(5_001)}})),
            "names at #/items/properties is 5001, over the limit of 5000.*max_properties",
        ),
        (JsonSchema({"required": ["a", "b"]}, limits=GrammarLimits(max_properties=1)), "#/required is 2"),
        (JsonSchema({"minProperties": 2}), "minProperties at # must be at most 1.*got 2"),
        (
            JsonSchema({"oneOf": [record(k={"const": 1})] * 2, "discriminator": {"propertyName": "k"}}),
            "use anyOf$",
        ),
        (JsonSchema(record(a=ROOT)), "at #/properties/a would have to contain itself"),
        (JsonSchema({"type": "array", "items": ROOT, "minItems": 1}), "at #/items would"),
        (JsonSchema({"anyOf": [record(a=ROOT), {"allOf": [record(b=ROOT)]}]}), "contain itself"),
        (
            JsonSchema(array({"$ref": "#/$defs/a%20b"}) | {"$defs": {"a b": record(x={"$ref": "#/items"})}}),
            "at #/items would",
        ),
    ],
)
def test_bad_schemas_are_refused_in_one_line(grammar, reason):
    for admit in (grammar.validate, lambda: generate(grammar)):
        with pytest.raises(ValueError, match=reason) as refusal:
            admit()
        assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "grammar",
    [
        JsonSchema(record(a={"anyOf": [ROOT, {"type": "null"}]})),
        JsonSchema(record(a=ROOT) | {"type": ["object", "null"]}),
        JsonSchema(record(a=ROOT) | {"required": []}),
        JsonSchema(record(a={"type": "array", "items": ROOT, "minItems": 0})),
        JsonSchema({"const": 1, "$defs": {"unused": record(a={"$ref": "#/$defs/unused"})}}),
    ],
)
def test_recursion_with_a_way_out_is_accepted(grammar):
    assert generate(grammar, max_tokens=4).error is None


@pytest.mark.parametrize("levels", [99, 120])
def test_nesting_works_up_to_the_limit_which_can_be_raised(levels):
    grammar = JsonSchema(nested(levels), limits=GrammarLimits(max_depth=levels + 1))
    assert text_of(grammar) == "[" * levels + "1" + "]" * levels


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(10_000)}
    grammar = JsonSchema({"$defs": {**links, "10000": {"const": 1}}, "$ref": "#/$defs/0"})
    grammar.validate()
    assert text_of(grammar) == "1"
