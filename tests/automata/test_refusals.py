"""What cannot be enforced, or is too large, is refused by name."""

import jax
import pydantic
import pytest

from jax_sampling import Automaton
from jax_sampling.automata import Capacity
from jax_sampling.controllers import (
    Chain,
    Choice,
    Controller,
    JsonSchema,
    Lark,
    Regex,
    StructuralTags,
    Tag,
    ThinkingBudget,
    ToolCalls,
)
from tests.controllers.loop import DIGITS, EOS, TEXT

pytestmark = pytest.mark.oldest

YES = Choice(["yes"])


class OwnRegex(Regex):
    def step(self, last):
        return super().step(last)


def classes(form, count, first=0):
    return "".join(form.format(chr(0x4E00 + first + index)) for index in range(count))


def compiled(grammars, **options):
    return Automaton.compile(grammars, TEXT, **{"eos_token_ids": [EOS], "max_states": 1_000} | options)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        (Lark('start: "a"'), "a Lark, cannot run on the device: only a Regex"),
        (Controller(), "a Controller"),
        (StructuralTags([Tag("<a>", {}, "</a>")]), "a StructuralTags, cannot run on the device"),
        (Chain(ThinkingBudget(3), ToolCalls([{"name": "f"}])), r"a Chain\(ThinkingBudget, ToolCalls\)"),
        (OwnRegex("a"), "a OwnRegex"),
        (ThinkingBudget(3), r"a ThinkingBudget.*use Chain\(budget, Regex"),
        (Chain(YES, YES), r"a Chain\(Choice, Choice\)"),
        (Chain(ThinkingBudget(3, closing=[EOS]), YES), "closing marker holds an EOS id"),
        (Chain(ThinkingBudget(3, closing=[1, 2, 1, 3, 1, 2, 1, 4]), YES), "overlap"),
        (Regex("(?x) a"), "the flag x"),
        (Regex("(^)+a"), "an anchor .* that is repeated"),
        (Regex(classes("[^{}]", 2_000)), "too many distinct classes of characters for max_states=1000"),
        (Regex(classes("[a{}]", 300)), "too many distinct classes"),
        (JsonSchema({"anyOf": [{"pattern": classes("[^{}]", 1, i)} for i in range(40)]}), "distinct classes"),
        (Regex("[ab]*a[ab]{40}"), "max_states=1000"),
        (Regex("[ab]{1000000000}"), "max_states=1000; raise that, or lower counts"),
        (Choice(["a" * 1_000]), "max_states=1000; raise that, or give fewer choices"),
        (Regex("(a?){1000000}"), "max_states=1000"),
        (
            JsonSchema({"type": "string", "maxLength": 10**6}),
            "max_states=1000.*max_depth.*maxLength and maxItems",
        ),
        (JsonSchema({"type": "integer", "multipleOf": 10**9 + 7}), "max_states=1000"),
        (JsonSchema({"type": "array", "items": {"type": "null"}, "maxItems": 10**9}), "max_states=1000"),
        (
            JsonSchema({"type": "array", "items": {"$ref": "#"}, "prefixItems": [{"$ref": "#"}] * 30}),
            "max_states",
        ),
    ],
)
def test_the_refusal_points_to_the_host(grammar, message):
    with pytest.raises(
        ValueError, match=rf"grammars\[1\], .*{message}.*give it as a controller to an Engine"
    ):
        compiled([YES, grammar])


@pytest.mark.parametrize(
    ("grammars", "options", "error", "message"),
    [
        ([JsonSchema({"uniqueItems": True})], {}, ValueError, r"grammars\[0\]: .*'uniqueItems'"),
        ([Regex(r"(a)\1")], {}, ValueError, "Regex grammar cannot be used"),
        ([Regex(r"[^\s\S]")], {}, ValueError, "matches nothing"),
        ([Chain(ThinkingBudget(2**31), YES)], {}, ValueError, "more than an int32"),
        ([Regex("abcdef")], {"max_masks": 5}, ValueError, "max_masks=5; raise that.*controller"),
        ([], {}, ValueError, "at least one grammar"),
        (YES, {}, TypeError, "must be a list of grammars"),
        (["a+"], {}, TypeError, "must be a Regex"),
        ([YES], {"stop": [["a"], ["b"]]}, ValueError, "for each of the 1 grammars"),
        ([YES], {"stop": ""}, ValueError, "at least one character"),
        ([YES], {"stop": "\ud800"}, ValueError, "each of stop must be Unicode text"),
        ([YES], {"stop": [["a", "b\udfff"]]}, ValueError, "each of stop must be Unicode text"),
        ([None], {"stop": "a" * 1_001}, ValueError, "raise that, or give fewer or shorter stop strings"),
        ([YES], {"eos_token_ids": [ord("y")]}, ValueError, "can spell without eos_token_ids"),
        ([YES], {"eos_token_ids": [999]}, ValueError, "eos_token_ids"),
        ([YES], {"vocab_size": 10}, ValueError, "vocab_size must be an integer of at least 270"),
        ([YES], {"capacity": 9}, TypeError, "capacity must be a"),
        ([YES], {"capacity": Capacity(states=3)}, ValueError, r"more states than fit .* needs .*states=6"),
    ],
)
def test_bad_arguments(grammars, options, error, message):
    with pytest.raises(error, match=message):
        compiled(grammars, **options)


def test_a_grammar_that_the_tokenizer_cannot_spell():
    with pytest.raises(ValueError, match="nothing that the tokenizer can spell"):
        Automaton.compile([YES], DIGITS, eos_token_ids=[])


def test_a_class_is_paid_for_once():
    assert compiled([Regex("[^x]" * 100)]).capacity == compiled([Regex("[^x]{100}")]).capacity


def test_pydantics_url_fits_without_its_length():
    schema = pydantic.TypeAdapter(pydantic.HttpUrl).json_schema()
    with pytest.raises(ValueError, match=r"max_states=30000.*maxLength"):
        compiled([JsonSchema(schema)], max_states=30_000)
    assert compiled([JsonSchema(schema, ignore=["maxLength"])]).capacity.states == 23


def test_the_repr_gives_the_sizes_even_of_shapes_alone():
    automaton = compiled([YES])
    shown = f"Automaton(grammars=1, states=6, masks={automaton.capacity.masks})"
    assert repr(automaton) == repr(jax.eval_shape(lambda: automaton)) == shown
    assert repr(jax.tree.map(lambda _: 0, automaton)) == "Automaton(GrammarTables)"


def test_bad_arrays():
    automaton = compiled([YES])
    with pytest.raises(ValueError, match=r"grammar_of_each_row must be in \[0, 0\], or -1, got 1"):
        automaton.start([0, 1])
    with pytest.raises(ValueError, match=r"token_ids must have shape \(2,\)"):
        automaton.advance([2, 2], [1])
    with pytest.raises(TypeError, match="nodes must hold integers"):
        automaton.bitmask([0.5])
