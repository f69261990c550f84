"""The table of truncations, and all that follows from it."""

import re

import jax
import numpy as np
import pytest

import jax_sampling as js
from jax_sampling import SamplingParams
from jax_sampling.ops.draw import truncation_rules
from jax_sampling.params.truncations import PARAMETERS, TRUNCATION_NAMES, TRUNCATIONS
from tests import oracle
from tests.sampler.setups import BACKENDS, BARE, BARE_ON, BARE_ROWS, spread

RULES = {each.rule for each in TRUNCATIONS}
SHAPE = BARE_ROWS, BARE.logits_width


def compiled_rules(function, *arguments):
    """The rules run under their names, which a lowered program keeps."""
    text = jax.jit(function).lower(*arguments).as_text(debug_info=True)
    return {rule for rule in RULES if re.search(rf'"(.*/)?{rule}/', text)}


def test_each_entry_has_its_rule_and_its_fields():
    assert [rule for rule in RULES if not callable(getattr(truncation_rules, rule, None))] == []
    assert {name: getattr(SamplingParams(), name) for name in PARAMETERS} == {
        name: parameter.default for name, parameter in PARAMETERS.items()
    }
    assert [each.name for each in TRUNCATIONS if each.is_asked_for(SamplingParams(top_k=-1))] == []


@pytest.mark.parametrize("name", ["epsilon_cutoff", "eta_cutoff"])
def test_a_cutoff_is_below_1_and_comes_from_a_generation_config(name):
    assert SamplingParams.from_generation_config({name: 3e-4}).changed() == {name: 3e-4}
    with pytest.raises(ValueError, match=rf"{name} must be a number in \[0, 1\), got 1"):
        SamplingParams(**{name: 1})


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_cutoffs_on_small_numbers(backend):
    uneven, tied = [0.5, 0.3, 0.15, 0.05], [0.2, 0.4, 0.4]
    # The uneven row's entropy is 1.142, so eta 0.3 cuts at 0.548 * 0.319 = 0.175, and eta 0.2 at 0.143.
    cases = [
        (uneven, {"epsilon_cutoff": 0.1}, [0, 1, 2]),
        (uneven, {"epsilon_cutoff": 0.2}, [0, 1]),
        (uneven, {"epsilon_cutoff": 0.9}, [0]),
        (uneven, {"epsilon_cutoff": 0.35, "top_k": 2}, [0, 1]),
        (tied, {"epsilon_cutoff": 0.9}, [1, 2]),
        (uneven, {"eta_cutoff": 0.04}, [0, 1, 2, 3]),
        (uneven, {"eta_cutoff": 0.2}, [0, 1, 2]),
        (uneven, {"eta_cutoff": 0.3}, [0, 1]),
        (uneven, {"eta_cutoff": 0.99}, [0]),
    ]
    logits = np.full(SHAPE, -np.inf, np.float32)
    for row, (probabilities, _, _) in zip(logits, cases, strict=False):
        row[: len(probabilities)] = np.log(probabilities)
    state = BARE.init([SamplingParams(**fields) for _, fields, _ in cases], num_rows=BARE_ROWS)
    log_p = np.asarray(BARE_ON[backend].log_distribution(state, logits))
    assert [np.flatnonzero(row > -np.inf).tolist() for row in log_p[: len(cases)]] == [c[2] for c in cases]


