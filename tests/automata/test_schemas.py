"""Random walks through a schema's automaton are valid, and each mask on the way is within the host's."""

import itertools
import json
import typing

import jsonschema
import pydantic
import pytest

from jax_sampling.automata.languages.characters import acceptor
from jax_sampling.controllers import AnyJson, JsonSchema
from tests.automata.walks import OnHost
from tests.controllers.real_tokenizers import tokenizer_like

pytestmark = pytest.mark.oldest

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


RECORD = closed(name=STRING, ID=INTEGER, yes={"type": "boolean"}, tags={"type": "array", "items": STRING})
TREE = closed(children={"type": "array", "items": {"$ref": "#"}})
NAMED = {"properties": {"ab": {"minimum": 3}}}

SAME_AS_THE_HOST = {
    "record": RECORD,
    "optional keys": closed(["c"], a=INTEGER, ab=NULL, c={"type": "number"}, d=STRING),
    "no required key": closed([], a=NULL, b=False, c=NULL),
    "odd keys": closed([], **{'"': NULL, "\n": NULL, "é/": NULL, "\x01": NULL, "\x7f": NULL, "": NULL}),
    "constants": {"enum": [1.0, -2.5, 1e-7, "é\n\x7f", 'a"', None, True, [1, [False]], {"b": 1, "a": "x"}]},
    "filtered constants": {"type": ["string", "integer"], "maxLength": 1, "enum": ["a", "bc", 1, 1.5, None]},
    "lengths": {"type": "string", "minLength": 2, "maxLength": 4},
    "unanchored pattern": {"type": "string", "pattern": r"a\d|^b|c$", "maxLength": 5},
    "escapes in a pattern": {"type": "string", "pattern": r'^["\\\n\x01]+[^a]\w$'},
    "look-ahead": {"type": "string", "pattern": "^(?=.*[0-9])[a-z0-9]{2,4}$"},
    "dates": closed(a={**STRING, "format": "date-time"}, b={**STRING, "format": "uuid"}),
    "counts": {"type": "array", "items": NULL, "minItems": 2, "maxItems": 3},
    "tuple": {"type": "array", "prefixItems": [NULL, INTEGER], "items": {"const": "a"}, "minItems": 1},
    "short tuple": {"type": "array", "prefixItems": [NULL, INTEGER, NULL], "maxItems": 2},
    "range": {"type": "integer", "minimum": 17, "exclusiveMaximum": 1203, "multipleOf": 7},
    "map": {"type": "object", "additionalProperties": INTEGER, "minProperties": 1, "maxProperties": 2},
    "other keys": {**closed(["a", "z"], a=NULL, b=NULL), "additionalProperties": INTEGER},
    "one key at least": {**closed([], a=NULL, b=NULL, c=NULL), "minProperties": 1},
    "key patterns": {
        **closed([], aa={"minimum": 0}),
        "patternProperties": {"^a": INTEGER, "^b$": NULL},
        "additionalProperties": STRING,
    },
    **{
        f"key patterns before {keyword}": {
            "type": "object",
            "patternProperties": {"^a": INTEGER},
            keyword: value,
            "additionalProperties": NULL,
            "$defs": {"base": NAMED},
        }
        for keyword, value in {"anyOf": [NAMED], "allOf": [NAMED], "$ref": "#/$defs/base"}.items()
    },
    **{
        f"a branch of {anything}": {
            "anyOf": [anything, {"properties": {"a": NULL}}],
            **closed(c=NULL),
            "additionalProperties": NULL,
        }
        for anything in ({}, True, {"allOf": [{"title": "Anything"}]})
    },
    "divided tuple": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [NULL],
        "allOf": [{}],
        "additionalItems": INTEGER,
    },
    "tuple of two drafts": {
        "type": "array",
        "prefixItems": [NULL],
        "items": INTEGER,
        "additionalItems": False,
    },
    "key names": {"type": "object", "propertyNames": {"pattern": "^[xy]+$"}, "additionalProperties": NULL},
    "unions": {"anyOf": [closed(a=INTEGER), closed(a=STRING, b=NULL), {"type": ["null", "boolean"]}]},
    "tagged": {"oneOf": [closed(kind={"const": "a"}, x=NULL), closed(kind={"const": "b"})]},
    "merged": {
        "$ref": "#/$defs/base",
        **closed(["a"], a={"maximum": 5}, b=NULL),
        "allOf": [{"properties": {"a": {"minimum": 2}}}],
        "$defs": {"base": {"properties": {"b": True, "a": INTEGER}}},
    },
}


