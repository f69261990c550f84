"""Gathers the site's source into a folder, for Sphinx. `make docs` runs it.

The pages are plain Markdown, and are copied to the paths that they have in the repository, so their links
work unchanged. Two things are derived. The navigation follows the README's table. The API reference lists
the names that tests/release/snapshot.py holds to the compatibility promise, so it follows each `__all__`.
"""

import importlib
import inspect
import re
import shutil
import sys
from pathlib import Path

from tests.release.snapshot import INTERNAL, MODULES, public_names

ROOT = Path(__file__).parents[2]


def gather(folder):
    shutil.copytree(ROOT / "docs", folder / "docs", ignore=shutil.ignore_patterns("site"))
    for path in linked_files():
        text = (ROOT / path).read_text()
        write(folder / path, "---\norphan: true\n---\n" + text if path.endswith(".md") else text)

    readme = (ROOT / "README.md").read_text()
    menus = [toctree(pages, ":hidden:", f":caption: {group}") for group, pages in navigation(readme).items()]
    write(folder / "index.md", readme + "".join(menus))

    pages = reference()
    for module, page in pages.items():
        write(folder / "reference" / f"{module}.rst", page)
    contents = toctree([f"/reference/{module}" for module in pages], ":maxdepth: 1")
    write(folder / "docs/api.md", (ROOT / "docs/api.md").read_text() + contents)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def linked_files():
    """The files outside docs/ that a page links to."""
    texts = [page.read_text() for page in (ROOT / "docs").glob("*.md")]
    return {path for text in texts for path in re.findall(r"\]\(\.\./([^)#]+)", text)}


def navigation(readme):
    """The entries of the README's table, under the bold row that heads each group."""
    groups = {}
    for group, title, page in re.findall(
        r"^\| (?:\*\*(.+?)\*\*|\[(.+?)\]\((.+?)\.md\))", readme, re.MULTILINE
    ):
        if group:
            entries = groups[group] = []
        else:
            entries.append(f"{title.replace('`', '')} <{page}>")
    return groups


def toctree(entries, *options):
    return "\n".join(["", "```{toctree}", *options, "", *entries, "```", ""])


def reference():
    """A page for each public module. What has two public names is described under the first."""
    names, pages = public_names(), {}
    for module in map(importlib.import_module, MODULES):
        links, entries = [], []
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            home = next(path for path, other in names.items() if other is value)
            links.append(f":py:obj:`{name} <{value.__name__ if inspect.ismodule(value) else home}>`")
            if home == f"{module.__name__}.{name}" and not inspect.ismodule(value):
                entries.append(entry(home, value, names))
        if entries:
            title = f"{module.__name__}\n{'=' * len(module.__name__)}"
            parts = [title, f".. automodule:: {module.__name__}", " · ".join(links), *entries]
            pages[module.__name__] = "\n\n".join(parts) + "\n"
    return pages


def entry(path, value, names):
    name = path.rpartition(".")[2]
    if not inspect.isclass(value):
        return f".. auto{'function' if callable(value) else 'data'}:: {name}"

    # What a class takes from a public base is described there, and what it takes from Python's own is noise.
    public = [base for base in value.__mro__[1:] if any(base is other for other in names.values())]
    foreign = [base.__name__ for base in value.__mro__ if not base.__module__.startswith("jax_sampling")]
    inherited = {member for base in public for member in [*dir(base), *inspect.get_annotations(base)]}
    internal = INTERNAL.get(path, "").split()
    hidden = sorted(member for member in {*internal, *inherited} if not member.startswith("_"))
    options = [":members:", ":undoc-members:", f":inherited-members: {', '.join(foreign)}"]
    if hidden:
        options.append(f":exclude-members: {', '.join(hidden)}")
    if public and public[0] in value.__bases__:
        options.append(":show-inheritance:")

    # "()" hides a constructor that is not for users, or that takes only the built-in penalizers' `setup`.
    no_arguments = {"__init__", "setup"} & set(internal) or {"Protocol", "Enum"} & set(foreign)
    return "\n   ".join([f".. autoclass:: {name}{'()' if no_arguments else ''}", *options])


if __name__ == "__main__":
    gather(Path(sys.argv[1]))
