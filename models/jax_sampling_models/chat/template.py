"""One chat template: compiled for Jinja's sandbox, with what its source shows that it expects."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from jinja2 import TemplateError, ext, meta, nodes, parser, sandbox

from jax_sampling_models.files import first_line


class Template:
    """A compiled template.

    Attributes:
        variables: The names that it takes from its caller.
        looped: The names that it loops over.
        loops_over_parts: Whether it takes a message's content as a list of parts.
        needs_parts: Whether it takes content in no other form.
        expects_null_content: Whether it asks if a message's content is none.
    """

    def __init__(self, source: str) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationBlocks]
        )
        environment.filters["tojson"] = _to_json
        try:
            tree = environment.parse(source)
            # On a tree of its own, since this folds constants in place.
            self.variables = frozenset(meta.find_undeclared_variables(environment.parse(source)))
            environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
            self._compiled = environment.from_string(source)
        except Exception as error:
            raise _failure(error) from error
        tests = {test.name for test in tree.find_all(nodes.Test) if _is_content(test.node)}
        iterated = [loop.iter for loop in tree.find_all(nodes.For)]
        self.looped = frozenset(node.name for node in iterated if isinstance(node, nodes.Name))
        self.loops_over_parts = any(map(_is_content, iterated))
        self.needs_parts = self.loops_over_parts and not tests & {"string", "iterable", "sequence"}
        self.expects_null_content = "none" in tests
        self._constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
        self._attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
        self._text = "\0".join([*self._constants, *(node.data for node in tree.find_all(nodes.TemplateData))])

    def knows(self, name: str) -> bool:
        """Whether it names this role, or this field of a message."""
        return name in self._constants or name in self._attributes

    def spells(self, text: str) -> bool:
        """Whether the text is among what it writes or looks for."""
        return text in self._text

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._compiled.render(variables)
        except Exception as error:  # A template's expressions can fail in any way that Python's can.
            raise _failure(error) from error


compile_template = functools.lru_cache(maxsize=16)(Template)


def _failure(error: Exception) -> ValueError:
    return ValueError(f"the chat template failed: {first_line(error)}")


def _is_content(node: nodes.Node | None) -> bool:
    """Whether an expression is `content`, `x.content` or `x["content"]`, filtered or not."""
    match node:
        case nodes.Filter():
            return _is_content(node.node)
        case nodes.Name(name="content") | nodes.Getattr(attr="content"):
            return True
        case nodes.Getitem(arg=nodes.Const(value="content")):
            return True
    return False


class _GenerationBlocks(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
