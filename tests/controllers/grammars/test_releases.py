"""On an old llguidance a schema is enforced as on a new one, or refused with the release that it needs."""

import importlib.metadata
import re
import tomllib
from pathlib import Path

import pytest

from jax_sampling.controllers import JsonSchema, Lark, StructuralTags, Tag
from jax_sampling.controllers.grammars import releases
from tests.controllers.grammars.scripts import written
from tests.controllers.loop import TEXT, PieceTokenizer
from tests.controllers.old_llguidance import is_excused

pytestmark = pytest.mark.oldest

ROOT = Path(__file__).parents[3]
OPEN = {"type": "object", "properties": {"v": {"type": "integer"}}}
NEWER = [
    (JsonSchema({}, max_whitespace=2), "max_whitespace", "1.8"),
    (JsonSchema({"items": {"format": "uri"}}), "the format 'uri' or 'iri' at #/items", "1.6"),
    (JsonSchema({"maxItems": 2**31}), "maxItems over 100000 at #", "1.9"),
    (JsonSchema({"patternProperties": {"^a": {}}}), "matching keys to a pattern at #", "1.7.2"),
    (JsonSchema({"propertyNames": {"maxLength": 2}}), "matching keys to a pattern at #", "1.7.2"),
    (Lark('start: %json {"format": "iri"}'), "the format 'uri' or 'iri' at #", "1.6"),
]


def numbers(version):
    return tuple(map(int, version.split(".")))


@pytest.fixture(params=["installed", "1.3.0"])
def version(request, monkeypatch):
    """A newer llguidance also does all that is asked of the oldest, so it can be taken for that."""
    if request.param == "installed":
        return importlib.metadata.version("llguidance")
    monkeypatch.setattr(releases, "installed", lambda: numbers(request.param))
    return request.param


@pytest.mark.parametrize(("grammar", "what", "needed"), NEWER)
def test_a_newer_feature_works_or_names_its_release(grammar, what, needed, version):
    if numbers(version) >= numbers(needed):
        assert grammar.validate() is None
    else:
        with pytest.raises(ValueError, match=f"{what} needs llguidance {needed} or later, but {version} is"):
            grammar.validate()


def test_an_empty_range_works_or_names_its_release():
    grammar = JsonSchema({"type": "integer", "enum": [1, 1.5]})
    if releases.has((1, 9)):
        assert written(grammar, "1.5") == "1"
    else:
        with pytest.raises(ValueError, match=r"allows no integer needs llguidance 1\.9 or later"):
            grammar.validate()


@pytest.mark.parametrize("by_bytes", [True, False])
def test_no_key_is_escaped_and_other_backslashes_stay(version, by_bytes):
    pieces = ["\\u", '"\\u00', "\\\\", "\\\\u", "\\/", "u0076", "\\\\\\u"]
    tokenizer = PieceTokenizer([*TEXT.token_bytes, *pieces], TEXT.special_token_ids)

    def kept(grammar, *texts):
        return [text for text in texts if written(grammar, text, tokenizer, by_bytes=by_bytes) == text]

    good = [r'{"v": 1, "a\\u\n": "\\users/"}', r'{"\\\\u": 1}']
    bad = [r'{"\u0076": "x"}', r'{"\/": 1}', r'{"\\\u0076": 1}', r'{"a": "\u0001"}']
    assert kept(JsonSchema(OPEN), *good, *bad) == good
    good, bad = ([rf"C:\users\/ <j>{text}</j> \u" for text in texts] for texts in (good, bad))
    assert kept(StructuralTags([Tag("<j>", OPEN, "</j>")]), *good, *bad) == good


def test_only_listed_tests_are_skipped_and_only_for_their_own_refusal(version):
    refusal = releases.too_old("max_whitespace", (1, 8))
    assert is_excused("test_whitespace_is_bounded", refusal) == (numbers(version) < (1, 8))
    assert not is_excused("test_whitespace_is_bounded", "assert 1 == 2")
    assert not is_excused("test_whitespace_is_bounded", releases.too_old("a format", (1, 6)))
    assert not is_excused("test_any_json", refusal)


def test_the_lowest_releases_that_are_tested_are_the_declared_bounds():
    def versions(lines):
        found = (re.fullmatch(r"(\w+)[>=]=([\d.]+?)(?:\.0)*", line) for line in lines if line[0] != "#")
        return dict(match.groups() for match in found)

    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert versions((ROOT / ".ci/lowest.txt").read_text().splitlines()) == versions(declared)
