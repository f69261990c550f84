"""A token depends on the seed, the position and the attempt, on all of each, and on nothing else."""

import jax
import numpy as np
import pytest

import jax_sampling as js
from jax_sampling import SamplingParams
from tests.sampler.setups import BACKENDS, BARE, BARE_ON, BARE_ROWS, draws, seeded, spread
from tests.sampler.statistics import assert_independent_and_uniform

SAMPLER = BARE_ON["cpu"]
SHAPE = (BARE_ROWS, BARE.logits_width)
EQUAL = np.zeros(SHAPE, np.float32)


def grid_draws(state, steps=100):
    """From the first four tokens of each of four blocks: the block, and the place in it."""
    ids = np.arange(BARE.logits_width)
    logits = spread(np.where((ids % 128 < 4) & (ids < 512), 0, -np.inf), SHAPE)
    return np.divmod(draws(SAMPLER, state, logits, steps), 128)


@pytest.mark.parametrize("stride", [1, 2**32])
def test_neighbouring_seeds_and_positions_are_independent(stride):
    state = BARE.init([SamplingParams(seed=(row - 16) * stride) for row in range(BARE_ROWS)])
    blocks, places = grid_draws(state)
    assert_independent_and_uniform(blocks, places, 4)
    for values in (blocks, places):
        assert_independent_and_uniform(values[:, ::2], values[:, 1::2], 4)
        assert_independent_and_uniform(values[::2], values[1::2], 4)
        # Seed s + 1 must not be seed s a step later, as it is where the two are added.
        assert_independent_and_uniform(values[1:, ::2], values[:-1, 1::2], 4)


def test_attempts_are_independent_of_each_other_and_of_positions():
    state = BARE.init([SamplingParams(seed=5)] * BARE_ROWS, attempts=range(BARE_ROWS))
    for values in grid_draws(state):
        assert_independent_and_uniform(values[:, ::2], values[:, 1::2], 4)
        assert_independent_and_uniform(values[1:, ::2], values[:-1, 1::2], 4)
        assert_independent_and_uniform(values[:-1, ::2], values[1:, 1::2], 4)


def test_the_xtc_coin_is_independent_of_the_draw():
    params = SamplingParams(xtc_probability=0.5, xtc_threshold=0.4)
    # The coin decides between ids 0 and 1 on the first logits, and does nothing on the second.
    state = BARE.init(seeded(params, BARE_ROWS))
    coins = draws(SAMPLER, state, spread([0, 0], SHAPE), 60)
    assert abs(coins.mean() - 0.75) < 0.04
    state = BARE.init(seeded(params.replace(xtc_threshold=1e-12), BARE_ROWS))
    coins = draws(SAMPLER, state, spread([25, 0], SHAPE), 60)
    plain = draws(SAMPLER, BARE.init(seeded(SamplingParams(), BARE_ROWS)), spread([0, 0], SHAPE), 60)
    assert_independent_and_uniform(coins, plain, 2)


def test_every_bit_of_a_seed_counts():
    seeds = [0, -1, 2**63 - 1, -(2**63), *(2**bit for bit in range(63)), *(-1 - 2**bit for bit in range(29))]
    outputs = set()
    for start in range(0, len(seeds), BARE_ROWS):
        state = BARE.init([SamplingParams(seed=seed) for seed in seeds[start : start + BARE_ROWS]])
        assert js.seeds_to_ints(state.seeds) == seeds[start : start + BARE_ROWS]
        outputs.update(map(tuple, draws(SAMPLER, state, EQUAL, 4).T))
    assert len(outputs) == len(seeds)


def test_a_fresh_seed_is_reported_and_repeats_the_run():
    state = BARE.init([SamplingParams()] * BARE_ROWS)
    seeds = js.seeds_to_ints(state.seeds)
    again = BARE.init([SamplingParams(seed=seed) for seed in seeds])
    assert len(set(seeds)) == BARE_ROWS
    np.testing.assert_array_equal(draws(SAMPLER, again, EQUAL, 4), draws(SAMPLER, state, EQUAL, 4))


def test_only_an_update_with_a_token_moves_on():
    state = BARE.init(seeded(SamplingParams(), BARE_ROWS))
    first = np.asarray(SAMPLER.sample(state, EQUAL).token_ids)
    np.testing.assert_array_equal(SAMPLER.sample(state, EQUAL).token_ids, first)
    moved = np.arange(BARE_ROWS) % 2 == 0
    second = SAMPLER.sample(BARE.update(state, np.where(moved, first, -1)), EQUAL).token_ids
    np.testing.assert_array_equal(second != first, moved)


def test_the_position_is_that_in_the_output_whatever_the_prompt():
    prompts = [[7] * row for row in range(BARE_ROWS)]
    state = BARE.init([SamplingParams(seed=3)] * BARE_ROWS, prompts, output_ids=[[1, 2]] * BARE_ROWS)
    third = draws(SAMPLER, BARE.init([SamplingParams(seed=3)] * BARE_ROWS), EQUAL, 3)[2, 0]
    assert SAMPLER.sample(state, EQUAL).token_ids.tolist() == [third] * BARE_ROWS


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 50}, {"top_p": 0.9}], ids=str)
def test_neighbours_that_change_the_batchs_route_change_no_token(backend, fields):
    logits = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    params = seeded(SamplingParams(**fields), 24)
    alone = draws(BARE_ON[backend], BARE.init(params, num_rows=BARE_ROWS), logits, 2)
    others = [
        {},
        {"top_k": 9},
        {"top_k": 999},
        {"typical_p": 0.5},
        {"top_p": 0.3},
        {"top_k": 9},
        {},
        {"top_p": 0.5},
    ]
    logits[29, 5], logits[30], logits[31, 4_000] = np.nan, -np.inf, np.inf
    state = BARE.init([*params, *(SamplingParams(**each) for each in others)][::-1])
    beside = draws(BARE_ON[backend], state, logits[::-1], 2)[:, ::-1]
    np.testing.assert_array_equal(beside[:, :24], alone[:, :24])
    assert (beside[:, :29] >= 0).all() and (beside[:, 29:] == -1).all()


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg"])
def test_seeds_from_keys_are_distinct_and_do_not_depend_on_the_number_of_rows(implementation):
    first, second = (js.make_seeds(jax.random.key(n, impl=implementation), 512) for n in (0, 1))
    assert len(set(js.seeds_to_ints(first) + js.seeds_to_ints(second))) == 1_024
    np.testing.assert_array_equal(js.make_seeds(jax.random.key(0, impl=implementation), 3), first[:3])
    assert_independent_and_uniform(np.int32(np.asarray(first) % 4), np.int32(np.asarray(second) % 4), 4)
