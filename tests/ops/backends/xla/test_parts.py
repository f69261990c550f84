"""The parts of the accelerators' back end whose faults would cost only speed, or show only on a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sampling.ops.arrays import tiles
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.general.all_rows import AllRows
from jax_sampling.ops.backends.xla import bits
from jax_sampling.ops.backends.xla.first_tokens import _take_runs_by_block
from jax_sampling.ops.backends.xla.hard_rows import redo_in_groups
from jax_sampling.ops.backends.xla.reader import Reader
from jax_sampling.ops.backends.xla.shortcuts import Shortcuts
from jax_sampling.ops.draw.batch import Batch, Source
from jax_sampling.ops.draw.counts import Counts
from jax_sampling.ops.draw.outcome import Extras
from jax_sampling.ops.draw.rules import Rules
from tests import oracle

WIDTH = 1_000
WORKER = AllRows(Vocab(WIDTH, WIDTH))


def test_the_shortcuts_settle_all_but_the_rows_that_keep_more_than_a_list_holds():
    @jax.jit
    def settled(top_k, top_p):
        rules = Rules.of({"temperature": jnp.ones(len(top_k)), "top_k": top_k, "top_p": top_p}, WIDTH, None)
        source, live = Source(jnp.zeros((len(top_k), WIDTH))), jnp.ones(len(top_k), bool)
        reader = Reader.of(source, WORKER)
        maxima = reader.summarize(lambda logits, _: logits.max(-1))
        batch = Batch(source, live, rules, jnp.zeros((len(top_k), 2), jnp.uint32))
        return Shortcuts(batch, reader, maxima, maxima.max(-1)).draw(live, Extras())[1]

    top_k, top_p = np.int32([0, 1, 64, 256, 257, 0, 0]), np.float32([1, 1, 0.9, 1, 1, 0.25, 0.26])
    assert settled(top_k, top_p).tolist() == [True, True, True, True, False, True, False]
    assert settled(np.int32([1, 2, 9, 50, 63, 64, 64]), top_p).all()


@pytest.mark.parametrize("hard", [[], [99], [0, 5, 77], list(range(3, 100, 2)), list(range(100))], ids=len)
def test_hard_rows_go_in_groups_that_hold_no_other_row(hard):
    def redo(select):
        group = select(jnp.arange(100))
        assert group.shape == (16,)
        return group, jnp.full(16, select(wanted).all()), jnp.full(16, group.min())

    wanted = jnp.asarray(np.isin(np.arange(100), hard))
    start = jnp.full(100, -1), jnp.zeros(100, bool), jnp.full(100, -1)
    rows, is_pure, first_of_group = redo_in_groups(WORKER, wanted, redo, start)
    np.testing.assert_array_equal(rows, np.where(wanted, np.arange(100), -1))
    np.testing.assert_array_equal(is_pure, wanted)
    assert sorted(set(first_of_group.tolist()) - {-1}) == hard[::16]


def test_a_tpus_gathers_equal_numpys():
    rng = np.random.default_rng(0)
    values = np.float32(rng.choice([*range(999), -np.inf, np.inf], (16, 5, 128)))
    places, blocks, rows = rng.integers(0, 80, (16, 7)), rng.integers(0, 5, (3, 2)), np.array([9, 0, 9])
    runs = np.take_along_axis(values.reshape(16, 80, 8), places[..., None], 1)
    np.testing.assert_array_equal(_take_runs_by_block(jnp.asarray(values), jnp.asarray(places)), runs)
    taken = tiles.take_blocks(jnp.asarray(values), blocks, rows)
    np.testing.assert_array_equal(taken, values[rows[:, None], blocks])


def test_each_form_of_a_bitmask_gives_its_flags():
    rng = np.random.default_rng(0)
    allowed, chosen = rng.random((16, 64, 128)) < 0.5, rng.integers(0, 64, (16, 9))
    words = jnp.asarray(oracle.pack_bitmask(allowed.reshape(16, -1)).view(np.uint32))
    for form in bits.by_words, bits.by_planes:
        flags = jax.jit(form, static_argnums=1)(words, (2, 8, 2, 32))
        np.testing.assert_array_equal(flags, allowed.reshape(2, 8, 2, 32, 128))
    for form in bits.chosen_by_words, bits.chosen_by_lanes:
        np.testing.assert_array_equal(jax.jit(form)(words, chosen), allowed[np.arange(16)[:, None], chosen])


def test_a_bitmask_and_counts_over_a_multiple_of_32_blocks():
    rng, width = np.random.default_rng(0), 8_190
    logits, allowed = np.float32(rng.normal(size=(8, width))), rng.random((8, width)) < 0.02
    seen, presence = rng.random((8, width)) < 0.5, np.float32(np.arange(8))
    strengths = np.float32([np.ones(8), np.zeros(8), presence]).T
    counts = Counts(strengths, np.uint16(2 * seen), np.ones(8, bool))

    @jax.jit
    def maxima(logits, bitmask, counts):
        reader = Reader.of(Source(logits, bitmask, counts=counts), AllRows(Vocab(width, width)))
        return reader.summarize(lambda logits, _: logits.max(-1))

    expected = np.where(allowed, logits - presence[:, None] * seen, -np.inf)
    expected = np.pad(expected, ((0, 0), (0, 2)), constant_values=-np.inf).reshape(8, 64, 128).max(-1)
    np.testing.assert_array_equal(maxima(logits, oracle.pack_bitmask(allowed), counts), expected)
