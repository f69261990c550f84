"""Schemas as libraries and other tools write them: what they allow, and that all they allow is valid."""

import calendar
import copy
import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from benchmarks import schema_coverage
from benchmarks.schema_coverage import CONTEXT, END, faults, walk
from jax_sampling.controllers import JsonSchema, Lark, Step, Stop
from jax_sampling.controllers.grammars.schema import patterns
from tests.controllers.grammars.schemas import FLAG, SMALL, array, record
from tests.controllers.loop import unpack

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.oldest]

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def allowed(schema, *texts, **options):
    """Those of the texts that could be a finished output."""
    start = JsonSchema(schema, fast_forward=False, **options)
    start.check(CONTEXT)

    def allows(text):
        grammar = CONTEXT.copy_of(start)
        try:
            action = grammar.step(Step(added=tuple(text.encode())))
        except ValueError:
            return False
        return isinstance(action, Stop) or unpack(action.bitmask, END + 1)[END]

    return [text for text in texts if allows(text)]


def assert_splits(schema, good, bad, **options):
    good, bad = ([json.dumps(value, ensure_ascii=False) for value in values] for values in (good, bad))
    assert allowed(schema, *good, *bad, **options) == good


def outputs(schema, count=8):
    texts = [text for seed in range(count) if (text := walk(JsonSchema(schema), seed, 400))]
    assert len(texts) > count / 2
    return texts


def refusal(schema, **options):
    with pytest.raises(ValueError) as error:
        JsonSchema(schema, **options).validate()
    return str(error.value)


@pytest.mark.parametrize("beside", [{}, {"code": {"const": "\x1b"}}, {"code": {"pattern": r"^\x1b"}}])
@pytest.mark.parametrize(
    ("key", "escaped"),
    [("v", r"\u0076"), ("café", r"caf\u00e9"), ("😀", r"\ud83d\ude00"), ("\n", r"\u000a"), ("/", r"\/")],
)
def test_an_escaped_key_never_passes_its_schema(key, escaped, beside):
    plain = json.dumps(key, ensure_ascii=False)
    good = [f"{{{plain}: 1}}", f'{{{plain}: 1, "own": "x"}}', *[r'{"code": "\u001b"}'] * len(beside)]
    bad = [f'{{"{escaped}": "x"}}', f'{{{plain}: 1, "{escaped}": "x"}}']
    assert allowed({"properties": {key: INTEGER, **beside}}, *good, *bad) == good


@pytest.mark.parametrize(
    "schema",
    [
        {"patternProperties": {"^v": INTEGER}},
        {"allOf": [{"additionalProperties": True}, {"properties": {"v": INTEGER}}]},
        {"properties": {"v": INTEGER, "code": {"const": "\0"}}, "additionalProperties": STRING},
        {"required": ["v"], "minProperties": 2, "properties": {"v": {}}},
    ],
)
def test_other_ways_to_an_escaped_key(schema):
    assert allowed(schema, r'{"\u0076": "x"}', r'{"v": 1, "\u0076": "x"}') == []


def test_control_characters_stay_where_no_key_is_at_risk():
    assert_splits(record(text=STRING), [{"text": "\x01\n"}], [])


def test_february_29_is_written_in_leap_years_alone():
    years = [0, 4, 400, 1600, 1900, 2000, 2008, 2010, 2012, 2023, 2024, 2026, 2100, 9996]
    days = {f"{year:04}-02-29": year > 0 and calendar.isleap(year) for year in years}
    for month, day in itertools.product(range(14), (29, 30, 31)):
        days[f"2023-{month:02}-{day:02}"] = (
            1 <= month <= 12 and 1 <= day <= calendar.monthrange(2023, month)[1]
        )
    for name, suffix in (("date", ""), ("date-time", "T23:59:59.5+01:00")):
        good, bad = ([day + suffix for day in days if days[day] == real] for real in (True, False))
        assert_splits(
            {"type": "string", "format": name},
            good,
            [*bad, *(day + suffix for day in ("0000-01-01", "2023-01-00"))],
        )


@pytest.mark.parametrize(
    ("name", "parse"),
    [
        ("date", datetime.date.fromisoformat),
        ("time", lambda text: datetime.time.fromisoformat(text.upper())),
        ("date-time", lambda text: datetime.datetime.fromisoformat(text.upper())),
        ("uuid", uuid.UUID),
        ("uuid4", pydantic.TypeAdapter(pydantic.UUID4).validate_python),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
    ],
)
def test_random_strings_of_a_format_can_be_parsed(name, parse):
    for text in outputs({"type": "string", "format": name}):
        parse(json.loads(text))


