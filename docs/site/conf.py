"""Sphinx's settings. `make docs` applies them to the folder that gather.py fills."""

import dataclasses
import re
import sys
import typing

from docutils import nodes
from sphinx.ext.napoleon import Config, GoogleDocstring
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.typing import stringify_annotation

project = html_title = "jax_sampling"
extensions = ["myst_parser", "sphinx.ext.autodoc"]

# Headings get the anchors that GitHub gives them, and a link to a missing one is a warning.
myst_heading_anchors = 4

smartquotes = False  # It would turn --flag into a dash, and curl the quotes of "raw".
default_role = "literal"  # Docstrings put code in single backticks.
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 110
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"
add_module_names = False

html_theme = "furo"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_copy_source = html_show_copyright = False


def convert_docstring(app, what, name, obj, options, lines):
    """Lays out sections such as `Args:`, and makes a link of each `docs/page.md`.

    Napoleon is called here, and not as an extension, which would read a field's "Static: ..." as its type.
    """
    if what == "data":
        lines[:] = constant_docstring(name.rpartition(".")[2], obj)
    if lines and lines[0].startswith("Alias for field number"):  # What a NamedTuple says of a bare field.
        lines.clear()
    config = Config(napoleon_use_param=False, napoleon_use_ivar=True)
    converted = GoogleDocstring(lines, config).lines()
    lines[:] = [re.sub(r"`docs/([\w-]+)\.md`", r":doc:`/docs/\1`", line) for line in converted]


def constant_docstring(name, value):
    """The string that follows a constant where it is defined. Sphinx looks only where it is exported."""
    for path, module in list(sys.modules.items()):
        if path.startswith("jax_sampling") and vars(module).get(name) is value:
            docstrings = ModuleAnalyzer.for_module(path).find_attr_docs()
            if ("", name) in docstrings:
                return docstrings["", name]
    return []


def name_factories(what, obj, signature):
    """Spells out the defaults that a dataclass's signature shows as `<factory>`."""
    if signature and what == "class" and dataclasses.is_dataclass(obj):
        for field in dataclasses.fields(obj):
            if field.init and (factory := field.default_factory) is not dataclasses.MISSING:
                default = f"{factory.__name__}()" if isinstance(factory, type) else "..."
                signature = signature.replace("<factory>", default, 1)
    return signature


def expand_aliases(annotation):
    """Replaces the name of each `type` statement with its value, since the reference does not list them."""

    def expand_match(match):
        value = getattr(sys.modules.get(match["module"]), match["name"], None)
        if not isinstance(value, typing.TypeAliasType):
            return match[0]
        return expand_aliases(stringify_annotation(value.__value__, "smart"))

    return re.sub(r"~?(?P<module>jax_sampling[\w.]*)\.(?P<name>\w+)", expand_match, annotation)


def format_signature(app, what, name, obj, options, signature, returns):
    signature = name_factories(what, obj, signature)
    return signature and expand_aliases(signature), returns and expand_aliases(returns)


def shorten_type(app, env, node, content):
    """A type that is not in the reference is shown without its module, as in `Array`."""
    if node.get("refdomain") == "py":
        return nodes.inline(text=re.sub(r"~?(\w+\.)+", "", expand_aliases(node["reftarget"])))
    return None


def setup(app):
    app.connect("autodoc-process-docstring", convert_docstring)
    app.connect("autodoc-process-signature", format_signature)
    app.connect("missing-reference", shorten_type)
