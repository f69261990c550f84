"""However rows are moved, updated and restarted, each stays the row that `init` would build."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import jax_sampling as js
from jax_sampling import SamplingParams, Status
from tests import oracle
from tests.sampler import strategies
from tests.sampler.comparisons import assert_edited
from tests.sampler.setups import EOS, FULL, FULL_ON, ROWS, column, on_host, penalize, row_of, state_of


def batch(elements):
    return st.lists(elements, min_size=ROWS, max_size=ROWS)


SOME_ROWS = st.lists(strategies.rows(), min_size=1, max_size=3)
SLOTS = st.builds(np.where, batch(st.booleans()), st.permutations(range(ROWS)), st.just(-1))
TOKENS = strategies.TOKENS | st.just(-1)


class Pool(RuleBasedStateMachine):
    """`rows` holds the oracle's row for each slot, or None."""

    def __init__(self):
        super().__init__()
        self.steps = 0

    @initialize(rows=st.lists(strategies.rows(), min_size=4, max_size=ROWS))
    def start(self, rows):
        self.state, self.rows = state_of(rows), rows + [None] * (ROWS - len(rows))

    @rule(keep=batch(st.integers(-1, ROWS - 1)) | st.permutations(range(ROWS)))
    def filter(self, keep):
        self.state, self.rows = FULL.filter(self.state, keep), [[*self.rows, None][index] for index in keep]

    @rule(joining=SOME_ROWS, order=st.permutations(range(ROWS + 3)))
    def merge(self, joining, order):
        self.state = FULL.merge(self.state, state_of(joining))
        self.rows = self.rows + joining + [None] * (ROWS - len(joining))
        self.filter(order[:ROWS])

    @rule(joining=SOME_ROWS, slots=SLOTS, donate=st.booleans())
    def write(self, joining, slots, donate):
        self.state = FULL.write(self.state, slots, state_of(joining), donate=donate)
        for index, slot in enumerate(slots):
            if slot >= 0:
                self.rows[slot] = joining[index] if index < len(joining) else None

    @rule(token_ids=batch(TOKENS), donate=st.booleans())
    def update(self, token_ids, donate):
        self.state = FULL.update(self.state, token_ids, donate=donate)
        self.rows = [row and row.after(token) for row, token in zip(self.rows, token_ids, strict=True)]

    @rule(runs=batch(st.lists(TOKENS, min_size=9, max_size=9)), slots=SLOTS)
    def update_slots_with_runs(self, runs, slots):
        self.state = FULL.update(self.state, runs, rows=slots)
        for run, slot in zip(runs, slots, strict=True):
            if slot >= 0 and self.rows[slot]:
                self.rows[slot] = self.rows[slot].after(*run)

    @rule(
        prompts=batch(st.lists(strategies.TOKENS, max_size=6)), where=batch(st.booleans()), left=st.booleans()
    )
    def restart(self, prompts, where, left):
        seeds = js.make_seeds(jax.random.key(self.steps), ROWS)
        padded = [np.roll(column(prompt, 6), (6 - len(prompt)) * left) for prompt in prompts]
        self.state = FULL.restart(self.state, np.array(padded), seeds, np.array(where))
        for slot, seed in enumerate(js.seeds_to_ints(seeds)):
            if where[slot] and self.rows[slot]:
                self.rows[slot] = row_of(self.rows[slot].params.replace(seed=seed), prompts[slot])

    @invariant()
    def rows_are_the_oracles_and_draw_as_resumed_ones_do(self):
        self.steps += 1
        logits, bitmask, bias = strategies.random_inputs(self.steps, ROWS)
        assert self.state.finished.tolist() == [bool(row and row.finished) for row in self.rows]
        assert self.state.output_lengths.tolist() == [len(row.output) if row else 0 for row in self.rows]
        edited = np.asarray(FULL_ON["cpu"].apply_penalties(self.state, logits, bitmask=bitmask, bias=bias))
        out = on_host(FULL.sample(self.state, logits, rows=column(range(ROWS))))
        for slot, row in enumerate(self.rows):
            status = oracle.status(row, row and penalize(row, logits[slot]))
            assert Status(out.status[slot]).name == status
            if status == "OVERFLOW":
                assert np.isnan(edited[slot]).all()
            elif row:
                assert_edited(edited[slot], penalize(row, logits[slot], bitmask[slot], bias[slot]))
                assert js.seeds_to_ints(self.state.seeds)[slot] == row.params.seed

        # The same requests, resumed in other slots.
        slots = [slot for slot, row in enumerate(self.rows) if row][::-1]
        rows = column([slots.index(slot) if row else -1 for slot, row in enumerate(self.rows)])
        resumed = FULL.sample(state_of([self.rows[slot] for slot in slots]), logits, rows=rows)
        chex.assert_trees_all_equal(on_host(resumed), out)


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=8, stateful_step_count=16)

