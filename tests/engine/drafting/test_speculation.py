import collections

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

import jax_sampling as js
from examples.scripted_model import ScriptedModel
from jax_sampling.controllers import Regex, ThinkingBudget
from jax_sampling.engine import Drafter, Drafts
from tests.engine.helpers import (
    EVERY_PENALIZER_OPTIONS,
    VOCAB,
    Answers,
    StrictModel,
    completions,
    drain,
    endless,
    engine_for,
    favouring,
    make_engine,
    only,
    params,
    saying,
    steps,
)

pytestmark = pytest.mark.slow

IDS = range(97, 105)
SCRIPT = endless(IDS)
EVERY_PENALIZER = params(
    n=3,
    max_tokens=30,
    min_tokens=6,
    logprobs=2,
    temperature=0.9,
    top_k=6,
    top_p=0.97,
    frequency_penalty=0.1,
    presence_penalty=0.2,
    repetition_penalty=1.1,
    dry_multiplier=0.3,
    no_repeat_ngram_size=5,
    logit_bias={98: 1.0, 104: -2.0},
    allowed_token_ids=list(IDS),
    bad_token_sequences=[[97, 97]],
    stop="fed",
    stop_token_ids=[104],
)


def nearly(script):
    """A draft model that is often right, as long as its cache is."""
    noise = endless(IDS, scale=0.5)
    return StrictModel(lambda history: script(history) + noise(history[::-1].copy()))


class Always(Drafter):
    def __init__(self, *token_ids):
        self.token_ids = token_ids

    def propose(self, rows, sampler, state):
        return Drafts({row.row_idx: self.token_ids for row in rows})


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([1, 2, 3, 9, 2, 3, 8, 1, 2, 3], [9, 2, 3]),
        ([2, 3, 9, 2, 3, 8, 2, 3], [8, 2, 3]),
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1, 2, 3, 4, 2], []),
        ([256, 512, 0, 7, 1, 2], []),
        ([1], []),
    ],
    ids=["longest", "latest", "repeating", "too short", "bytes across tokens", "one token"],
)
def test_ngram_lookup(token_ids, expected):
    assert js.NgramDrafter().look_up(token_ids, 3) == expected


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_drafts_change_no_token_text_or_logprob(kind):
    prompts = ["abcabdabcabd", "h" * 21, "abab", "cdcd"]
    controllers = [
        None,
        Regex("[a-g]{9}abcabc[a-g]{5,}"),
        Answers(),
        ThinkingBudget(4, opening=[100], closing=[103]),
    ]
    drafter = js.NgramDrafter(4, min_ngram=1) if kind == "ngram" else js.ModelDrafter(nearly(SCRIPT))
    plain = make_engine(SCRIPT, **EVERY_PENALIZER_OPTIONS)
    drafting = make_engine(SCRIPT, drafter=drafter, max_prefill_tokens=8, **EVERY_PENALIZER_OPTIONS)
    expected = completions(plain.generate(prompts, EVERY_PENALIZER, controller=controllers))
    got = completions(drafting.generate(prompts, EVERY_PENALIZER, controller=controllers))
    assert got == expected
    assert len({output.finish_reason for output in got}) == 2
    assert plain.statistics.acceptance_rate is None
    assert (0.02 if kind == "ngram" else 0.3) < drafting.statistics.acceptance_rate < 1


@pytest.mark.parametrize("use_probabilities", [False, True])
def test_a_perfect_draft_model_is_always_accepted_through_a_preemption(use_probabilities):
    model, draft_model = StrictModel(SCRIPT), StrictModel(SCRIPT)
    engine = engine_for(model, 4, drafter=js.ModelDrafter(draft_model, use_probabilities=use_probabilities))
    engine.add_request("a", "x" * 40, params(n=2, max_tokens=20, frequency_penalty=1))
    outputs = steps(engine, 3)
    engine.preempt("a")
    outputs += drain(engine)
    assert [len(c.token_ids) for c in completions(outputs) if c.index == 0] == [5, 10, 15, 20]
    assert (engine.statistics.drafted_tokens, engine.statistics.acceptance_rate) == (32, 1)
    assert draft_model.tokens_run < 2 * 40 + 2 * 20


def test_a_run_of_drafts_ends_at_its_first_stop():
    engine = make_engine(saying(7, 2, 8, 9, 6), drafter=Always(7, 2, 8, 9), **EVERY_PENALIZER_OPTIONS)
    engine.add_request("a", "x", params(stop_token_ids=[2], max_tokens=4, logprobs=0))
    output = only(engine.step())
    assert (output.token_ids, len(output.logprobs), output.finish_reason) == ([7, 2], 2, "stop")


