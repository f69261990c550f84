import copy
import dataclasses
import math
import pickle

import numpy as np
import pytest

from jax_sampling._util import checks
from jax_sampling.params import FIELD_NAMES, SamplingParams
from tests.controllers.loop import PieceTokenizer

REAL_FIELDS = [field.name for field in dataclasses.fields(SamplingParams) if field.type is float]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("n", 0, "n must be an integer of at least 1, got 0"),
        ("seed", 2**63, "seed must be an integer in [-9223372036854775808, 9223372036854775807], got 922"),
        ("seed", -(2**63) - 1, "seed must be an integer in"),
        ("temperature", -0.1, "temperature must be a number in [0, inf), got -0.1"),
        ("temperature", 10**400, "temperature must be a number in [0, inf)"),
        ("top_p", 0, "top_p must be a number in (0, 1], got 0"),
        ("top_p", 1.01, "got 1.01"),
        ("min_p", 2, "min_p must be a number in [0, 1], got 2"),
        ("top_k", -2, "top_k must be an integer of at least -1, got -2"),
        ("repetition_penalty", 0, "repetition_penalty must be a number in (0, inf), got 0"),
        ("frequency_penalty", 2.5, "frequency_penalty must be a number in [-2, 2], got 2.5"),
        ("presence_penalty", -3, "presence_penalty must be a number in [-2, 2], got -3"),
        ("max_tokens", -1, "max_tokens must be an integer of at least 0, got -1"),
        ("stop", ["a", ""], "each of stop must hold at least one character"),
        ("stop_token_ids", [-1], "each id in stop_token_ids must be an integer of at least 0, got -1"),
        ("allowed_token_ids", [], "allowed_token_ids must be None or hold at least one id"),
        ("bad_token_sequences", [[]], "each of bad_token_sequences must hold at least one token id"),
        ("logit_bias", {1: math.inf}, "logit_bias[1]"),
        ("logit_bias", {1: math.nan}, "logit_bias[1]"),
        ("output_kind", "all", "output_kind must be one of cumulative, delta, final_only, got 'all'"),
    ],
)
def test_a_bad_value_is_refused_with_its_range(name, value, message):
    with pytest.raises(ValueError) as refusal:
        SamplingParams(**{name: value})
    assert message in str(refusal.value)


@pytest.mark.parametrize("name", REAL_FIELDS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_no_number_may_be_nan_or_infinite(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, object()) for name in FIELD_NAMES),
        *[("top_k", 1.0), ("top_k", True), ("temperature", "1"), ("temperature", None), ("ignore_eos", 1)],
        *[("stop", [1]), ("stop_token_ids", 2), ("stop_token_ids", [True]), ("bad_token_sequences", [1, 2])],
    ],
)
def test_a_wrong_type_is_refused_by_name(name, value):
    with pytest.raises(TypeError, match=name):
        SamplingParams(**{name: value})


def test_min_tokens_cannot_pass_max_tokens_even_by_replace():
    with pytest.raises(ValueError, match=r"min_tokens must be at most max_tokens \(2\), got 3"):
        SamplingParams(min_tokens=3).replace(max_tokens=2)


def test_numpy_values_become_plain_ones():
    params = SamplingParams(
        temperature=np.float32(0.5), seed=np.int64(-1), ignore_eos=np.True_, stop_token_ids=np.array([1, 2])
    )
    assert repr(params) == "SamplingParams(seed=-1, temperature=0.5, stop_token_ids=(1, 2), ignore_eos=True)"


def test_params_keep_no_hold_on_the_callers_lists_and_can_be_copied():
    stop, bias = ["a"], {1: 2.0}
    params = SamplingParams(stop=stop, logit_bias=bias)
    stop.append("b")
    bias.clear()
    assert (params.stop, params.logit_bias) == (("a",), {1: 2.0})
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params


def test_for_sampler_drops_the_hosts_fields_alone():
    kept = {"seed": 3, "top_k": 5, "logprobs": 2, "max_tokens": 9, "stop_token_ids": (4,)}
    host = {"n": 4, "stop": "a", "prompt_logprobs": 1, "output_kind": "delta", "skip_special_tokens": False}
    assert SamplingParams(**kept, **host, include_stop_str_in_output=True).for_sampler().changed() == kept


@pytest.mark.parametrize("word", ["cat", " cat"])
def test_a_banned_word_is_banned_with_and_without_a_space(word):
    tokenizer = PieceTokenizer(["x", "y", " ", "c", "at", "z", "w", " cat"])
    params = SamplingParams(bad_words=[word], bad_token_sequences=[[1], [7]]).for_sampler(tokenizer)
    assert params.changed() == {"bad_token_sequences": ((1,), (7,), (3, 4))}


def test_breakers_become_every_token_that_holds_one():
    tokenizer = PieceTokenizer(["a", "\n", ".\n\n", "b:", "c"])
    params = SamplingParams(dry_sequence_breakers=["\n", ":"], dry_sequence_breaker_ids=[4])
    assert params.for_sampler(tokenizer).changed() == {"dry_sequence_breaker_ids": (1, 2, 3, 4)}
    with pytest.raises(ValueError, match="dry_sequence_breakers must lie within some token, got 'ac'"):
        SamplingParams(dry_sequence_breakers="ac").for_sampler(tokenizer)


@pytest.mark.parametrize("name", ["bad_words", "dry_sequence_breakers"])
def test_text_needs_a_tokenizer(name):
    with pytest.raises(ValueError, match=rf"{name} is text.*for_sampler\(tokenizer\)"):
        SamplingParams(**{name: ["a"]}).for_sampler()


def test_replace_checks_only_what_changes(monkeypatch):
    params = SamplingParams(logit_bias=dict.fromkeys(range(1024), 1.0), top_p=0.5, extra_args={"a": 1})
    checked, real = [], checks.real
    monkeypatch.setattr(checks, "real", lambda name, *rest, **more: checked.append(name) or real(name, *rest))
    child = params.replace(temperature=np.float32(2), stop="a")
    assert checked == ["temperature"]
    assert child == dataclasses.replace(params, temperature=2.0, stop=("a",))
    child.logit_bias.clear()
    child.extra_args.clear()
    assert (len(params.logit_bias), params.extra_args, params.temperature) == (1024, {"a": 1}, 1)


def test_replace_refuses_what_the_constructor_does():
    with pytest.raises(ValueError, match="top_p must be"):
        SamplingParams().replace(top_p=0)
    with pytest.raises(TypeError, match="'top_kk'; did you mean 'top_k'"):
        SamplingParams().replace(top_kk=1)

    class Cool(SamplingParams):
        def __post_init__(self):
            if self.temperature > 1:
                raise ValueError("too hot")

    with pytest.raises(ValueError, match="too hot"):
        Cool().replace(temperature=2)


def test_a_huge_bad_word_is_refused_before_it_is_tokenized():
    tokenizer = PieceTokenizer(["a"])
    tokenizer.encode = pytest.fail
    with pytest.raises(ValueError, match="bad_words must be at most 1048576 characters, got 2000000"):
        SamplingParams(bad_words=["a", "a" * 2_000_000]).for_sampler(tokenizer)
