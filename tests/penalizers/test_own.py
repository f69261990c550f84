"""Penalizers that users write."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jax_sampling as js
from jax_sampling import SamplingParams, Status
from tests.sampler.setups import BACKENDS


class Script(js.Penalizer):
    """Adds to the next id of a list. Its value is a tree, and it overflows at the list's end."""

    name = "script"
    default = {"ids": np.zeros(2, np.int32), "boost": 0.0}  # noqa: RUF012

    def parse(self, value):
        if not value:
            raise ValueError("script must hold an id")
        return {"ids": np.resize(value, 2), "boost": 10}

    def init(self, value, prompt_ids, vocab):
        return jnp.int32(0)

    def apply(self, value, state, logits, vocab):
        return logits + value["boost"] * (vocab.ids == value["ids"][state])

    def update(self, value, state, token_id, vocab):
        return state + 1

    def overflowed(self, value, state):
        return state >= 2


class Fill(js.Penalizer):
    """Sets every logit to its value, or to NaN for 0 and infinities. It keeps no state."""

    name = "fill"

    def apply(self, value, state, logits, vocab):
        return jnp.full_like(logits, value * (value / value))


def make(*penalizers, backend="cpu"):
    return js.Sampler(3, logits_width=4, penalizers=penalizers, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_they_run_after_the_built_in_ones_in_the_order_given_and_only_where_asked(backend):
    sampler = make(Fill(), Script(), js.penalizers.LogitBias(), backend=backend)
    params = [
        SamplingParams(extra_args={"script": [2], "fill": 5}, logit_bias={0: 1, 1: -np.inf}),
        SamplingParams(extra_args={"script": [0, 1]}),
        SamplingParams(logit_bias={0: 1}),
    ]
    state = sampler.update(sampler.init(params), [[-1, -1], [-1, 0], [0, 0]])
    edited = sampler.apply_penalties(state, np.zeros((3, 4)))
    # No penalizer brings back a banned token, or the padding.
    assert edited.tolist() == [[5, -np.inf, 15, -np.inf], [0, 10, 0, -np.inf], [1, 0, 0, -np.inf]]


def test_a_penalizer_that_fails_stops_its_own_row():
    sampler = make(Fill(), Script(), backend="accelerator")
    extra_args = [{"fill": 0}, {"fill": -np.inf}, {"script": [1]}, {"script": [1]}, None]
    params = [SamplingParams(temperature=0, extra_args=each) for each in extra_args]
    state = sampler.init(params, output_ids=[[], [], [1], [1, 1], [1, 1]])
    out = sampler.sample(state, np.zeros((5, 4)))
    assert out.token_ids.tolist() == [-1, -1, 1, -1, 0]
    assert out.status.tolist() == [
        Status.NON_FINITE,
        Status.NON_FINITE,
        Status.OK,
        Status.OVERFLOW,
        Status.OK,
    ]


def test_values_are_checked_on_the_host():
    sampler = make(Script(), Fill())
    for extra_args, error, message in [
        ({"script": []}, ValueError, "script must hold an id"),
        ({"script": [0.5]}, TypeError, "script.* int32"),
        ({"script": [2**40]}, ValueError, "script.* int32"),
        ({"fill": "high"}, TypeError, "fill.* 'high'"),
    ]:
        with pytest.raises(error, match=message):
            sampler.check(SamplingParams(extra_args=extra_args), 0)


def test_a_wrong_result_names_the_penalizer():
    class Short(Fill):
        def apply(self, value, state, logits, vocab):
            return logits[:2]

    class Drifting(Script):
        def update(self, value, state, token_id, vocab):
            return state + 0.5

    sampler = make(Short())
    with pytest.raises(ValueError, match=r"fill: apply .*\(4,\), got \(2,\)"):
        sampler.sample(sampler.init([SamplingParams()]), np.zeros((1, 4)))
    sampler = make(Drifting())
    with pytest.raises(TypeError, match=r"script: update .*int32.* got .*float32"):
        sampler.update(sampler.init([SamplingParams()]), [0])


def test_a_subclass_of_a_built_in_one_is_not_replaced_by_it():
    class Doubled(js.penalizers.LogitBias):
        def apply(self, value, state, logits, vocab):
            return super().apply(value, state, super().apply(value, state, logits, vocab), vocab)

    sampler = make(Doubled())
    state = sampler.init([SamplingParams(logit_bias={2: 1})])
    assert sampler.apply_penalties(state, np.zeros((1, 4)))[0, :3].tolist() == [0, 0, 2]


def test_penalizers_may_be_plain_dataclasses():
    """These define `==`, and so have no hash."""

    @dataclasses.dataclass
    class Shift(js.Penalizer):
        amount: float
        name = "shift"

        def apply(self, value, state, logits, vocab):
            return logits + self.amount * value

    for amount in (1.0, 2.0):
        sampler = make(Shift(amount))
        state = sampler.init([SamplingParams(extra_args={"shift": 3})])
        assert sampler.apply_penalties(state, np.zeros((1, 4)))[0, 0] == 3 * amount