@pytest.mark.parametrize(
    ("truncations", "fields"),
    [((), {}), (("top_p",), {"top_p": 0.8}), (("eta_cutoff", "top_k"), {"top_k": 90, "eta_cutoff": 0.02})],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sampler_with_fewer_truncations_draws_the_same_tokens(backend, truncations, fields):
    full = BARE_ON["cpu"]
    lean = js.Sampler(
        full.vocab_size, logits_width=SHAPE[1], penalizers=(), truncations=truncations, backend=backend
    )
    params = [
        SamplingParams(seed=row, temperature=[0, 0.3, 1, 4][row % 4], **(fields if row % 3 else {}))
        for row in range(BARE_ROWS)
    ]
    logits = np.float32(np.random.default_rng(0).gumbel(size=SHAPE).round(1))
    np.testing.assert_array_equal(
        lean.sample(lean.init(params), logits).token_ids, full.sample(full.init(params), logits).token_ids
    )


def test_a_greedy_row_keeps_its_first_top_token_without_top_k():
    lean = js.Sampler(5, penalizers=(), truncations=(), backend="cpu")
    state = lean.init([SamplingParams(temperature=0), SamplingParams()])
    log_p = lean.log_distribution(state, spread([0, 1, 1], (2, 5)))
    np.testing.assert_allclose(log_p[0], [-np.inf, 0, -np.inf, -np.inf, -np.inf])
    np.testing.assert_allclose(log_p[1, :3], oracle.log_softmax(np.array([0, 1, 1])), rtol=1e-6)


def test_only_the_listed_truncations_are_compiled():
    def rules_of(truncations):
        sampler = js.Sampler(9, penalizers=(), truncations=truncations, backend="accelerator")
        state = jax.eval_shape(lambda: sampler.init([], num_rows=1))
        return compiled_rules(sampler.sample, state, np.zeros((1, 9), np.float32)) - {"top_k_top_p"}

    assert rules_of(TRUNCATION_NAMES) == RULES - {"top_k_top_p"}
    assert rules_of(["xtc", "top_n_sigma"]) == {"top_n_sigma", "xtc"}


def test_the_stateless_draw_compiles_only_what_it_is_given():
    def draw(**given):
        return lambda logits: js.sample(jax.random.key(0), logits, backend="accelerator", **given)

    logits = np.zeros(300, np.float32)
    assert compiled_rules(draw(typical_p=1.0), logits) - {"top_k_top_p"} == {"typical_p"}
    # Only a search of the rows holds a loop, and only a `top_k` or a `top_p` needs one.
    assert "while" not in str(jax.make_jaxpr(draw())(logits)).replace("scan", "while")
    assert "while" in str(jax.make_jaxpr(draw(top_k=0))(logits)).replace("scan", "while")


def test_the_stateless_draw_takes_any_truncation_by_its_keyword():
    logits = np.tile(np.log(np.float32([0.5, 0.3, 0.15, 0.05])), (400, 1))

    def drawn(**given):
        return set(js.sample(jax.random.key(0), logits, backend="accelerator", **given).tolist())

    assert drawn(epsilon_cutoff=0.2) == {0, 1}
    assert drawn(epsilon_cutoff=1 - 1e-12) == {0}
    assert drawn(xtc_probability=1) == {2, 3}
    with pytest.raises(TypeError, match="'epsilon_cutof'; did you mean 'epsilon_cutoff'"):
        drawn(epsilon_cutof=0.2)
    with pytest.raises(TypeError, match="did you mean 'vocab_size'"):
        drawn(vocabsize=3)
    with pytest.raises(TypeError, match="does not take repetition_penalty; that needs a Sampler"):
        drawn(repetition_penalty=1.1)


def test_what_was_left_out_is_refused_by_name():
    lean = js.Sampler(9, penalizers=(), truncations=["top_p", "top_k"])
    assert lean.truncations == ("top_k", "top_p")
    lean.check(SamplingParams(top_k=3, min_p=0, xtc_threshold=0.5), 0)
    with pytest.raises(ValueError, match=r"min_p=0.1 needs 'min_p' among the sampler's truncations"):
        lean.check(SamplingParams(min_p=0.1), 0)
    with pytest.raises(ValueError, match=r"xtc_probability=0.5 needs 'xtc'"):
        lean.init([SamplingParams(xtc_probability=0.5)])
    with pytest.raises(ValueError, match="unknown truncation 'topp'; did you mean 'top_p'"):
        js.Sampler(9, truncations=["topp"])
    with pytest.raises(TypeError, match="truncations must be a list of names, got None"):
        js.Sampler(9, truncations=None)


def test_a_state_of_as_many_other_truncations_is_refused():
    first, second = (js.Sampler(9, penalizers=(), truncations=[name]) for name in ("top_p", "min_p"))
    state = jax.eval_shape(lambda: first.init([], num_rows=1))
    with pytest.raises(ValueError, match=r"its truncations must be \('min_p',\), got \('top_p',\)"):
        jax.eval_shape(second.sample, state, np.zeros((1, 9), np.float32))
