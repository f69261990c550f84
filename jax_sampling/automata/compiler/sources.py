"""Reads the host's controllers: which can be compiled, and the language of each."""

from typing import Any, TypeGuard

from jax_sampling.automata.languages import regexes
from jax_sampling.automata.languages.expressions import Language, literal, union
from jax_sampling.automata.languages.limit import Limit
from jax_sampling.automata.schemas import values
from jax_sampling.controllers import Chain, Choice, Controller, JsonSchema, Regex, ThinkingBudget
from jax_sampling.controllers.chain import stages_of
from jax_sampling.controllers.grammars import contents
from jax_sampling.controllers.grammars.grammar import Grammar


def stages(given: Any) -> tuple[ThinkingBudget | None, Grammar | None]:
    """The thinking budget and the grammar of one entry."""
    if given is None:
        return None, None
    if not isinstance(given, Controller):
        raise TypeError(
            f"each of grammars must be a Regex, Choice, JsonSchema, Chain or None, got {given!r:.100}"
        )
    match stages_of(given):
        case [grammar] if _is_regular(grammar):
            return None, grammar
        case [ThinkingBudget() as budget, grammar] if _is_regular(grammar):
            if type(budget).step is ThinkingBudget.step:
                return budget, grammar
        case [ThinkingBudget()]:
            raise ValueError(
                "a budget needs a grammar after it; for one thought and then any text, "
                'use Chain(budget, Regex("(?s).*"))'
            )
    raise ValueError(
        "only a Regex, a Choice, a JsonSchema or an AnyJson can, alone or in a Chain after one ThinkingBudget"
    )


def name_of(given: Any) -> str:
    if type(given) is Chain:
        return f"Chain({', '.join(map(name_of, stages_of(given)))})"
    return "None" if given is None else type(given).__name__


def ways_to_shrink(grammar: Grammar | None) -> list[str]:
    if isinstance(grammar, JsonSchema):
        return ["lower max_depth", "lower or drop the schema's maxLength and maxItems"]
    if isinstance(grammar, Regex):
        return ["lower counts such as {1,500}", r"narrow classes such as \w"]
    return [] if grammar is None else ["give fewer choices"]


def _is_regular(controller: Controller) -> TypeGuard[Grammar]:
    """A subclass that steers in its own way would be enforced as its parent."""
    return isinstance(controller, Regex | Choice | JsonSchema) and type(controller).step is Grammar.step


def language_of(grammar: Grammar, max_depth: int, limit: Limit) -> Language:
    """The grammar must have passed the host's checks."""
    if isinstance(grammar, Regex):
        return regexes.whole(contents.pattern_of(grammar), limit)
    if isinstance(grammar, Choice):
        return union(*map(literal, contents.choices_of(grammar)))
    return values.language_of(contents.schema_of(grammar), max_depth, limit)
