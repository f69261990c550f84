"""Random arrivals, aborts and preemptions, with every feature in the same batch."""

import functools
import random

import pytest

import jax_sampling as js
from jax_sampling.controllers import Fork, Regex, Sample, Splice
from tests.engine.helpers import (
    EOS,
    EVERY_PENALIZER_OPTIONS,
    Answers,
    OverlappingModel,
    StrictModel,
    added_up,
    assert_nothing_left,
    completions,
    drain,
    endless,
    engine_for,
    make_engine,
)

pytestmark = pytest.mark.slow

SCRIPT = endless([97, 98, 99, 100, EOS], scale=1.0)
OPENINGS = [b"", b"abcd" * 5, b"abcd" * 4 + b"d" * 20]
CONTROLLERS = [
    *[None] * 4,
    Regex("a[a-d]{3}cdcd[a-d]+"),
    Answers(Sample(), Splice([97] * 3), Splice(), Sample(splices=[Splice([98], backtrack=3)])),
    Answers(Sample(), Fork(3), Sample(), Splice(backtrack=2), Fork(2)),
]


def random_request(rng, controllers):
    max_tokens = rng.choice([0, 1, 5, 12, 20])
    sampling = js.SamplingParams(
        n=rng.choice([1, 1, 2, 5]),
        seed=rng.randrange(2**32),
        temperature=rng.choice([0, 0.7, 1.0]),
        top_k=rng.choice([0, 3]),
        frequency_penalty=rng.choice([0, 0.4]),
        repetition_penalty=rng.choice([1, 1.2]),
        dry_multiplier=rng.choice([0, 0.5]),
        max_tokens=max_tokens,
        min_tokens=rng.randint(0, max_tokens),
        stop=rng.choice([(), ("abc", "dd")]),
        logprobs=1,
        output_kind="delta",
    )
    own = [rng.randint(97, 100) for _ in range(rng.choice([1, 4, 25]))]
    return [*rng.choice(OPENINGS), *own], sampling, rng.choice(controllers)


@functools.cache
def solo_engine():
    return make_engine(SCRIPT, 1, share_prefixes=False, **EVERY_PENALIZER_OPTIONS)


@pytest.mark.parametrize(
    ("seed", "max_batch_size", "controllers", "options"),
    [
        (0, 2, [None], {"batch_buckets": [1, 8]}),
        (1, 8, [None], {"batch_buckets": [1, 8]}),
        (2, 1, CONTROLLERS, {}),
        (3, 3, CONTROLLERS, {}),
        (4, 2, CONTROLLERS, {"drafter": js.NgramDrafter(min_ngram=1)}),
        (5, 7, CONTROLLERS, {"drafter": js.ModelDrafter(StrictModel(SCRIPT))}),
        (6, 8, [None], {"overlap": True, "batch_buckets": [1, 8]}),
        (7, 1, CONTROLLERS, {"overlap": True}),
        (8, 3, CONTROLLERS, {"overlap": True}),
        (9, 8, CONTROLLERS, {"overlap": True}),
    ],
)
def test_each_request_gives_what_it_gives_alone(seed, max_batch_size, controllers, options):
    rng = random.Random(seed)
    options = EVERY_PENALIZER_OPTIONS | options
    model = OverlappingModel(SCRIPT) if "overlap" in options else StrictModel(SCRIPT)
    engine = engine_for(model, max_batch_size, max_prefill_tokens=rng.choice([3, 16]), **options)
    requests, aborted, outputs = {}, set(), []
    for _ in range(120):
        action, live = rng.random(), list(engine.request_ids)
        if action < 0.2:
            name = str(len(requests))
            prompt, sampling, controller = requests[name] = random_request(rng, controllers)
            engine.add_request(name, prompt, sampling, controller=controller)
        elif action < 0.24 and live:
            aborted.add(name := rng.choice(live))
            engine.abort(name)
        elif action < 0.4 and live:
            engine.preempt(rng.choice(live[:3]))
        else:
            outputs += engine.step()
    outputs += drain(engine)

    assert_nothing_left(engine)
    assert sorted(output.request_id for output in outputs if output.finished) == sorted(requests)
    assert engine.statistics.num_finished_requests == len(requests) > 10
    assert engine.statistics.preemptions > 0
    assert "overlap" not in options or model.calls_ahead > 30
    for name, (prompt, sampling, controller) in requests.items():
        (alone,) = solo_engine().generate([prompt], sampling, controller=controller)
        got = added_up(completions(outputs, name))
        if name not in aborted:
            assert got == alone.outputs
            continue
        assert {output.index for output in got} == set(range(sampling.n))
        for output in got:
            if output.finish_reason != "abort":
                assert output in alone.outputs
            elif not isinstance(controller, Answers):
                assert output.token_ids == alone.outputs[output.index].token_ids[: len(output.token_ids)]