def tagged(tag, **others):
    return record(kind={"const": tag}, **others)


CASES = {
    "leap second": ({"format": "time"}, ["12:18:59Z"], ["12:18:60Z", "23:59:60Z", "24:00:00Z"]),
    "format and pattern": ({"format": "date", "pattern": "^2"}, ["2024-02-29"], ["1996-02-29", "2023-02-29"]),
    "hostname": ({"format": "hostname"}, ["a." * 126 + "a"], ["a." * 127 + "a"]),
    "uri-reference": ({"format": "uri-reference"}, ["../a?b#c", "http://a:1/b", "urn:a:b"], ["a b", "1:a"]),
    "json-pointer": ({"format": "json-pointer"}, ["", "/a~0/b"], ["a", "/~2"]),
    "annotations": (
        {**SMALL, "self": {"not": 1}, "version": 1, "links": [], "markdownDescription": "", "Title": ""}
        | {"note": "", "href": "", "@type": "Thing", "enumNames": ["a"], "function": {}, "patterns": []},
        [1],
        [301],
    ),
    "no effect": ({**STRING, "uniqueItems": True, "then": False, "dependencies": {}}, ["a"], [1]),
    "unused definition": ({**FLAG, "$defs": {"a": {"not": FLAG}}}, [True], [1]),
    "any names": ({"propertyNames": STRING, "additionalProperties": FLAG}, [{"a": True}], [{"a": 1}]),
    "listed names": (
        {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": FLAG, "properties": {"c": {}}},
        [{}, {"b": True}, {"a": True, "b": False}],
        [{"c": True}, {"a": 1}],
    ),
    "names by pattern": (
        {"propertyNames": {"pattern": "^[0-9]+$"}, "patternProperties": {".*": FLAG}},
        [{"12": True}],
        [{"a": True}, {"12": 1}],
    ),
    "names by length": ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "no names": ({"propertyNames": False}, [{}], [{"a": 1}]),
    "int64": (
        {**INTEGER, "minimum": -(2**63), "maximum": 2**63 - 1},
        [0, 2**63 - 1, -(2**63) + 1024],
        [2**63, -(2**63) - 1],
    ),
    "uint64": ({**INTEGER, "minimum": 0, "maximum": 2**64 - 1}, [2**63 - 1], [-1, 2**64]),
    "no rounding up": ({**INTEGER, "maximum": 2**53 + 3}, [2**53 + 2], [2**53 + 4]),
    "large and excluded": ({**INTEGER, "exclusiveMinimum": 2**62}, [2**62 + 1024], [2**62]),
    "float64": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [-1.5, 10**18], [10**309]),
    "int32": ({**INTEGER, "format": "int32", "minimum": 0}, [2**31 - 1], [2**31, -1]),
    "whole floats": ({**STRING, "maxLength": 2.0, "minLength": 1.0}, ["ab"], ["", "abc"]),
    "huge length": ({**STRING, "maxLength": 2**63 - 1}, ["ab"], [1]),
    "split range": ({"allOf": [{"exclusiveMinimum": 0}, {"maximum": 0.5}]}, [0.001, 0.5], [0, 0.6]),
    "draft 4 range": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "type": "number"}
        | {"minimum": 0, "exclusiveMinimum": True, "maximum": 0.5},
        [0.5],
        [0],
    ),
    "draft 3 required": (
        {"$schema": "http://json-schema.org/draft-03/schema#", "properties": {"a": {"required": True}}},
        [{"a": 1}],
        [{}],
    ),
    "undefined": ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
    "pointer into an annotation": ({"$ref": "#/components/a~1b", "components": {"a/b": FLAG}}, [True], [1]),
    "anchor": ({"$ref": "#a", "$defs": {"b": {"$anchor": "a", **FLAG}}}, [True], [1]),
    "inner document": (
        {"$ref": "inner", "$id": "https://example.com/outer"}
        | {"$defs": {"a": STRING, "b": {"$id": "inner", "$ref": "#/$defs/a", "$defs": {"a": FLAG}}}},
        [True],
        ["a"],
    ),
    "oneOf of references": (
        {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}, {"type": "null"}]}
        | {"$defs": {"a": tagged("a"), "b": tagged("b", on=FLAG)}},
        [{"kind": "a"}, {"kind": "b", "on": True}, None],
        [{"kind": "b"}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schema_allows_what_is_valid_and_nothing_else(name):
    schema, good, bad = CASES[name]
    given = copy.deepcopy(schema)
    assert_splits(schema, good, bad)
    assert [fault for text in outputs(schema, 4) for fault in faults(schema, text)] == []
    assert schema == given


def test_nullable_adds_null_and_leaves_pointers_alone():
    inner = {**record(on=FLAG), "nullable": True}
    schema = record(a=inner, b={"$ref": "#/properties/a/properties/on"}, c={**FLAG, "nullable": False})
    good = [{"a": value, "b": True, "c": True} for value in (None, {"on": True})]
    assert_splits(schema, good, [good[0] | {"b": None}, good[0] | {"c": None}])


def test_an_escaped_key_is_not_written_within_lark():
    grammar = Lark('start: %json {"properties": {"v": {"type": "integer"}}}')
    grammar.check(CONTEXT)
    assert not unpack(grammar.step(Step(added=tuple(b'{"\\'))).bitmask, END)[ord("u")]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Black(pydantic.BaseModel, extra="forbid"):
    pet: Literal["cat"]
    coat: Literal["black"]


class White(pydantic.BaseModel, extra="forbid"):
    pet: Literal["cat"]
    coat: Literal["white"] = "white"


class Dog(pydantic.BaseModel, extra="forbid"):
    pet: Literal["dog"]


Cat = Annotated[Black | White, pydantic.Field(discriminator="coat")]


@pytest.mark.parametrize(
    "kind",
    [
        dict[Colour, bool],
        dict[Literal["a", "b"], bool],
        dict[uuid.UUID, bool],
        Annotated[Cat | Dog, pydantic.Field(discriminator="pet")],
        Annotated[int, pydantic.AfterValidator(int), pydantic.Field(gt=3, le=5)],
        Annotated[int, pydantic.Field(ge=0, le=2**63 - 1)],
        tuple[datetime.date, bool],
    ],
)
def test_pydantic_accepts_what_its_schemas_give(kind):
    adapter = pydantic.TypeAdapter(kind)
    texts = outputs(adapter.json_schema())
    assert len({repr(adapter.validate_json(text)) for text in texts}) > 1


@pytest.mark.parametrize(("whole", "places", "digits"), [(2, 1, 3), (3, 3, 3), (0, 2, 2), (2, 0, 2)])
def test_pydantics_pattern_for_a_decimal_keeps_to_its_digits(whole, places, digits):
    before = rf"\d{{0,{whole}}}"
    fraction = r"\d*\.\d*" if whole == places else rf"{before}\.\d{{0,{places}}}"
    pattern = rf"^(?!^[-+.]*$)[+-]?0*(?:{before}|(?=[\d.]{{1,{digits + 1}}}0*$){fraction}0*$)"
    limits = pydantic.Field(max_digits=digits, decimal_places=None if whole == places else places)
    adapter = pydantic.TypeAdapter(Annotated[decimal.Decimal, limits])
    texts = ["", ".", "-", "1", "-12", "123", "1234", "0.1", "0.12", "1.2", "12.3", "1.23", "12.34", "1x"]

    def is_valid(text):
        try:
            return adapter.validate_python(text) is not None
        except pydantic.ValidationError:
            return False

    good, bad = ([text for text in texts if is_valid(text) == valid] for valid in (True, False))
    assert_splits({**STRING, "pattern": pattern}, good, bad)


@pytest.mark.parametrize(
    ("pattern", "letters"),
    [
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-.01x"),
        (r"^(?!\.)(?!.*\.\.)[a.]*@a$", "a.@"),
        (r"^(?=.{1,3}$)(?=.*b)[ab]+", "abc"),
        (r"^(?!ab)(?!.*-)", "ab-"),
        (patterns._ZOD_DURATION, "P1DTHW"),
    ],
)
def test_a_look_ahead_is_restated_exactly(pattern, letters):
    restated = patterns.without_look_around(pattern)
    texts = ["".join(text) for length in range(6) for text in itertools.product(letters, repeat=length)]
    expected = [text for text in texts if re.search(pattern, text)]
    assert [text for text in texts if all(re.search(each, text) for each in restated)] == expected
    assert_splits({**STRING, "pattern": pattern}, expected[-3:], sorted({*texts} - {*expected})[:3])


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", pydantic.TypeAdapter(set[bool]).json_schema()),
        ("not", {"not": {"type": "array"}}),
        ("minProperties", {"minProperties": 2}),
        ("propertyNames", {"propertyNames": {"pattern": "^a", "maxLength": 3}}),
        ("gt", {"gt": "2024-01-01"}),
        ("minimum", {"minimum": 1e30}),
        *(("pattern", {"pattern": pattern}) for pattern in ("(?<=a)b", "^(?=a)b|c", "^(?!a+b)", "^(?=a)?b")),
        *(
            (slip, {"minItems": 1, slip: value})
            for slip, value in [("additonalProperties", False), ("max_length", 1), ("tpye", "null")]
        ),
    ],
)
def test_what_is_not_enforced_needs_a_waiver_by_name(keyword, schema):
    schema = array(schema, 1, 1)
    for others in ([], ["contains"]):
        assert re.search(f"#/items.*ignore=\\['{keyword}'\\]", refusal(schema, ignore=others))
    assert_splits(schema, [[[True, True]]], [[]], ignore=[keyword])


