"""Controllers, streams, stops, drafts and preemption at once, against each request run alone."""

import random

import pytest

import jax_sampling as js
from jax_sampling.controllers import (
    Chain,
    Controller,
    Fork,
    Regex,
    Release,
    Sample,
    Splice,
    ThinkingBudget,
)
from jax_sampling.engine.outputs.results import stream_of
from tests.engine.drafting.test_speculation import IDS, SCRIPT, nearly
from tests.engine.helpers import (
    ROWS,
    StrictModel,
    added_up,
    assert_nothing_left,
    completions,
    drain,
    params,
)

pytestmark = [pytest.mark.slow, pytest.mark.real_padding]

SAMPLING = params(
    n=2,
    max_tokens=16,
    min_tokens=3,
    logprobs=2,
    stop=["abc", "ee"],
    frequency_penalty=0.3,
    dry_multiplier=0.3,
    dry_sequence_breakers=["c"],
    xtc_probability=0.3,
    typical_p=0.9,
    top_n_sigma=3,
    min_p=0.02,
)


class Erratic(Controller):
    """Gives every kind of answer, as a function of its own state."""

    supports_drafts = True

    def __init__(self, seed):
        self.seed, self.output_ids, self.has_forked = seed, [], False

    def start(self, context):
        self.context = context

    def step(self, last):
        last.apply(self.output_ids)
        rng = random.Random(repr((self.seed, last)))
        self.seed, length = rng.random(), len(self.output_ids)
        forced = rng.choices(IDS, k=rng.randrange(4))
        answers = {
            Splice(tuple(forced), backtrack=rng.randint(0, length)): 3,
            Sample(splices=[Splice(forced, backtrack=rng.randint(0, length + 1), when=IDS[:4])]): 4,
            Sample(bitmask=self.context.forbid(forced)): 20,
            Fork(2): 0 if self.has_forked else 3,
            Release(): 1,
        }
        (answer,) = rng.choices(list(answers), list(answers.values()))
        self.has_forked |= isinstance(answer, Fork)
        return answer


REQUESTS = {
    "erratic": {"controller": Erratic(0)},
    "another": {"controller": Erratic(1)},
    "chain": {"controller": Chain(ThinkingBudget(3, opening="ab", closing="cd"), Regex("([a-d]{2}ggh)+"))},
    "duplex": {"controller": Erratic(2), "duplex": True},
    "free": {},
}


def engine_with_every_rule(max_batch_size, **options):
    return js.Engine(StrictModel(SCRIPT), max_batch_size, batch_buckets=[ROWS], **options)


def add(engine, name, sampling):
    engine.add_request(name, "abcab", sampling, **REQUESTS[name])
    if name == "duplex":
        engine.append(name, "ha", seq=0, final=True)


@pytest.mark.parametrize("use_probabilities", [False, True])
def test_streams_in_a_crowded_drafting_engine_add_up_to_the_outputs_of_lone_requests(use_probabilities):
    drafter = js.ModelDrafter(nearly(SCRIPT), use_probabilities=use_probabilities)
    sampling = SAMPLING.replace(logprobs=None) if use_probabilities else SAMPLING  # Fewer compilations.
    alone = engine_with_every_rule(4, drafter=drafter if use_probabilities else None)
    crowded, expected = engine_with_every_rule(3, drafter=drafter, max_prefill_tokens=8), {}
    for name in REQUESTS:
        add(alone, name, sampling.replace(output_kind="final_only"))
        expected[name] = sorted(completions(drain(alone)), key=stream_of)
        add(crowded, name, sampling.replace(output_kind="delta"))

    rng, outputs = random.Random(0), []
    while crowded.has_work():
        outputs += (news := crowded.step())
        # A request with news is running. Which others are depends on the controllers' threads.
        if news and rng.random() < 0.15:
            crowded.preempt(rng.choice(news).request_id)

    assert {name: added_up(completions(outputs, name)) for name in REQUESTS} == expected
    deltas = completions(outputs)
    assert {delta.finish_reason for delta in deltas} == {None, "stop", "length"}
    assert any(delta.branch for delta in deltas) and any(delta.retracted_chars for delta in deltas)
    assert crowded.statistics.accepted_tokens and crowded.statistics.preemptions
    assert_nothing_left(crowded)