EVERYTHING = SamplingParams(
    seed=1,
    top_k=20,
    allowed_token_ids=range(200),
    bad_token_sequences=[[1, 5, 7]],
    no_repeat_ngram_size=3,
    logit_bias={4: 1},
    min_tokens=9,
    frequency_penalty=0.5,
    dry_multiplier=1,
    extra_args={"recency": 0.5},
)


def test_resuming_equals_updating():
    outputs = [[1, 5, 1, 5, EOS, 7], [], [332] * 45]
    updated = FULL.init([EVERYTHING] * 3, [[5, 1]] * 3, num_rows=ROWS)
    for place in range(45):
        updated = FULL.update(updated, column([ids[place] if place < len(ids) else -1 for ids in outputs]))
    resumed = FULL.init([EVERYTHING] * 3, [[5, 1]] * 3, output_ids=outputs, num_rows=ROWS)
    chex.assert_trees_all_equal(resumed, updated)


def test_shapes_depend_on_the_sampler_alone():
    plain, busy = (
        FULL.init([each], [[3] * n], num_rows=ROWS) for each, n in ((SamplingParams(), 0), (EVERYTHING, 9))
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(plain, busy, FULL.update(busy, column([1])))
    chex.assert_tree_shape_prefix(busy, (ROWS,))
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(busy))


def test_rows_may_name_a_slot_twice_when_sampling():
    state = FULL.init([SamplingParams(seed=1), SamplingParams(seed=2)], num_rows=ROWS)
    out = FULL.sample(state, np.zeros((ROWS, FULL.logits_width), np.float32), rows=column([1, 0, 1, 5]))
    assert out.token_ids[0] == out.token_ids[2] != out.token_ids[1]
    assert out.status[:5].tolist() == [Status.OK] * 3 + [Status.EMPTY] * 2
    assert out.token_ids_or(0)[3:].tolist() == [0] * 5


def test_ids_out_of_range_on_the_device_touch_no_other_row():
    state = FULL.init([EVERYTHING] * ROWS)
    wild = jnp.array([-2, -ROWS, FULL.vocab_size, FULL.logits_width, 2**31 - 1, -(2**31), -1, 340], jnp.int32)
    chex.assert_trees_all_equal(FULL.update(state, wild), state)
    chex.assert_trees_all_equal(FULL.write(state, wild, FULL.init([], num_rows=ROWS)), state)
    chex.assert_trees_all_equal(FULL.update(state, np.ones((ROWS, 9), np.int32), rows=wild), state)
    assert not FULL.filter(state, wild).live.any()


@pytest.mark.parametrize("donate", [False, True])
def test_a_state_is_donated_only_when_asked(donate):
    other = FULL.init([EVERYTHING], num_rows=ROWS)
    for change in (
        lambda state: FULL.update(state, column([1]), donate=donate),
        lambda state: FULL.write(state, column([3]), other, donate=donate),
    ):
        state = FULL.init([EVERYTHING], num_rows=ROWS)
        change(state)
        assert {leaf.is_deleted() for leaf in jax.tree.leaves(state)} == {donate}
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(other))


def row_bytes(sampler):
    state = jax.eval_shape(lambda: sampler.init([SamplingParams()]))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def test_a_row_holds_at_most_three_bytes_a_column_beside_its_lists():
    narrow, wide = (row_bytes(js.Sampler(width)) for width in (32_000, 151_936))
    assert 0 < wide - narrow <= 3 * (151_936 - 32_000)


def test_penalizers_that_are_left_out_hold_no_memory():
    assert row_bytes(js.Sampler(151_936, penalizers=())) == row_bytes(js.Sampler(4, penalizers=())) < 1_000