def test_a_waiver_names_keywords_and_not_properties():
    assert_splits(record(maxLength={"maxLength": 1}), [{"maxLength": "ab"}], [{}], ignore=["maxLength"])
    with pytest.raises(TypeError, match="ignore"):
        JsonSchema({}, ignore=[1])


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"name": "pet", "strict": True, "schema": FLAG}, "within its 'schema'"),
        ({"type": "function", "function": {"parameters": FLAG}}, "within its 'function'"),
        ({"$ref": "other.json#/a"}, "another document"),
        ({"type": "integer", "const": -1e19}, "within 2\\*\\*53"),
        ({"oneOf": [{"$ref": "#/$defs/a"}, tagged("a")], "$defs": {"a": tagged("a")}}, "use anyOf"),
        ({"oneOf": [{"$ref": "#/$defs/a"}, {"type": "number"}], "$defs": {"a": INTEGER}}, "use anyOf"),
        ({"type": "object", "required": ["a"], "additionalProperties": {"$ref": "#"}}, "contain itself"),
    ],
)
def test_refusals(schema, reason):
    assert re.search(reason, refusal(schema))


@pytest.mark.parametrize(
    ("schema", "warning", "good", "bad"),
    [
        (record(a={**STRING, "format": "path"}), "'path' at #/properties/a", {"a": "?"}, {"a": 1}),
        ({"format": "starts_with", "pattern": "^a.*"}, "'starts_with' at #", "ab", "b"),
        ({"propertyNames": {**INTEGER, "enum": [1]}}, "no key is written", {}, {"1": 1}),
    ],
)
def test_warnings(schema, warning, good, bad):
    with pytest.warns(UserWarning, match=warning):
        assert_splits(schema, [good], [bad])


