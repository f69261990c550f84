"""Turns the parameters `structured_outputs` and `thinking_token_budget` into a request's controller."""

import json
from typing import Any

from jax_sampling.controllers import (
    AnyJson,
    Chain,
    Choice,
    Controller,
    GrammarLimits,
    JsonSchema,
    Lark,
    Regex,
    ThinkingBudget,
)
from jax_sampling.controllers.chain import stages_of
from jax_sampling.controllers.grammars import gbnf
from jax_sampling.controllers.grammars.response_format import from_response_format
from jax_sampling.params import SamplingParams, StructuredOutputsParams


def as_controller(
    params: SamplingParams, controller: Controller | None
) -> tuple[SamplingParams, Controller | None]:
    """The parameters without those two, and one controller that does their work and the given one's."""
    form, budget = params.structured_outputs, params.thinking_token_budget
    if form is None and budget is None:
        return params, controller
    if not isinstance(controller, Controller | None):
        raise TypeError(f"controller must be an instance of Controller, got {controller!r:.100}")
    if isinstance(form, StructuredOutputsParams):
        if controller is not None:
            raise ValueError(
                "structured_outputs and controller would both steer the output; give one, "
                "or let them take turns with controller=Chain(...)"
            )
        controller = _grammar(form)
    if budget is not None:
        controller = _after_thinking(budget, controller)
    return params.replace(structured_outputs=None, thinking_token_budget=None), controller


def _after_thinking(budget: int, controller: Controller | None) -> Controller:
    if controller is None:
        return ThinkingBudget(budget)
    if any(isinstance(stage, ThinkingBudget) for stage in stages_of(controller)):
        raise ValueError("thinking_token_budget cannot go with a controller that has a ThinkingBudget")
    return Chain(ThinkingBudget(budget), controller)


def _grammar(form: StructuredOutputsParams) -> Controller | None:
    if form.json is not None:
        return JsonSchema(form.json)
    if form.regex is not None:
        return Regex(form.regex)
    if form.choice is not None:
        return Choice(form.choice)
    if form.grammar is not None:
        return _gbnf_or_lark(form.grammar)
    if form.structural_tag is not None:
        return _structural_tags(form.structural_tag)
    return AnyJson(objects_only=True)


def _gbnf_or_lark(text: str) -> Lark:
    name = "structured_outputs.grammar"
    GrammarLimits().enforce(f"the length of {name}", "max_characters", len(text))
    return Lark(gbnf.lark_of(name, text) if gbnf.is_gbnf(text) else text)


def _structural_tags(given: Any) -> Controller | None:
    try:
        fields = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise ValueError(f"structured_outputs.structural_tag is not JSON: {error}") from None
    if not isinstance(fields, dict) or fields.get("type", "structural_tag") != "structural_tag":
        raise ValueError(
            f"structured_outputs.structural_tag must be an object of the type 'structural_tag', "
            f"got {fields!r:.100}"
        )
    return from_response_format({**fields, "type": "structural_tag"})
