"""The order of a schema's keywords decides the order of an object's keys, and nothing else."""

import itertools

import pytest

from tests.controllers.grammars.test_real_schemas import INTEGER, STRING, assert_splits

pytestmark = pytest.mark.oldest

NULL = {"type": "null"}
DIVIDERS = {"allOf": [{}], "anyOf": [{"minItems": 1}, {"type": "null"}], "$ref": "#/$defs/anything"}


def each_order(divider, **keywords):
    for order in itertools.permutations([*keywords.items(), (divider, DIVIDERS[divider])]):
        yield {**dict(order), "$defs": {"anything": {}}}


@pytest.mark.parametrize("divider", DIVIDERS)
def test_additional_properties_leaves_out_the_patterns(divider):
    keywords = {"properties": {"b": NULL}, "patternProperties": {"^a": INTEGER}}
    for schema in each_order(divider, **keywords, additionalProperties=STRING):
        assert_splits(schema, [{"b": None, "ax": 1, "c": ""}], [{"ax": ""}, {"c": 1}, {"b": ""}])


@pytest.mark.parametrize("divider", DIVIDERS)
def test_additional_items_follows_its_list(divider):
    for schema in each_order(divider, items=[NULL], additionalItems=INTEGER):
        assert_splits(schema, [[None], [None, 1]], [[1], [None, None]])


@pytest.mark.parametrize("divider", DIVIDERS)
def test_prefix_items_holds_beside_the_older_keywords(divider):
    for schema in each_order(divider, prefixItems=[NULL], items=INTEGER, additionalItems=False):
        assert_splits(schema, [[None, 1]], [[1], [None, None]])
    for schema in each_order(divider, prefixItems=[{"minimum": 1}], items=[INTEGER]):
        assert_splits(schema, [[1, None]], [[0], [None]])


def test_keys_come_where_properties_or_additional_properties_first_stands():
    own, other = {"properties": {"a": True}}, {"allOf": [{"properties": {"b": True}}]}
    patterns, others = {"patternProperties": {"^x": NULL}}, {"additionalProperties": INTEGER}
    own_first, other_first = {"a": 1, "b": 1}, {"b": 1, "a": 1}
    assert_splits(patterns | other | own | others, [other_first], [own_first])
    assert_splits(others | other | own | patterns, [own_first], [other_first])
    assert_splits(own | other | patterns | others, [own_first], [other_first])
