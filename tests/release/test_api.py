"""Every released name, signature and flag still works, and the comparison that says so can fail."""

import abc
import dataclasses
import enum
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Protocol

import pytest
import typer

from tests.release import snapshot
from tests.release.compatibility import breaks

pytestmark = pytest.mark.oldest

SNAPSHOTS = Path(__file__).parent / "api"


def test_every_release_is_still_served():
    current = snapshot.describe()
    found = {path.stem: breaks(snapshot.loads(path.read_text()), current) for path in SNAPSHOTS.glob("*.txt")}
    assert "0.1.0" in found
    assert [f"{version}: {message}" for version, messages in found.items() for message in messages] == []


def test_a_snapshot_of_this_tree_reads_back_and_passes():
    promised = snapshot.describe(promised_only=True)
    assert snapshot.loads(snapshot.dumps(promised)) == promised
    assert breaks(promised, snapshot.describe()) == []


class Off(float):
    def __repr__(self):
        return "<off>"


class Unset(int):
    def __repr__(self):
        return "<unset>"


def run(source):
    namespace = {
        **{value.__name__: value for value in (abc, enum, typer, NamedTuple, Protocol, Off, Unset)},
        "Annotated": Annotated,
        "Literal": Literal,
        "__name__": __name__,
        "dataclass": dataclasses.dataclass,
        "field": dataclasses.field,
        "Option": typer.Option,
    }
    exec(source, namespace)
    return namespace


def reasons(messages):
    return [message.split("): ")[1] for message in messages]


def compare(old, new):
    """The breaks between two sources, whose public names are single capitals."""
    before, after = ({k: v for k, v in run(source).items() if len(k) == 1} for source in (old, new))
    released = snapshot.dumps(snapshot.describe_names(before, promised_only=True))
    return reasons(breaks(snapshot.loads(released), snapshot.describe_names(after)))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("a, b", "a", ["lost b"]),
        ("a", "b", ["lost a", "newly requires b"]),
        ("a, b=1", "a, c=0, b=1", ["b is no longer at position 1"]),
        ("a", "*, a", ["a is no longer at position 0"]),
        ("a", "a, /", ["a is no longer a keyword"]),
        ("a=1", "a=2", ["the default of a is no longer 1"]),
        ("a=1.0", "a=Off(0.5)", ["the default of a is no longer 1.0"]),
        ("*, a=None", "*, a", ["the default of a is no longer None"]),
        ("a", "a, *, b", ["newly requires b"]),
        ("*a, **b", "", ["lost **kwargs", "lost *args"]),
        ("*a", "b=0, *a", ["b takes the first of *args"]),
        ("a", "a: int, b=1, *, c=2", []),
        ("a, /, *, b, c=1", "a, b=0, *, d=2, c=1", []),
        ("a=1.0, b=0", "a=Off(1), b=Unset(0)", []),
    ],
)
@pytest.mark.parametrize(
    "template",
    [
        "def F({}): ...",
        "class C:\n def __init__(self, /, {}): ...",
        "class C:\n def f(self, /, {}): ...",
        "class C:\n @classmethod\n def f(cls, /, {}): ...",
    ],
    ids=["function", "constructor", "method", "classmethod"],
)
def test_changes_of_a_signature(template, old, new, expected):
    sources = (template.replace(" /,", "") if "/" in text else template for text in (old, new))
    assert compare(*map(str.format, sources, (old, new))) == expected


