"""Seeds draw the tokens that they drew in the release, so that a change to them is never an accident."""

import pytest

from tests.release.record import TOKENS, draw, read
from tests.sampler.setups import FULL_ON

pytestmark = [pytest.mark.optimized, pytest.mark.oldest]


@pytest.mark.parametrize("backend", FULL_ON)
def test_seeds_draw_the_released_tokens(backend):
    table = read(TOKENS)
    assert len(table) == 16
    drawn = draw(FULL_ON[backend], [row["params"] for row in table])
    assert [{**row, "tokens": tokens} for row, tokens in zip(table, drawn, strict=True)] == table
