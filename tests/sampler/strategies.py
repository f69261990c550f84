"""Hypothesis strategies for logits, parameters and histories, rich in ties and extremes."""

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from jax_sampling import SamplingParams
from tests import oracle
from tests.sampler.setups import EOS, VOCAB_SIZE, WIDTH, row_of

SHAPES = {
    "peaked": lambda rng, n: rng.gumbel(size=n) * 3,
    "flat": lambda rng, n: rng.normal(size=n) * 0.3,
    "far from zero": lambda rng, n: rng.normal(size=n) * 2 + rng.choice([-300, 5_000]),
    "few values": lambda rng, n: rng.integers(-3, 3, n) * 1.5,
    "all equal": lambda rng, n: np.full(n, rng.choice([0.0, -7.25, 30.0])),
    "signed zeros": lambda rng, n: rng.choice([0.0, -0.0, -1.0], n),
    "rising": lambda rng, n: np.linspace(-6, 6, n),
    "falling": lambda rng, n: np.linspace(6, -6, n),
    "a few ulps apart": lambda rng, n: 8 + rng.integers(0, 4, n) * 2.0**-20,
    "one block ahead": lambda rng, n: (
        rng.normal(size=n) + 6 * (np.arange(n) // 128 == rng.integers(n) // 128)
    ),
    "one spike": lambda rng, n: rng.normal(size=n) + 12 * (np.arange(n) == rng.integers(n)),
}
MASKED = (-np.inf, -1e9, "lowest")


def make_logits(shape, seed, masked, share, vocab_size, width, dtype):
    """The padding holds what would win, or spoil the row, if it counted."""
    rng, lowest = np.random.default_rng(seed), float(jnp.finfo(dtype).min)
    logits = np.concatenate([SHAPES[shape](rng, vocab_size), np.full(width - vocab_size, 6e4)])
    logits[vocab_size:] *= rng.choice([1, 1, np.inf, np.nan])
    hidden = rng.random(vocab_size) < share
    hidden[rng.integers(vocab_size)] = False
    logits[:vocab_size][hidden] = lowest if masked == "lowest" or -np.inf < masked < lowest else masked
    return logits.astype(dtype)


def logits(vocab_size, width, dtype=np.float32):
    return st.builds(
        make_logits,
        st.sampled_from(list(SHAPES)),
        st.integers(0, 2**16),
        st.sampled_from(MASKED),
        st.sampled_from([0, 0, 0.3, 0.97, 0.999]),
        *map(st.just, (vocab_size, width, dtype)),
    )


@st.composite
def _some_of(draw, *groups):
    """The fields of a few of the groups."""
    chosen = draw(st.lists(st.integers(0, len(groups) - 1), unique=True))
    return {name: draw(values) for index in chosen for name, values in groups[index].items()}


def _among(*values):
    return st.sampled_from(values)


def _fraction(*edges):
    return st.integers(1, 999).map(lambda n: n / 1000) | _among(*edges)


TEMPERATURES = _among(0.7, 1.0, 1.3, 0.25, 5.0, 0.01, 1e-4, 0.0, 9e-6, 1e6)
CUTS = {
    "top_n_sigma": _among(1.0, 0.3, 2.5, 4.0, 1e-6, 1e4),
    "min_p": _fraction(1e-30, 1e-4, 0.01, 1.0),
    "top_k": st.integers(1, 70)
    | st.integers(1, 5_000)
    | _among(-1, 64, 65, 128, 256, 257, 332, 4_699, 2**40),
    "top_p": _fraction(1e-9, 0.5, 0.9, 0.95, 0.9999, 1 - 2**-24),
    "typical_p": _fraction(1e-9, 0.5, 0.95),
    "epsilon_cutoff": _among(3e-4, 0.002, 0.05, 1e-30, 0.999),
    "eta_cutoff": _among(3e-4, 0.004, 0.1, 1e-30, 0.999),
    "xtc_threshold": _among(0.1, 0.02, 1e-3, 1e-4, 0.3, 0.5, 0.0, 1.0),
}
USUAL_CUTS = st.fixed_dictionaries({}, optional={name: CUTS[name] for name in ("top_k", "top_p", "min_p")})
ALL_CUTS = _some_of(
    *({name: values} for name, values in CUTS.items() if name != "xtc_threshold"),
    {"xtc_threshold": CUTS["xtc_threshold"], "xtc_probability": st.just(1.0)},
)
SEEDS = st.integers(-(2**63), 2**63 - 100)
DRAW_FIELDS = st.builds(
    lambda cuts, **fields: {**cuts, **fields}, USUAL_CUTS | ALL_CUTS, temperature=TEMPERATURES, seed=SEEDS
)
DRAW_PARAMS = DRAW_FIELDS.map(lambda fields: SamplingParams(**fields))

# Few tokens, so that runs repeat. They lie at the edges of words, blocks and the vocabulary.
COMMON_IDS = (0, 31, EOS, 32, 128, VOCAB_SIZE - 1)
TOKENS = _among(*COMMON_IDS[:2]) | _among(*COMMON_IDS)
PENALTY_FIELDS = _some_of(
    {"allowed_token_ids": st.lists(TOKENS | st.integers(0, VOCAB_SIZE - 1), min_size=1, max_size=9)},
    {"bad_token_sequences": st.lists(st.lists(TOKENS, min_size=1, max_size=3), max_size=4)},
    {"no_repeat_ngram_size": _among(2, 3, 1, 4, 50)},
    {"logit_bias": st.dictionaries(TOKENS, _among(2.5, -1.0, 100.0, -np.inf, 0.0), max_size=4)},
    {"min_tokens": st.integers(1, 12)},
    {"stop_token_ids": st.lists(TOKENS, max_size=2), "ignore_eos": st.booleans()},
    {"repetition_penalty": _among(1.3, 0.5, 2.0), "penalize_prompt": st.booleans()},
    {"frequency_penalty": _among(0.4, -2.0, 2.0)},
    {"presence_penalty": _among(0.7, -2.0, 2.0)},
    {
        "dry_multiplier": _among(0.8, 3.0),
        "dry_base": _among(1.75, 1.0, 3.0),
        "dry_allowed_length": st.integers(1, 3),
        "dry_sequence_breaker_ids": st.lists(TOKENS, max_size=1),
    },
    {"extra_args": st.fixed_dictionaries({"recency": _among(0.25, -0.5)})},
    {"max_tokens": st.integers(12, 15)},
    {"logprobs": st.integers(0, 6)},
)


@st.composite
def rows(draw):
    """The oracle's rows of `FULL`, with any penalties and truncations."""
    params = SamplingParams(**draw(DRAW_FIELDS), **draw(PENALTY_FIELDS))
    return row_of(params, draw(st.lists(TOKENS, max_size=14)), draw(st.lists(TOKENS, max_size=14)))


def random_inputs(seed, *leading):
    """Logits for `FULL` that favour the common tokens, with a bitmask and a bias. A few rows are spoiled."""
    rng, shape = np.random.default_rng(seed), (*leading, WIDTH)
    logits = rng.integers(-24, 8, shape) / 4
    logits[..., COMMON_IDS] += 7
    logits[rng.random(shape) < 0.05] = -np.inf
    spoiled = (rng.random(shape) < 0.005) & (rng.random((*leading, 1)) < 0.15)
    logits[spoiled] = rng.choice([np.nan, np.inf], spoiled.sum())
    allowed = rng.random(shape) < rng.choice([1, 1, 0.8, 0.5, 0.01], (*leading, 1))
    bias = rng.choice([0, 0, 0, 0.5, -3, -np.inf], shape) * 1.0
    bias[rng.random(leading) < 0.5] = 0
    return logits.astype(np.float32), oracle.pack_bitmask(allowed), bias.astype(np.float32)