def test_a_schema_of_unknown_keywords_alone_warns():
    with pytest.warns(UserWarning, match="allows any JSON.*'name'"):
        JsonSchema({"name": "string"}).validate()


@pytest.mark.parametrize("text", ["\x1b[2J\x9b\u202e", "\x1b[2J" + "a" * 5_000])
def test_quoted_values_are_escaped_and_short(text):
    schemas = [
        record(**{text: {"not": FLAG}}),
        record(**{text: False}),
        *({keyword: text} for keyword in ("$ref", "type", "items", "maximum")),
        {"pattern": f"(?<={text})"},
        {"pattern": f"({text}"},
    ]
    with pytest.warns(UserWarning) as caught:
        JsonSchema(record(**{text: {"format": text}})).validate()
    for message in [*map(refusal, schemas), str(caught[0].message)]:
        assert message.isprintable()
        assert len(message) < 600


def test_the_coverage_script_counts(tmp_path, capsys):
    for name, schema in enumerate([FLAG, {"not": FLAG}, {"minimun": 1}, {**FLAG, "links": []}]):
        (tmp_path / f"{name}.json").write_text(json.dumps(schema))
    schema_coverage.main(tmp_path, walks=2)
    assert "4 files, 3 taken by llguidance, 2 compiled, 4 outputs valid\n66.7%" in capsys.readouterr().out
    assert len(list(faults({"format": "date"}, '"2023-02-29"'))) == 1