def test_a_thinking_budget_holds_under_drafts():
    engine = make_engine(lambda _: favouring(5), drafter=Always(5, 5, 5))
    engine.add_request(
        "a", [8], params(output_kind="delta"), controller=ThinkingBudget(3, opening=[8], closing=[9])
    )
    runs = [output.token_ids for output in completions(drain(engine))]
    assert [token_id for run in runs for token_id in run] == [5, 5, 5, 9, 5, 5, 5, 5]
    assert runs[0] == [5, 5, 5]


def test_duplex_rows_and_controllers_that_cannot_preview_take_no_drafts():
    engine = make_engine(lambda _: favouring(5), drafter=Always(5, 5, 5, 5))
    sampling = params(output_kind="delta", max_tokens=10)
    engine.add_request("controlled", "a", sampling, controller=Answers())
    engine.add_request("duplex", "a", sampling, duplex=True)
    engine.add_request("free", "a", sampling)
    outputs = drain(engine)
    lengths = {
        name: {len(c.token_ids) for c in completions(outputs, name)}
        for name in ("controlled", "duplex", "free")
    }
    assert lengths == {"controlled": {1}, "duplex": {1}, "free": {5}}


@pytest.mark.parametrize("rejection", ["token", "block"])
@pytest.mark.parametrize("pattern", [None, "[ab][abc]+"], ids=["free", "grammar"])
def test_rejection_sampling_draws_pairs_from_the_target(pattern, rejection):
    target = {120: [0.1, 0.5, 0.4], 97: [0.7, 0.2, 0.1], 98: [0.2, 0.2, 0.6], 99: [0.3, 0.4, 0.3]}

    def logits(probabilities):
        return np.r_[[-np.inf] * 97, np.log(probabilities), [-np.inf] * (VOCAB - 100)]

    draft_model = ScriptedModel(lambda _: logits([0.4, 0.1, 0.5]))
    drafter = js.ModelDrafter(draft_model, use_probabilities=True, rejection=rejection)
    engine = engine_for(ScriptedModel(lambda history: logits(target[history[-1]])), 8, drafter=drafter)
    sampling = params(n=600, max_tokens=3, frequency_penalty=0.7)
    (result,) = engine.generate("x", sampling, controller=pattern and Regex(pattern))
    counts = collections.Counter(tuple(output.token_ids[:2]) for output in result.outputs)

    firsts = np.array(target[120][: 2 if pattern else 3])
    expected = {
        (97 + first, 97 + second): 600 * firsts[first] / firsts.sum() * probability
        for first in range(len(firsts))
        for second, probability in enumerate(
            softmax(np.log(target[97 + first]) - 0.7 * (np.arange(3) == first))
        )
    }
    assert set(counts) == set(expected)
    assert chisquare([counts[pair] for pair in expected], list(expected.values())).pvalue > 1e-3
    assert 0.1 < engine.statistics.acceptance_rate < 0.9


def test_block_verification_accepts_more_drafts():
    """Of two drafts, 10/9 are accepted one by one, and 11/9 as a block."""

    def model(*probabilities):
        return ScriptedModel(lambda _: np.r_[[-np.inf] * 97, np.log(probabilities), [-np.inf] * (VOCAB - 99)])

    for options, expected in (({"use_probabilities": True}, 10 / 9), ({"rejection": "block"}, 11 / 9)):
        engine = engine_for(
            model(1 / 3, 2 / 3), 8, drafter=js.ModelDrafter(model(2 / 3, 1 / 3), 2, **options)
        )
        engine.generate("x", params(n=24, max_tokens=300))
        assert 2 * engine.statistics.acceptance_rate == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("options", [{"use_probabilities": True}, {"rejection": "block"}], ids=str)
def test_under_rejection_sampling_a_seed_gives_the_same_tokens_in_any_batch(options):
    drafter, sampling = js.ModelDrafter(nearly(SCRIPT), **options), params(max_tokens=20)
    engine = make_engine(SCRIPT, drafter=drafter, max_prefill_tokens=4)
    together = engine.generate(["abc" * 5, "d", "ef"], [sampling, sampling.replace(n=4), sampling])
    assert only(engine.generate("ef", sampling)) == only(together[2:])


def test_a_draft_model_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="rejection must be one of token, block, got 'Block'"):
        js.ModelDrafter(StrictModel(), rejection="Block")
    drafter = js.NgramDrafter()
    drafter.rejection = "blok"
    with pytest.raises(ValueError, match="rejection must be one of token, block, got 'blok'"):
        js.Engine(StrictModel(), drafter=drafter)
    with pytest.raises(ValueError, match="vocab_size must be the model's, 257, got 2"):
        make_engine(drafter=js.ModelDrafter(ScriptedModel(token_bytes=[b"a", b"b"])))
    with pytest.raises(ValueError, match="same tokens"):
        make_engine(drafter=js.ModelDrafter(StrictModel(pieces=[b"other"])))
    with pytest.raises(ValueError, match="max_length must be at most the draft model's, 16, got 512"):
        make_engine(drafter=js.ModelDrafter(StrictModel(max_length=16)))
