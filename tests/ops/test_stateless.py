"""`js.sample`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sampling as js
from tests import oracle
from tests.sampler.setups import BACKENDS
from tests.sampler.statistics import assert_drawn_from, assert_independent_and_uniform

pytestmark = pytest.mark.oldest

SHAPE, VOCAB_SIZE, WIDTH = (2, 500), 600, 611
LOGITS = np.float16(np.random.default_rng(0).gumbel(size=WIDTH) * 1.5 + 20 * (np.arange(WIDTH) >= VOCAB_SIZE))
ALL_ALLOWED = oracle.pack_bitmask(np.ones(WIDTH))
DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def sample(backend, seed=0, logits=LOGITS, bitmask=ALL_ALLOWED, **fields):
    """Every parameter has a value for each row and is on the device, so that all calls share one program."""
    values = {name: np.broadcast_to(fields.get(name, value), SHAPE) for name, value in DEFAULTS.items()}
    values = {
        name: jnp.asarray(value, type(DEFAULTS[name]).__name__ + "32") for name, value in values.items()
    }
    logits, bitmask = (np.broadcast_to(rows, (*SHAPE, rows.shape[-1])) for rows in (logits, bitmask))
    arguments = {"bitmask": bitmask, "vocab_size": VOCAB_SIZE, "backend": backend, **values}
    return np.asarray(js.sample(jax.random.key(seed), logits, **arguments))


def distribution(bitmask=None, **fields):
    row = oracle.Row(js.SamplingParams(**fields), vocab_size=VOCAB_SIZE)
    return oracle.distribution(row.params, oracle.penalize(row, LOGITS, bitmask))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0},
        {"temperature": 0.8, "top_k": 50, "top_p": 0.95},
        {"temperature": 2, "top_k": 200},
        {"temperature": 2, "top_k": 300, "top_p": 0.8},
        {"temperature": 1.5, "top_p": 0.7},
        {"min_p": 0.03, "top_k": -1},
        {"top_p": 0.9, "bitmask": oracle.pack_bitmask(np.arange(WIDTH) % 3 == 0)},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_both_paths_draw_the_same_tokens_from_the_oracles_distribution(fields):
    drawn = [sample("cpu", seed, **fields) for seed in range(4)]
    assert_drawn_from(np.array(drawn), distribution(**fields))
    np.testing.assert_array_equal(sample("accelerator", **fields), drawn[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_row_has_parameters_of_its_own(backend):
    drawn = sample(backend, temperature=[[0.5], [3]], top_k=[[0], [5]])
    assert_drawn_from(drawn[0], distribution(temperature=0.5))
    assert_drawn_from(drawn[1], distribution(temperature=3, top_k=5))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_with_a_key_for_each_row_a_row_draws_as_it_would_alone(make_key):
    keys, logits = jax.random.split(make_key(0), (2, 6)), np.zeros((2, 6, 50), np.float32)
    drawn = js.sample(keys, logits, backend="cpu").tolist()
    assert drawn == [[js.sample(key, logits[0, 0], backend="cpu") for key in own] for own in keys]
    assert len(set(np.ravel(drawn))) > 8


def test_rows_and_keys_are_independent():
    first, second = (sample("cpu", seed, np.zeros(WIDTH, np.float16), top_k=4) for seed in (0, 1))
    assert_independent_and_uniform(first, second, 4)
    assert_independent_and_uniform(first[0], first[1], 4)
    assert_independent_and_uniform(first[:, 1:], second[:, :-1], 4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_row_gives_minus_one_and_harms_no_other(backend):
    logits, bitmask = np.tile(LOGITS, (*SHAPE, 1)), np.tile(ALL_ALLOWED, (*SHAPE, 1))
    fields = {name: np.full(SHAPE, value) for name, value in DEFAULTS.items()}
    logits[0, 0, 7], logits[0, 1, 599], logits[0, 2], bitmask[0, 3] = np.nan, np.inf, -np.inf, 0
    fields["temperature"][0, 4:7] = -1, np.nan, np.inf
    fields["top_p"][0, 7:9], fields["top_k"][0, 9], fields["min_p"][0, 10] = (0, np.nan), -2, 1.5
    logits[1, :, VOCAB_SIZE:] = np.nan
    drawn = sample(backend, 0, logits, bitmask, **fields).reshape(-1)
    assert drawn[:11].tolist() == [-1] * 11
    np.testing.assert_array_equal(drawn[11:], sample(backend).reshape(-1)[11:])


def test_it_replaces_categorical_under_vmap_with_traced_values_and_raw_keys():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def draw(keys, temperature, top_k):
        logits = jnp.log(jnp.array([0.5, 0.3, 0.2]))
        return jax.vmap(lambda key: js.sample(key, logits, temperature, top_k))(keys)

    keys = jax.random.split(jax.random.PRNGKey(0), 2_000)
    assert_drawn_from(np.asarray(draw(keys, 1.0, 0)), np.array([0.5, 0.3, 0.2]))
    assert_drawn_from(np.asarray(draw(keys, 0.5, 2)), np.array([25, 9, 0]) / 34)


def test_no_rows_give_no_tokens():
    assert js.sample(jax.random.key(0), np.zeros((3, 0, 5))).shape == (3, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature .* got -1"),
        ({"temperature": np.nan}, ValueError, "temperature .* got nan"),
        ({"top_p": [0.5, 0]}, ValueError, r"top_p .*\(0, 1\], got 0"),
        ({"top_k": 2.0}, TypeError, "top_k .*integers"),
        ({"min_p": np.zeros(3)}, ValueError, r"min_p .*\(2,\), got \(3,\)"),
        ({"logits": np.zeros((2, 3), np.int32)}, TypeError, "logits .*float.* int32"),
        ({"logits": np.zeros((2, 0))}, ValueError, r"logits .* got \(2, 0\)"),
        ({"bitmask": np.ones((2, 3), bool)}, TypeError, "bitmask .* bool"),
        ({"vocab_size": 4}, ValueError, "vocab_size .* got 4"),
        ({"backend": "abacus"}, ValueError, "backend .* 'abacus'"),
        ({"key": np.zeros((3, 2), np.uint32)}, ValueError, r"key must be a single .* each row, \(2,\)"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, error, message):
    with pytest.raises(error, match=message):
        js.sample(**{"key": jax.random.key(0), "logits": np.zeros((2, 3)), **arguments})


def test_a_number_is_no_key_and_none_is_no_top_k():
    with pytest.raises(TypeError, match=r"key must be a PRNG key.*got int32\[\]"):
        js.sample(0, np.zeros(3, np.float32))
    with pytest.raises(TypeError, match="or one array of them, got a list"):
        js.sample([jax.random.key(0)], np.zeros((1, 3), np.float32))
    with pytest.raises(TypeError, match="top_k must hold integers, got None"):
        js.sample(jax.random.key(0), np.zeros(3, np.float32), top_k=None)
