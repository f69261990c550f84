import numpy as np
import pytest

from examples.image_model import ImageModel
from tests.engine.helpers import (
    OverlappingModel,
    StrictModel,
    completions,
    drain,
    endless,
    engine_for,
    make_engine,
    params,
)

OPENING = [97 + position % 23 for position in range(307)]
PROMPTS = [OPENING + [65 + index] * 10 for index in range(8)]
BRIEF = params(max_tokens=2)


def alone(prompts, script=None, sampling=BRIEF):
    return completions(make_engine(script, share_prefixes=False).generate(prompts, sampling))


@pytest.mark.parametrize("kind", [StrictModel, OverlappingModel])
@pytest.mark.parametrize("max_batch_size", [1, 3, 8])
def test_prompts_that_arrive_together_compute_their_opening_once(kind, max_batch_size):
    model = kind()
    engine = engine_for(model, max_batch_size)
    assert completions(engine.generate(PROMPTS, BRIEF)) == alone(PROMPTS)
    statistics = engine.statistics
    assert (statistics.prompt_tokens_computed, statistics.prompt_tokens_reused) == (317 + 7 * 10, 7 * 307)
    assert model.tokens_run == 387 + 8


def test_sharing_can_be_turned_off():
    engine = make_engine(share_prefixes=False)
    engine.generate(PROMPTS, BRIEF)
    assert engine.statistics.prompt_tokens_computed == 8 * 317


def test_a_next_turn_uses_the_last_one_even_after_other_requests():
    engine = make_engine()
    (first,) = completions(engine.generate([OPENING], BRIEF))
    for other in ("x" * 30, "y" * 30, "z"):
        engine.generate(other, BRIEF)
    turn, before = OPENING + first.token_ids + [66] * 5, engine.statistics.prompt_tokens_computed
    assert completions(engine.generate([turn], BRIEF)) == alone([turn])
    assert engine.statistics.prompt_tokens_computed - before == 1 + 5


class Unversioned(StrictModel):
    weights_version = None


@pytest.mark.parametrize("change", ["reload", "version", "in place"])
def test_nothing_is_shared_across_weights(change):
    model, other = Unversioned() if change == "in place" else StrictModel(), endless(range(48, 58))
    engine = engine_for(model)
    engine.generate(PROMPTS[:1], BRIEF)
    if change == "reload":
        engine.reload(StrictModel(model.script))
    else:
        model.script = other
    engine.generate(PROMPTS[:1], BRIEF)
    assert (engine.statistics.prompt_tokens_computed, engine.statistics.prompt_tokens_reused) == (2 * 317, 0)


@pytest.mark.parametrize(("share", "reused"), [(None, 307), (True, 2 * 307), (False, 0)])
def test_a_model_with_no_version_shares_only_among_requests_that_arrive_together(share, reused):
    engine = engine_for(Unversioned(), share_prefixes=share)
    engine.add_request("idle", "x", BRIEF, duplex=True)
    engine.generate(PROMPTS[:2], BRIEF)
    engine.generate(PROMPTS[2:3], BRIEF)
    assert engine.statistics.prompt_tokens_reused == reused


@pytest.mark.parametrize("version", [np.zeros(2), [1], lambda self: 1], ids=["array", "list", "method"])
def test_a_version_that_cannot_show_a_change_is_not_trusted(version):
    with pytest.warns(UserWarning, match="weights_version is not used"):
        engine = engine_for(type("Versioned", (StrictModel,), {"weights_version": version})())
    for prompt in PROMPTS[:2]:
        engine.generate([prompt], BRIEF)
    assert engine.statistics.prompt_tokens_reused == 0


def test_warmup_spoils_no_prefix_of_a_model_that_copies_whole_slots():
    class WholeSlots(StrictModel):
        def copy_prefix(self, cache, source, target, length):
            cache[target] = cache[source]
            return cache

    engine, prompts = engine_for(WholeSlots(), 2), [[120] * 30, OPENING]
    expected = completions(engine.generate(prompts, BRIEF))
    engine.warmup(controllers=False, logprobs=False)
    assert completions(engine.generate(prompts, BRIEF)) == expected


@pytest.mark.parametrize("max_batch_size", [1, 4])
def test_nothing_is_shared_across_payloads(max_batch_size):
    engine = engine_for(ImageModel(), max_batch_size)
    for index, payload in enumerate([None, {0: "c"}, {0: "d"}, None]):
        engine.add_request(str(index), PROMPTS[0], BRIEF, payload=payload)
    drain(engine)
    assert engine.statistics.prompt_tokens_reused == (316 if max_batch_size == 4 else 0)


def test_a_prompt_whose_logprobs_are_wanted_is_computed_whole_and_serves_others():
    engine, scoring = make_engine(), BRIEF.replace(prompt_logprobs=0)
    results = engine.generate(PROMPTS[:3], [scoring, scoring, BRIEF])
    (expected,) = make_engine().generate(PROMPTS[1:2], scoring)
    assert results[1].prompt_logprobs == expected.prompt_logprobs
    assert engine.statistics.prompt_tokens_computed == 2 * 317 + 10
