"""A sampler goes by the attributes that its penalizers had when it was built."""

import collections
import copy
import dataclasses
import pickle
import threading
from functools import partial, reduce
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sampling as js
from jax_sampling.penalizers.snapshot import Snapshot
from tests.compilations import compilations

ASKING = [js.SamplingParams(temperature=0, extra_args={"shift": 1}, logit_bias={0: 0})]


class Shift(js.Penalizer):
    name = "shift"

    def __init__(self, k):
        self.k = k

    def apply(self, value, state, logits, vocab):
        return logits.at[0].add(value * self.k)


def make(*penalizers):
    others = [] if len(penalizers) > 1 else [js.penalizers.LogitBias()]
    return js.Sampler(2, penalizers=[*penalizers, *others], truncations=[], backend="accelerator")


def shift_of(sampler):
    return sampler.apply_penalties(sampler.init(ASKING), np.zeros((1, 2), np.float32))[0, 0]


def test_each_sampler_has_the_value_that_it_was_built_with():
    penalizer = Shift(1)
    used = make(penalizer)
    assert shift_of(used) == 1
    penalizer.k = 2
    unused = make(penalizer)
    penalizer.k = 1
    assert shift_of(unused) == 2 and used != unused
    with compilations() as compiled:
        assert shift_of(make(penalizer)) == 1
    assert compiled == [] and make(penalizer) == used


def test_a_rollout_has_its_samplers_value():
    penalizer = Shift(3)
    sampler = make(penalizer)
    penalizer.k = "no number"

    def roll_out(logits):
        options = {"key": jax.random.key(0), "prompt_ids": [[0]], "cache": (), "max_tokens": 1, "max_kept": 1}
        return js.rl.rollout(sampler, sampler.init(ASKING), lambda *_: (logits, ()), logits=logits, **options)

    assert jax.eval_shape(roll_out, jnp.zeros((1, 2))).token_ids.shape == (1, 1)


def test_a_subclass_of_a_built_in_one_keeps_its_attributes():
    class Biased(js.penalizers.LogitBias):
        k = 0

        def apply(self, value, state, logits, vocab):
            return logits + self.k

    penalizer, nothing = Biased(), Shift(0)
    before = make(penalizer, nothing)
    penalizer.k = 5
    assert make(penalizer, nothing) != before and shift_of(make(penalizer, nothing)) == 5


class Box:
    def __init__(self, item):
        self.item = item


@dataclasses.dataclass(slots=True)
class Slotted:
    item: int


@pytest.mark.parametrize(
    "holder",
    [[1], {0: 1}, np.ones(1), collections.defaultdict(int, {0: 1}), collections.deque([1]), bytearray([1])],
    ids=lambda holder: type(holder).__name__,
)
@pytest.mark.parametrize("box", [Box, Slotted, lambda item: SimpleNamespace(item=item)])
def test_a_change_in_place_is_seen_at_any_depth(box, holder):
    penalizer = Shift(box(copy.copy(holder)))
    penalizer.held = threading.Lock(), jnp.ones, np, jax.random.key(0), partial(print), penalizer
    before = Snapshot(penalizer)
    assert before.as_it_was() is penalizer
    penalizer.k.item[0] = 2
    restored = before.as_it_was()
    assert Snapshot(penalizer) != before and restored.k.item[0] == 1
    assert list(map(id, restored.held)) == list(map(id, (*penalizer.held[:-1], restored)))


def test_a_change_to_the_class_or_to_a_numbers_type_is_seen():
    class Local(Shift):
        __slots__ = ("k",)
        scale = 1

    penalizer = Local(1)
    before = Snapshot(penalizer)
    Local.scale = 2
    between = Snapshot(penalizer)
    penalizer.k = 1.0
    assert before != between != Snapshot(penalizer)
    assert (before.as_it_was().scale, repr(before.as_it_was().k)) == (1, "1")


def test_attributes_too_deep_to_record_share_no_program():
    penalizer = Shift(reduce(lambda inner, _: [inner], range(100_000), []))
    first, second = Snapshot(penalizer), Snapshot(penalizer)
    assert first != second and first.as_it_was() is penalizer


def test_dataclasses_that_hold_arrays_compare_by_value():
    @dataclasses.dataclass
    class Table(Shift):
        k: np.ndarray

    assert make(Table(np.ones(2))) == make(Table(np.ones(2))) != make(Table(np.zeros(2)))


def test_a_sampler_can_still_be_copied_and_pickled():
    sampler = make(Shift(1))
    for other in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        other.check(ASKING[0], 0)
        assert other.penalizers[0].k == 1
