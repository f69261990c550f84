from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jax_sampling as js
from examples.integrations.tpu_inference import check, continue_decode, follow, make_pool, sample, verify
from tests.examples.integrations.requests import vllm_request
from tests.examples.integrations.rows import COPIES, FIRST, FOURTH, SECOND, THIRD, WIDTH, drawn, logits

pytestmark = [pytest.mark.slow, pytest.mark.real_padding]

# The penalizers that are left out only add to the time to compile.
OPTIONS = {"penalizers": [js.penalizers.CountPenalties()]}


class Metadata(NamedTuple):
    temperature: np.ndarray
    top_k: np.ndarray
    top_p: np.ndarray
    do_sampling = True


@pytest.fixture
def mesh():
    return Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))


def test_sample_with_padding_between_live_rows(mesh):
    # In turn: greedy, padding, top-k, top-p.
    settings = np.array([[-1, -1, 1, 1], [0, 0, 2, 0], [1, 1, 1, 0.8]], np.float32)
    temperature, top_k, top_p = np.tile(settings, COPIES)
    values = logits(4 * COPIES)
    values[1::4] = np.nan
    metadata = Metadata(temperature, top_k.astype(np.int32), top_p)
    token_ids, raw = sample(jax.random.key(0), mesh, values, metadata)

    assert token_ids.is_fully_replicated
    kinds = np.asarray(token_ids).reshape(COPIES, 4).T
    assert list(map(drawn, kinds)) == [{FIRST}, {0}, {FIRST, SECOND}, {FIRST, SECOND, THIRD}]
    np.testing.assert_array_equal(raw, values)


def test_penalties_follow_a_request_from_row_to_row(mesh):
    pool = make_pool(mesh, 2, WIDTH, **OPTIONS)
    a, b = vllm_request("a", frequency_penalty=2), vllm_request("b", [FIRST], repetition_penalty=9)
    schedule = [[None, b, a, None], [None, None, None, a], [b, None, None, None], [None, b, a, None]]
    steps = [pool.step(logits(4), follow(pool, requests)).token_ids.tolist() for requests in schedule]
    assert steps == [
        [-1, SECOND, FIRST, -1],
        [-1, -1, -1, SECOND],
        [THIRD, -1, -1, -1],
        [-1, FOURTH, THIRD, -1],
    ]
    assert pool.slots_of(["a", "b"]).tolist() == [1, 0]  # Each is on the rank of its row.


def test_a_preempted_request_goes_on_as_if_it_had_not_been(mesh):
    pool, flat = make_pool(mesh, 2, WIDTH, **OPTIONS), np.zeros((4, WIDTH), np.float32)

    def generate(request_id, row, count, output_ids=(), gone_ids=()):
        request = vllm_request(request_id, output_ids=output_ids, temperature=1, seed=7, frequency_penalty=1)
        request_ids = follow(pool, [request if each == row else None for each in range(4)], gone_ids)
        return [pool.step(flat, request_ids).token_ids.tolist()[row] for _ in range(count)]

    expected = generate("alone", 0, 12)
    before = generate("preempted", 3, 5)
    assert before + generate("preempted", 1, 7, before, ["alone", "preempted", "unknown"]) == expected


def test_the_verifier_takes_and_gives_each_ranks_flat_part(mesh):
    pool = make_pool(mesh, 6, WIDTH, **OPTIONS)
    # The penalty makes each go through its tokens in order.
    a, b, c, failing = (vllm_request(name, presence_penalty=2) for name in ("a", "b", "c", "failing"))
    slots = pool.slots_of(follow(pool, [a, b, None, c, failing, None]))
    drafts = np.int32([FIRST, SECOND, FIRST, FOURTH, THIRD, 0, 0, 0] + [FIRST] + [0] * 7)
    values = logits(16)
    values[10] = np.nan
    flat, output = pool.run(verify, pool, slots, values, drafts, np.int32([2, 3, 0, 0, 1, 0]), 3, 0)
    assert flat.reshape(2, 11).tolist() == [
        [FIRST, SECOND, FIRST, SECOND, -1, -1, -1, -1, THIRD, -1, -1],
        [FIRST, -1, -1, -1, -1, -1, -1, -1, FIRST, -1, -1],
    ]
    assert output.status[4].tolist() == [js.Status.OK, js.Status.NON_FINITE] + [js.Status.EMPTY] * 2
    assert np.exp(output.logprobs[0, :3]) == pytest.approx([0.4, 0.3, 0.2])
    assert pool.snapshot().output_lengths.tolist() == [3, 2, 0, 1, 1, 0]


def recording_model(inputs, fed, token_ids, step):
    return inputs, fed.at[step].set(token_ids)


def test_the_device_loop_has_penalties_and_grammars_and_stops_when_a_row_ends(mesh):
    pool = make_pool(mesh, 2, WIDTH, **OPTIONS)
    free, bound = vllm_request("free", presence_penalty=2), vllm_request("bound")
    slots = pool.slots_of(follow(pool, [free, None, bound, None]))
    automaton = js.Automaton.from_sequences([[5, 6, 7]], vocab_size=WIDTH, eos_token_ids=[9])

    def run(current_tokens, nodes, max_steps):
        arguments = (
            pool,
            slots,
            recording_model,
            logits(4),
            np.zeros((6, 4), np.int32),
            np.int32(current_tokens),
        )
        limits = {"max_steps": max_steps, "static_max_steps": 6, "eos_token_ids": (9,), "max_logprobs": 1}
        return pool.run(continue_decode, *arguments, automaton=automaton, nodes=nodes, **limits)

    first = run([1, 0, 2, 0], automaton.start([-1, -1, 0, -1]), 2)
    assert first.outputs.token_ids[:3].tolist() == [[FIRST, -1, 5, -1], [SECOND, -1, 6, -1], [-1] * 4]
    assert np.exp(first.outputs.logprobs[:2, 0]) == pytest.approx([0.4, 0.3])
    assert first.kv_caches[:2].tolist() == [[1, 0, 2, 0], [FIRST, 0, 5, 0]]
    second = run([SECOND, 0, 6, 0], np.asarray(first.nodes), 6)
    assert second.steps == 2
    assert second.outputs.token_ids[:3].tolist() == [[THIRD, -1, 7, -1], [FOURTH, -1, 9, -1], [-1] * 4]


def test_the_device_loop_stops_at_a_row_that_fails(mesh):
    pool, values = make_pool(mesh, 2, WIDTH, **OPTIONS), logits(2)
    slots = pool.slots_of(follow(pool, [vllm_request("a"), vllm_request("b")]))
    values[1] = np.nan
    arguments = pool, slots, recording_model, values, np.zeros((3, 2), np.int32), np.int32([1, 1])
    window = pool.run(continue_decode, *arguments, max_steps=3, static_max_steps=3, eos_token_ids=())
    assert window.outputs.token_ids.tolist() == [[FIRST, -1], [-1, -1], [-1, -1]]
    assert window.outputs.status[0].tolist() == [js.Status.OK, js.Status.NON_FINITE]


def test_the_front_refuses_what_the_pool_would():
    check(vllm_request("seeded", seed=1).sampling_params, [1], WIDTH)
    with pytest.raises(ValueError, match="max_bad_token_sequence_length"):
        check(vllm_request("long", bad_words_token_ids=[[1] * 17]).sampling_params, [1], WIDTH)
