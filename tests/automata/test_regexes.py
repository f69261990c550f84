"""A regex or a choice allows the host's tokens exactly."""

import re

import numpy as np
import pytest

from jax_sampling.controllers import Choice, Regex
from tests.automata.walks import OnHost
from tests.controllers.real_tokenizers import tokenizer_like

pytestmark = pytest.mark.oldest

PATTERNS = [
    r"(ab|a)*name{2,3}?(?P<rest>true|)x{2,}",
    r"^(yes|no)$|\Amaybe\z",
    r"[^a-y\n]{1,3}.(?s:.)",
    r"\w\d\s\W",
    r"(?i)straße|k(?-i)k|(?i:É)",
    r"(?i)1\.語_😀ⓐⅰ\u0345ɤ",
    r"[]a][^]b][[:upper:]&&[^A-F]][\]\-\[]",
    r"\p{Greek}+\PL\x41\u00e9\x{1F600}[😀-😎]",
    r"a/b\/\.\\\n\t \{ # ?",
    r"<eos>|<eo",
    r"(a?){3}(b*)*(|c)+d{0}",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_masks_are_the_hosts(pattern):
    walker = OnHost(Regex(pattern))
    assert len({walker.compare(token_ids) for token_ids in walker.walks(15)}) > 1


def test_uncased_characters_are_no_classes():
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 2_000)))
    accepts = OnHost(Regex(f"(?i){text}k")).accepts
    assert accepts(text + "K") and not accepts(text[1:] + "K")


def random_pattern(rng, depth):
    if not depth:
        return str(rng.choice(["a", "b", "[ab]", "[^b]", "é", ""]))
    one, other = random_pattern(rng, depth - 1), random_pattern(rng, rng.integers(depth))
    count = rng.choice(["*", "+", "?", "{2}", "{0,2}", "{2,}"])
    return str(rng.choice([one + other, f"({one}|{other})", f"({one}){count}"]))


def test_random_patterns_match_what_pythons_do():
    rng = np.random.default_rng(0)
    texts = {"".join(rng.choice(list("abé"), rng.integers(7))) for _ in range(300)}
    for _ in range(40):
        pattern = random_pattern(rng, 4) or "a"
        accepts = OnHost(Regex(pattern)).accepts
        assert set(filter(accepts, texts)) == set(filter(re.compile(pattern).fullmatch, texts)), pattern


@pytest.mark.parametrize("kind", ["llama2", "mistral with added", "qwen3"])
def test_real_kinds_of_vocabulary(kind):
    tokenizer, choices = tokenizer_like(kind), [" yes", "yes", 'a" | "b', "語\n\x7f", "<think>", "</s>", "y"]
    walker = OnHost(Choice(choices), tokenizer, tokenizer.eos)
    assert {walker.compare(token_ids) for token_ids in walker.walks(100)} == set(choices)
    walker = OnHost(Regex(r"( ID)+ 20[0-9]{2}\n[é語].{0,3}"), tokenizer, tokenizer.eos)
    assert len({walker.compare(token_ids) for token_ids in walker.walks(10)}) == 10
