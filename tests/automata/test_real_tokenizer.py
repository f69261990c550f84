"""Masks over the 49,152 tokens of a published model are llguidance's."""

import pytest

from jax_sampling.controllers import Choice, JsonSchema, Regex
from jax_sampling_models import Tokenizer
from jax_sampling_models.files import Checkpoint
from tests.automata.test_schemas import RECORD, SAME_AS_THE_HOST
from tests.automata.walks import OnHost

pytestmark = pytest.mark.real_model

GRAMMARS = {
    "record": JsonSchema(RECORD),
    "free whitespace": JsonSchema(RECORD, max_whitespace=2),
    **{name: JsonSchema(SAME_AS_THE_HOST[name]) for name in ("lengths", "range", "key patterns")},
    "regex": Regex(r"(?i)the (\w{1,3} )+[0-9]{2}[é語😀]\n"),
    "choice": Choice([" yes", "yes", "<|im_end|>", "naïve 語"]),
}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint.find("HuggingFaceTB/SmolLM2-135M-Instruct", None))


@pytest.mark.parametrize("name", GRAMMARS)
def test_masks_are_the_hosts(name, tokenizer):
    walker = OnHost(GRAMMARS[name], tokenizer, tokenizer.eos_token_id)
    assert len({walker.compare(token_ids) for token_ids in walker.walks(4)}) > 1