class Pet(pydantic.BaseModel):
    kind: typing.Literal["cat", "dog"]
    weight: float = pydantic.Field(gt=0, le=80.5)
    friend: "Pet | None" = None


WITHIN_THE_HOST = {
    "anything": {},
    "no type": {"minimum": 3, "maxLength": 1, "items": NULL, "required": ["a"]},
    "tree": TREE,
    "pydantic": Pet.model_json_schema(),
    "cents": {"type": "number", "minimum": -1.5, "maximum": 20, "multipleOf": 0.25},
    **{name: {**STRING, "format": name} for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri")},
}


def check(schema, *, exactly, count=12, options=None, **arguments):
    walker = OnHost(JsonSchema(schema, **options or {}), max_depth=2, **arguments)
    texts = {walker.compare(token_ids, exactly=exactly) for token_ids in walker.walks(count)}
    validator = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    for text in texts:
        validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
    assert len(texts) > 1


@pytest.mark.parametrize("name", SAME_AS_THE_HOST)
def test_masks_are_the_hosts(name):
    check(SAME_AS_THE_HOST[name], exactly=True)


@pytest.mark.parametrize("name", WITHIN_THE_HOST)
def test_masks_are_within_the_hosts(name):
    check(WITHIN_THE_HOST[name], exactly=False)


@pytest.mark.parametrize("name", ["record", "constants", "other keys", "tuple"])
def test_free_whitespace(name):
    check(SAME_AS_THE_HOST[name], exactly=True, options={"max_whitespace": 2})


@pytest.mark.parametrize("kind", ["llama2", "mistral with added", "qwen3"])
def test_real_kinds_of_vocabulary(kind):
    tokenizer = tokenizer_like(kind)
    check(RECORD, exactly=True, count=6, tokenizer=tokenizer, eos=tokenizer.eos)


def test_a_branch_that_allows_anything_names_no_keys():
    branches = [{}, {"properties": {"a": INTEGER}}]
    grammar = JsonSchema({"anyOf": branches, "type": "object", "properties": {"c": INTEGER}})
    ours, theirs = OnHost(grammar).accepts, acceptor(grammar._source())
    for text, is_allowed in {'{"c": 1, "a": "x"}': True, '{"a": 1, "c": 1}': False}.items():
        assert ours(text) == theirs(text.encode()) == is_allowed


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_recursion_and_open_values_stop_at_the_stated_depth(depth):
    trees, anything = (OnHost(JsonSchema(schema), max_depth=depth) for schema in (TREE, {}))
    tree, value = {"children": []}, 1
    for level in range(5):
        assert trees.accepts(json.dumps(tree)) == anything.accepts(json.dumps(value)) == (level <= depth)
        tree, value = {"children": [{"children": []}, tree]}, {"a": value} if level % 2 else [0, value]


def test_any_json_nests_to_the_stated_depth():
    objects, anything = (OnHost(AnyJson(objects_only=only), max_depth=1) for only in (True, False))
    texts = ["1", "[1]", "[[1]]", '{"a": 1}', '{"a": [1]}', '{"a": [[1]]}']
    assert list(filter(anything.accepts, texts)) == ["1", "[1]", '{"a": 1}']
    assert list(filter(objects.accepts, texts)) == ['{"a": 1}', '{"a": [1]}']


RANGES = [
    {"minimum": 0},
    {"maximum": 0},
    {"minimum": 0, "maximum": 1},
    {"exclusiveMinimum": 0, "exclusiveMaximum": 2.5},
    {"minimum": -1.25, "maximum": 12.05},
    {"exclusiveMinimum": -21, "maximum": -0.5},
    {"minimum": 0.15, "maximum": 0.205},
    {"exclusiveMinimum": 9.9},
    {"multipleOf": 0.05, "maximum": 10},
]


@pytest.mark.parametrize("bounds", RANGES, ids=str)
def test_every_short_number(bounds):
    grammar = JsonSchema({"type": "number", **bounds})
    ours, theirs = OnHost(grammar).accepts, acceptor(grammar._source())
    fractions = ["." + "".join(digits) for n in (1, 2, 3) for digits in itertools.product("01259", repeat=n)]
    wholes = ["0", "00", "1", "2", "3", "9", "10", "12", "20", "21", "100"]
    for parts in itertools.product(["", "-"], wholes, ["", ".", *fractions]):
        text = "".join(parts)
        if ours(text):
            assert theirs(text.encode()), text
        elif "." not in text or not text.endswith("0"):  # A needless last zero may be refused.
            assert not theirs(text.encode()) or text == "-0", text
