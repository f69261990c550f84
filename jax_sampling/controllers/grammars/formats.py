"""The formats that a grammar can be given in: a JSON Schema, any JSON, a regex, a choice or Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jax_sampling._util import checks
from jax_sampling.controllers.grammars import recursion
from jax_sampling.controllers.grammars.grammar import Grammar, short
from jax_sampling.controllers.grammars.schema.preparation import prepare
from jax_sampling.controllers.limits import GrammarLimits

# Named tokens, strings, comments and regexes are matched only to be passed over.
_LARK_PARTS = re.compile(
    r'<[^<>\s]+>|"(?:\\.|[^"\\])*"i?|(?P<comment>(?://|#).*)|/(?:\\.|[^/\\])+/[imslux]*'
    r"|(?P<json>%json\s*)|(?P<temperature>[\[,]\s*temperature\s*=)"
)


def schema_text(schema: Any) -> str:
    """A dict, JSON text or a Pydantic class, as JSON text."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if isinstance(schema, Mapping | bool):
        try:
            schema = json.dumps(schema if isinstance(schema, bool) else dict(schema), ensure_ascii=False)
        except RecursionError:
            raise ValueError("schema nests too deep to be written as JSON") from None
    if not isinstance(schema, str):
        raise TypeError(f"schema must be a dict, JSON text or a Pydantic class, got {schema!r:.100}")
    return schema


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class JsonSchema(Grammar):
    """Holds the output to JSON that is valid under a schema: a dict, JSON text or a Pydantic class.

    Give it to an engine as `controller=`, or to `Automaton.compile`. `docs/json-schema.md` is the manual.

    >>> JsonSchema({"type": "array", "items": {"type": "integer"}}).validate()

    Args:
        max_whitespace: With 0, the layout is that of `json.dumps`: one line, with ", " and ": ". Above 0,
            the model lays it out, with at most that many whitespace characters in a row.
        ignore: Keywords to pass over wherever they stand, so the output may break those. Without it, one
            that cannot be enforced, such as `uniqueItems`, is refused.
        fast_forward: Whether tokens that the grammar leaves no choice about go through the model together.
        limits: On the grammar's size, and the time to compile it.
    """

    def __init__(
        self,
        schema: Mapping[str, Any] | bool | str | type,
        *,
        max_whitespace: int = 0,
        ignore: Iterable[str] = (),
        fast_forward: bool = True,
        limits: GrammarLimits | None = None,
    ) -> None:
        super().__init__(schema_text(schema), fast_forward=fast_forward, limits=limits)
        self._max_whitespace = checks.integer("max_whitespace", max_whitespace, 0)
        self._ignore = frozenset(checks.strings("ignore", ignore))

    def _translate(self) -> str:
        schema = prepare(self._text, self._limits, max_whitespace=self._max_whitespace, ignore=self._ignore)
        return json.dumps({"grammars": [{"json_schema": schema}]})


class AnyJson(JsonSchema):
    """Any JSON value, or with `objects_only` any object, which is OpenAI's JSON mode."""

    def __init__(
        self,
        *,
        objects_only: bool = False,
        max_whitespace: int = 0,
        fast_forward: bool = True,
        limits: GrammarLimits | None = None,
    ) -> None:
        self._objects_only = checks.boolean("objects_only", objects_only)
        schema = {"type": "object"} if objects_only else {}
        super().__init__(schema, max_whitespace=max_whitespace, fast_forward=fast_forward, limits=limits)

    def _shown(self) -> list[str]:
        return ["objects_only=True"] if self._objects_only else []


class Regex(Grammar):
    """Holds the output to text that a regular expression matches in full, as in `Regex("[0-9]{4}")`.

    There is no look-around and no back-reference. `fast_forward` and `limits` are as for `JsonSchema`.
    """

    def _translate(self) -> str:
        from llguidance import LLMatcher

        return LLMatcher.grammar_from_regex(self._text)


class Lark(Grammar):
    """Text from a context-free grammar in llguidance's dialect of Lark, whose top rule is `start`.

    `ignore` is as for `JsonSchema`, and holds for each `%json` schema in the grammar.
    """

    def __init__(
        self,
        text: str,
        *,
        ignore: Iterable[str] = (),
        fast_forward: bool = True,
        limits: GrammarLimits | None = None,
    ) -> None:
        super().__init__(text, fast_forward=fast_forward, limits=limits)
        self._ignore = frozenset(checks.strings("ignore", ignore))

    def _translate(self) -> str:
        text, position, outline = self._text, 0, []
        while part := _LARK_PARTS.search(text, position):
            outline += [text[position : part.start()], "" if part["comment"] else " 0 "]
            position = part.end()
            if part["temperature"]:
                raise ValueError("a rule's temperature is not supported; set it in SamplingParams")
            if part["json"]:
                try:
                    _, end = json.JSONDecoder().raw_decode(text, position)
                except (ValueError, RecursionError) as error:
                    raise ValueError(f"what follows %json is not JSON: {error}") from None
                schema = json.dumps(prepare(text[position:end], self._limits, ignore=self._ignore))
                text, position = text[:position] + schema + text[end:], position + len(schema)
        recursion.check_lark("".join([*outline, text[position:]]))
        return json.dumps({"grammars": [{"lark_grammar": text}]})


class Choice(Grammar):
    """Holds the output to exactly one of some strings, as in `Choice(["yes", "no"])`.

    `fast_forward` and `limits` are as for `JsonSchema`.
    """

    def __init__(
        self, choices: Iterable[str], *, fast_forward: bool = True, limits: GrammarLimits | None = None
    ) -> None:
        texts = checks.strings("choices", checks.items("choices", choices, "strings"))
        self._choices = tuple(dict.fromkeys(texts))
        literals = " | ".join(map(lark_string, self._choices))
        super().__init__(literals, fast_forward=fast_forward, limits=limits)

    def _shown(self) -> list[str]:
        return [short(list(self._choices))]

    def _translate(self) -> str:
        if not self._text:
            raise ValueError("choices must hold at least one string, got none")
        return json.dumps({"grammars": [{"lark_grammar": f"start: CHOICE\nCHOICE: {self._text}"}]})
