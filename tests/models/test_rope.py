import math

import numpy as np
import pytest

from jax_sampling_models.rope import Rope

UNSCALED = [1, 0.1, 0.01, 0.001]
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize("form", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("scaling", "frequencies", "magnitude", "max_length"),
    [
        ({"rope_type": "default"}, UNSCALED, 1, 1024),
        ({"rope_type": "dynamic", "factor": 2}, UNSCALED, 1, 1024),
        ({"type": "linear", "factor": 4}, [0.25, 0.025, 0.0025, 0.00025], 1, 1024),
        # The third pair makes 1.6297 turns in 1,024 positions: it keeps 0.6297 / 3 of its speed.
        (LLAMA3, [1, 0.1, 0.01 * (0.20992 + 0.79008 / 8), 0.001 / 8], 1, 1024),
        # The ramp runs from pair 0 (32 turns, rounded down) to pair 3 (1 turn, rounded up).
        ({"type": "yarn", "factor": 4}, [1, 0.075, 0.005, 0.00025], 1 + 0.1 * math.log(4), 4096),
        ({"type": "yarn", "factor": 4, "attention_factor": 2}, [1, 0.075, 0.005, 0.00025], 2, 4096),
    ],
)
def test_scalings_in_both_forms(form, scaling, frequencies, magnitude, max_length):
    # The top-level theta counts only where the nested object has none.
    fields = {"rope_theta": 1e4, form: scaling}
    if form == "rope_parameters":
        fields = {"rope_theta": 5, form: scaling | {"rope_theta": 1e4}}
    rope = Rope.parse(fields, head_size=8, max_length=1024)
    np.testing.assert_allclose(rope.frequencies, frequencies, rtol=1e-4)
    assert (rope.magnitude, rope.max_length) == (pytest.approx(magnitude), max_length)
    cos, sin = rope.rotation(np.array([3]))
    np.testing.assert_allclose(
        (cos + 1j * sin)[0, 0], magnitude * np.exp(3j * np.array(frequencies)), atol=1e-5
    )


def test_scaling_added_to_the_newer_form_keeps_its_theta():
    fields = {"rope_parameters": {"rope_theta": 16}, "rope_scaling": {"type": "linear", "factor": 2}}
    assert Rope.parse(fields, head_size=4, max_length=8).frequencies == (0.5, 0.125)


@pytest.mark.parametrize("nested", [{}, {"original_max_position_embeddings": 64}])
@pytest.mark.parametrize(
    ("scaling", "frequencies"),
    [
        ({"type": "yarn", "factor": 4}, [1, 0.075, 0.005, 0.00025]),
        (LLAMA3, [1, 0.1, 0.01 * (0.20992 + 0.79008 / 8), 0.001 / 8]),
    ],
)
def test_the_trained_length_at_the_top_level_wins(scaling, frequencies, nested):
    fields = {"original_max_position_embeddings": 1024, "rope_scaling": scaling | nested}
    rope = Rope.parse(fields, head_size=8, max_length=4096)
    np.testing.assert_allclose(rope.frequencies, frequencies, rtol=1e-4)
    assert rope.max_length == 4096
