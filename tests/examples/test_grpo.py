import numpy as np
import pytest

from examples import grpo
from tests.models.checkpoints import write_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.real_padding]


def test_the_reward_rises_and_every_step_starts_at_ratios_of_one(tmp_path):
    history = grpo.main(str(tmp_path / "reward.png"), steps=120)
    rewards, second_turns, overflowed, ratio_errors = np.transpose(history)
    assert np.mean(rewards[:5]) < 0.25
    assert np.mean(rewards[-10:]) > 0.85
    assert (tmp_path / "reward.png").read_bytes().startswith(b"\x89PNG")
    assert ratio_errors.max() < 1e-4
    # So the ratios cover rows with and without a reply, and sets that did and did not overflow.
    assert second_turns[0] > 0.9 and second_turns[-10:].mean() < 0.7
    assert overflowed[0] > 0.9 and overflowed[-10:].mean() < 0.5


def test_a_model_that_joins_digits_is_refused(tmp_path):
    path = write_checkpoint(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text(encoding="utf-8").replace("<think>", "47"), encoding="utf-8")
    with pytest.raises(ValueError, match="one token for each digit"):
        grpo.main(model=str(tmp_path))
