import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_sampling as js
from jax_sampling.controllers import Regex, Sample, Splice
from tests.compilations import compilations
from tests.engine.helpers import VOCAB, Answers, StrictModel, drain, params

pytestmark = [pytest.mark.slow, pytest.mark.real_padding]


class CompiledModel(StrictModel):
    """Compiles for each shape, as a real model does."""

    def __init__(self):
        super().__init__()
        self._kernel = jax.jit(lambda logits, token_ids: logits + 0 * token_ids[0])

    def forward(self, cache, token_ids, *rest):
        logits, cache = super().forward(cache, token_ids, *rest)
        return self._kernel(logits, token_ids), cache

    def prepare_duplex_sampling(self, logits, state, rows):
        return logits


@pytest.fixture(scope="module", autouse=True)
def forget_what_other_tests_compiled():
    jax.clear_caches()


def test_the_listener_hears_a_compilation():
    with compilations() as events:
        jax.jit(lambda x: jnp.sin(x))(1.0)
    assert len(events) == 1


PENALTIES = [
    (params(), None),
    (params(frequency_penalty=1, top_k=5, max_tokens=3), None),
    (params(dry_multiplier=1, bad_words=["ab"], top_p=0.5, n=2, max_tokens=5), None),
]
EVERYTHING = [
    *PENALTIES,
    (params(logprobs=3, max_tokens=5), None),
    (params(repetition_penalty=1.2), Regex("[a-z]{2}abc[a-z]+")),
    (params(prompt_logprobs=1, logprobs=0, n=2), Regex("[a-z]+")),
    (params(), Answers(Sample(bias=np.zeros(VOCAB)), Splice([97], backtrack=1))),
    (params(logprobs=1, max_tokens=2), Answers(Sample(temperature=0.5))),
    (params(logprob_token_ids=[97, 5], max_tokens=2), Answers(Sample(), Sample(), Sample(entropy=True))),
]


@pytest.mark.parametrize(
    ("mix", "options"),
    [
        (PENALTIES, {"batch_buckets": [1, 8]}),
        (
            PENALTIES,
            {"batch_buckets": [8], "drafter": js.ModelDrafter(CompiledModel(), use_probabilities=True)},
        ),
        (EVERYTHING, {"batch_buckets": [8]}),
    ],
    ids=["two buckets", "drafts", "every feature"],
)
def test_nothing_compiles_after_warmup(mix, options):
    engine = js.Engine(CompiledModel(), 8, max_prefill_tokens=8, **options)
    engine.warmup(controllers=mix is EVERYTHING, logprobs=mix is EVERYTHING)
    with compilations() as events:
        for size in range(1, 9):
            chosen = [mix[(size * 3 + index) % len(mix)] for index in range(size)]
            prompts = ["a" * (1 + (index * 5 + size) % 19) for index in range(size)]
            engine.generate(prompts, [p for p, _ in chosen], controller=[c for _, c in chosen])
        if mix is EVERYTHING:
            engine.score("a" * 11, ["b", "cd" * 5], logprobs=1)
        engine.add_request("call", "a", params(), duplex=True)
        engine.append("call", "bc", seq=0, final=True)
        drain(engine)
    assert events == []


def on_a_mesh(axis_type):
    return NamedSharding(jax.make_mesh((2,), ("model",), (axis_type,)), PartitionSpec())


@pytest.mark.parametrize(
    "place",
    [
        lambda: jax.devices()[1],
        lambda: on_a_mesh(AxisType.Auto),
        lambda: on_a_mesh(AxisType.Explicit),
    ],
    ids=["a device", "an Auto mesh", "an Explicit mesh"],
)
def test_logits_that_are_committed_compile_nothing_more_and_give_the_same_tokens(place):
    class Placed(StrictModel):
        def forward(self, *arguments):
            logits, cache = super().forward(*arguments)
            return jax.device_put(logits, place()), cache

    def tokens(engine):
        results = engine.generate(
            ["ab"] * 5, [params(max_tokens=2 + index, seed=index) for index in range(5)]
        )
        return [result.outputs[0].token_ids for result in results]

    options = {"batch_buckets": [2], "truncations": (), "penalizers": [js.penalizers.CountPenalties()]}
    engine = js.Engine(Placed(), 2, **options)
    engine.warmup(controllers=False, logprobs=False)
    with compilations() as events:
        drawn = tokens(engine)
    assert events == []
    assert drawn == tokens(js.Engine(StrictModel(), 2, **options))
