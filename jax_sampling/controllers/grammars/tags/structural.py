"""StructuralTags: free text in which a trigger starts JSON under a schema."""

import dataclasses
import json
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax_sampling._util import checks
from jax_sampling._util.token_lookups import Tokenizer
from jax_sampling.controllers.grammars.formats import schema_text
from jax_sampling.controllers.grammars.grammar import Grammar, short
from jax_sampling.controllers.grammars.schema.parts import may_be
from jax_sampling.controllers.grammars.schema.preparation import prepare
from jax_sampling.controllers.grammars.tags.rules import Layout, Rule, schema_at_fault, source_of
from jax_sampling.controllers.limits import GrammarLimits


@dataclasses.dataclass(frozen=True)
class Tag:
    """The text `begin`, then JSON under `schema` (as for `JsonSchema`), then the text `end`."""

    begin: str
    schema: Mapping[str, Any] | bool | str | type
    end: str

    def __post_init__(self) -> None:
        for name in ("begin", "end"):
            if not isinstance(getattr(self, name), str):
                raise TypeError(f"a tag's {name} must be a string, got {getattr(self, name)!r:.100}")
        if not self.begin:
            raise ValueError("a tag's begin must hold at least one character, got ''")
        schema_text(self.schema)


class TagGrammar(Grammar):
    """What `StructuralTags` and `ToolCalls` share. Each tag comes with the name that errors give it."""

    def __init__(
        self,
        tags: Sequence[tuple[str, Tag]],
        triggers: Sequence[str],
        *,
        layout: Layout,
        never_in_text: Sequence[str] = (),
        max_whitespace: int,
        ignore: Iterable[str],
        fast_forward: bool,
        limits: GrammarLimits | None,
    ) -> None:
        self._names = [name for name, _ in tags]
        self._rules = [
            Rule(_trigger_of(tag.begin, triggers), tag.begin, schema_text(tag.schema), tag.end)
            for _, tag in tags
        ]
        self._layout, self._never_in_text = layout, tuple(dict.fromkeys([*triggers, *never_in_text]))
        whole = "".join([*triggers, *(rule.begin + rule.schema + rule.end for rule in self._rules)])
        super().__init__(whole, fast_forward=fast_forward, limits=limits)
        self._max_whitespace = checks.integer("max_whitespace", max_whitespace, 0)
        self._ignore = frozenset(checks.strings("ignore", ignore))

    def _translate_for(self, tokenizer: Tokenizer | None) -> str:
        rules = [self._prepared(name, rule) for name, rule in zip(self._names, self._rules, strict=True)]
        return source_of(rules, self._layout, self._never_in_text, tokenizer)

    def _prepared(self, name: str, rule: Rule) -> Rule:
        try:
            schema = prepare(
                rule.schema, self._limits, max_whitespace=self._max_whitespace, ignore=self._ignore
            )
        except ValueError as error:
            raise ValueError(f"in the schema of {name}: {error}") from None
        if rule.end.startswith(tuple(string.digits)) and may_be(schema, "integer", "number"):
            raise ValueError(
                f"the end of {name} starts with a digit, which would be read as part of a number"
            )
        return rule._replace(schema=json.dumps(schema))

    def _refusal(self, reason: Exception) -> ValueError:
        # llguidance gives a line of the grammar, which the caller has never seen.
        if fault := schema_at_fault(str(reason), len(self._rules)):
            reason = ValueError(f"in the schema of {self._names[fault[0]]}: {fault[1]}")
        return super()._refusal(reason)


class StructuralTags(TagGrammar):
    """Free text, in which each trigger must go on as one of the tags that begin with it.

    Without `triggers`, each tag's whole `begin` is one. Markers may hold the tokenizer's special tokens.
    The other options are those of `JsonSchema`, and hold for every tag.

    >>> StructuralTags([Tag("<n>", {"type": "integer"}, "</n>")])
    StructuralTags(['<n>...</n>'], triggers=['<n>'])
    """

    def __init__(
        self,
        tags: Iterable[Tag],
        triggers: str | Iterable[str] | None = None,
        *,
        max_whitespace: int = 0,
        ignore: Iterable[str] = (),
        fast_forward: bool = True,
        limits: GrammarLimits | None = None,
    ) -> None:
        tags = checks.items("tags", tags, "Tag")
        for tag in tags:
            if not isinstance(tag, Tag):
                raise TypeError(f"each of tags must be a Tag, got {tag!r:.100}")
        if not tags:
            raise ValueError("tags must hold at least one Tag, got none")
        super().__init__(
            [(f"the tag {tag.begin!r:.100}", tag) for tag in tags],
            checks.strings("triggers", [tag.begin for tag in tags] if triggers is None else triggers),
            layout="text and tags",
            max_whitespace=max_whitespace,
            ignore=ignore,
            fast_forward=fast_forward,
            limits=limits,
        )

    def _shown(self) -> list[str]:
        outlines = [f"{rule.begin}...{rule.end}" for rule in self._rules]
        return [short(outlines), f"triggers={short(list(self._never_in_text))}"]


def _trigger_of(begin: str, triggers: Sequence[str]) -> str:
    """The trigger that writing `begin` completes first."""
    own = min((trigger for trigger in triggers if begin.startswith(trigger)), key=len, default=None)
    if own is None:
        raise ValueError(f"the tag {begin!r:.100} starts with none of the triggers {short(list(triggers))}")
    if inner := next((trigger for trigger in triggers if trigger in own[1:]), None):
        raise ValueError(f"the trigger {own!r:.100} holds the trigger {inner!r:.100}, which would fire first")
    return own