DATA = "@dataclass(kw_only=True)\nclass C: "
TUPLE = "class C(NamedTuple): a: int"
ENUM = "class C(enum.IntEnum): "
PROTOCOL = "class C(Protocol):\n def f(self): ..."
BASE = "class S(abc.ABC):\n def f(self): ..."
PROPERTY = "class C:\n @property\n def a(self): ..."


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("def F(): ...", "def G(): ...", ["is gone"]),
        ("def F(): ...", "async def F(): ...", ["is gone"]),
        ("F = G = lambda: 0", "F, G = lambda: 0, lambda: 0", ["lost F"]),
        ("T = 1, 2", "T = 2, 1", ["the order changed"]),
        ("class C(ValueError): ...", "class C(Exception): ...", ["lost ValueError"]),
        ("class C:\n def f(self): ...", "class C: ...", ["is gone"]),
        ("class C:\n def __len__(self): ...", "class C: b = 1", ["lost __len__"]),
        ("class C:\n @classmethod\n def f(cls): ...", "class C:\n def f(self): ...", ["is gone"]),
        (PROPERTY, "class C:\n b = 1\n def a(self): ...", ["lost a"]),
        ("class C:\n def __init__(s): s.a = 1", "class C:\n def __init__(s): s.b = 1", ["lost a"]),
        (DATA + "a: int; b: int", DATA + "b: int; a: int", ["the order changed"]),
        (DATA + "a: int", DATA + "a: int; b: int", ["newly requires b"]),
        (
            DATA + "a: list = field(default_factory=list)",
            DATA + "a: dict = field(default_factory=dict)",
            ["the default of a is no longer []"],
        ),
        (TUPLE, TUPLE + "; b: int = 0", ["was a, is a b"]),
        (ENUM + "A = 0; B = 1", ENUM + "A = 0", ["is gone"]),
        (ENUM + "A = 0", ENUM + "A = 1", ["was 0, is 1"]),
        (PROTOCOL, PROTOCOL + "\n def g(self): ...", ["newly requires g"]),
        (PROTOCOL, PROTOCOL + "\n size: int", ["newly requires size"]),
        (BASE, BASE + "\n @abc.abstractmethod\n def g(self): ...", ["newly requires g"]),
        (BASE, BASE.replace("self", "self, a=0"), ["overrides lack a"]),
        (BASE + "\n a = 1", BASE + "\n a = 2", ["was 1, is 2"]),
        ("def F(): ...", "def F(): ...\nA = F", []),
        ("T = 1, 3", "T = 1, 2, 3", []),
        (PROPERTY, "class C:\n def __init__(self): self.a = 1", []),
        (DATA + "a: int; b: int", DATA + "a: int; c: int = 0; b: int", []),
        (ENUM + "A = 0", ENUM + "A = 0; B = 1", []),
        (BASE, BASE + "\n def g(self): ...", []),
    ],
)
def test_changes_of_names_and_classes(old, new, expected, monkeypatch):
    monkeypatch.setattr(snapshot, "SUBCLASSED", {"S"})
    assert compare(old, new) == expected


def flags(parameters):
    app = typer.Typer()
    app.callback()(lambda: None)  # Without it, Typer makes no group of a single command.
    app.command()(run(f"def go({parameters}): ...")["go"])
    return snapshot.describe_commands(typer.main.get_command(app))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("a: int = 0", "b: int = 0", ["is gone"]),
        ("a: int = Option(0, '--a', '-a')", "a: int = 0", ["parted from -a", "is gone"]),
        ("a: int = 0", "a: int = 1", ["default was 0, is 1"]),
        ("a: float = 0", "a: int = 0", ["type was float, is int"]),
        ("a: list[str] | None = None", "a: str | None = None", ["repeats was True, is None"]),
        (
            "a: bool = Option(False, '--a')",
            "a: int = 0",
            ["type was bool, is int", "values was 0, is 1", "sets was True, is None"],
        ),
        (
            "a: bool = Option(True, '--a/--b')",
            "a: bool = Option(True, '--b/--a')",
            ["sets was True, is False", "sets was False, is True"],
        ),
        ("a: Literal['x', 'y'] = 'x'", "a: Literal['x', 'z'] = 'x'", ["has fewer choices"]),
        ("a: str = 'x'", "a: Literal['x', 'y'] = 'x'", ["has fewer choices"]),
        ("a: int = Option(2, min=1)", "a: int = Option(2, min=2)", ["has a higher minimum"]),
        ("a: int = 2", "a: int = Option(2, max=9)", ["has a lower maximum"]),
        ("a: str", "a: str, b: str", ["newly requires 2"]),
        ("a: str", "a: str, b: Annotated[str, Option()]", ["newly requires --b"]),
        ("a: str, b: int", "b: int, a: str", ["type was str, is int", "type was int, is str"]),
        ("a: str, b: int = 0", "c: str, d: int = 1, b: int = Option(0, '--b', '-b')", []),
        ("a: Literal['x', 'y'] = 'x'", "a: Literal['x', 'y', 'z'] = 'x'", []),
        ("a: int = Option(2, min=1)", "a: int = 2", []),
    ],
)
def test_changes_of_flags(old, new, expected):
    assert reasons(breaks(flags(old), flags(new))) == expected
