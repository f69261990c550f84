from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jax_sampling as js
from examples.integrations.sglang_jax import Step, make_sampler, sample
from tests.examples.integrations.requests import sglang_batch, sglang_request
from tests.examples.integrations.rows import (
    COPIES,
    FIRST,
    FOURTH,
    SECOND,
    THIRD,
    WIDTH,
    bitmask,
    drawn,
    logits,
)

pytestmark = [pytest.mark.slow, pytest.mark.real_padding]

TOP_K_OFF = 2**30


class Metadata(NamedTuple):
    temperatures: Any
    top_ks: Any
    top_ps: Any
    min_ps: Any
    linear_penalty: Any
    do_penalties: bool = False
    sampling_seeds: Any = None


@pytest.fixture
def mesh():
    mesh = jax.make_mesh((2, 2), ("data", "tensor"), (AxisType.Explicit,) * 2, devices=jax.devices()[:4])
    with jax.set_mesh(mesh):
        yield mesh


def sharded(values):
    return jax.device_put(values, PartitionSpec("data", "tensor"))


def test_sample_reads_the_metadata(mesh):
    # In turn: greedy, nothing, top-p, min-p.
    rows = 4 * COPIES
    penalty = np.zeros((rows, WIDTH), np.float32)
    penalty[:, FIRST] = -50
    metadata = Metadata(
        temperatures=np.ones((rows, 1), np.float32),
        top_ks=np.tile(np.int32([1, TOP_K_OFF, TOP_K_OFF, TOP_K_OFF]), COPIES),
        top_ps=np.tile(np.float32([1, 1, 0.6, 1]), COPIES),
        min_ps=np.tile(np.float32([0, 0, 0, 0.4]), COPIES),
        linear_penalty=penalty,
    )

    def kept(metadata, allowed, apply_vocab_mask):
        token_ids = sample(
            jax.random.key(0), sharded(logits(rows)), metadata, bitmask(rows, allowed), apply_vocab_mask
        )
        return list(map(drawn, np.asarray(token_ids).reshape(COPIES, 4).T))

    assert kept(metadata, [], False) == [
        {FIRST},
        {FIRST, SECOND, THIRD, FOURTH},
        {FIRST, SECOND},
        {FIRST, SECOND, THIRD},
    ]
    assert kept(metadata, [SECOND, FOURTH], True) == [{SECOND}, {SECOND, FOURTH}, {SECOND}, {SECOND}]
    assert kept(metadata, [], True) == [{0}] * 4
    assert kept(metadata._replace(do_penalties=True), [], False)[0] == {SECOND}
    with pytest.raises(ValueError, match="sampling_seeds must be None"):
        kept(metadata._replace(sampling_seeds=np.zeros(rows, np.int32)), [], False)


def test_requests_keep_their_penalties_through_chunks_and_retractions(mesh):
    penalizers = [js.penalizers.LogitBias(), js.penalizers.MinTokens(), js.penalizers.CountPenalties()]
    pool = js.SlotPool(make_sampler(mesh, WIDTH, penalizers=penalizers), 4)

    def step(slots, reqs, **fields):
        output = SimpleNamespace(next_token_logits=sharded(logits(4)))
        return Step.of(sglang_batch(reqs, **fields), slots).draw(pool, output).tolist()

    biased = sglang_request(logit_bias={str(FOURTH): 5.0})
    repeating = sglang_request([FIRST], repetition_penalty=9.0)  # The prompt does not count.
    long = sglang_request(min_new_tokens=1, stop_token_ids={FIRST})
    retracted = sglang_request(output_ids=[FIRST, SECOND], presence_penalty=2.0)
    assert step([3, 0, 1, -1], [biased, repeating, long], chunked_req=long) == [FOURTH, FIRST, -1, -1]
    reqs = [long, retracted, repeating]
    assert step([2, 3, 0, -1], reqs, decoding_reqs=[repeating]) == [SECOND, THIRD, SECOND, -1]
    assert step([2, 3, 0, -1], reqs, is_extend=False) == [FIRST, FOURTH, THIRD, -1]


def test_logprobs_follow_the_mask_and_the_temperature(mesh):
    pool = js.SlotPool(make_sampler(mesh, WIDTH, penalizers=[]), 2)
    reqs = [sglang_request(), sglang_request(temperature=0.5)]
    vars(reqs[0]).update(top_logprobs_num=5, token_ids_logprob=None)
    vars(reqs[1]).update(top_logprobs_num=1, token_ids_logprob=[FOURTH])
    output = SimpleNamespace(next_token_logits=sharded(logits(2)))
    step = Step.of(sglang_batch(reqs, return_logprob=True), [0, 1])

    assert step.draw(pool, output, bitmask(2, [SECOND, FOURTH])).tolist() == [SECOND, SECOND]
    assert np.exp(output.next_token_logprobs) == pytest.approx([0.75, 0.9])
    assert output.next_token_top_logprobs_idx == [[SECOND, FOURTH], [SECOND]]
    assert np.exp(output.next_token_top_logprobs_val[0]) == pytest.approx([0.75, 0.25])
    assert output.next_token_token_ids_logprobs_idx == [[], [FOURTH]]
    assert np.exp(output.next_token_token_ids_logprobs_val[1]) == pytest.approx([0.1])


def test_a_vocabulary_that_does_not_divide_stays_whole(mesh):
    pool = js.SlotPool(make_sampler(mesh, WIDTH - 1, None, penalizers=[]), 5)
    output = SimpleNamespace(next_token_logits=logits(1)[:, :-1])
    assert Step.of(sglang_batch([sglang_request()]), [4]).draw(pool, output).tolist() == [FIRST]
