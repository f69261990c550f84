"""`decode_loop` on one device: against `Engine`, and against itself in other windows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sampling as js
from jax_sampling.controllers import Controller, Regex, Sample, Splice
from tests.loops import setups
from tests.loops.setups import EOS, GRAMMARS, SAMPLER, TABLE, digest, padded, unpadded

ROWS, STEPS, FEED = 4, 12, 5
PROMPTS = [[1, 2, 3], [4], [5, 6], [7, 7, 7]]
GRAMMAR_OF_ROW = [-1, -1, 0, 1]


def requests(seed):
    fields = [
        {"top_k": 4, "frequency_penalty": 0.7, "repetition_penalty": 1.5, "max_tokens": 7},
        {"temperature": 1.3, "stop_token_ids": [3]},
        {"presence_penalty": 1},
        {"temperature": 2},
    ]
    return [
        js.SamplingParams(**{"seed": 4 * seed + row, "max_tokens": STEPS, "logprobs": 2} | each)
        for row, each in enumerate(fields)
    ]


class Batch(NamedTuple):
    state: Any
    logits: Any
    cache: Any
    nodes: Any
    feed_ids: Any


def prefill(params, prompts=PROMPTS, grammars=GRAMMAR_OF_ROW, feed=((),) * ROWS, table=TABLE):
    digests = setups.digests_of(prompts)
    return Batch(
        SAMPLER.init(params, prompts[: len(params)], num_rows=ROWS),
        jnp.asarray(table[np.asarray(digests)]),
        {"digests": digests[None], "calls": jnp.int32(0)},
        setups.automaton().start(np.array(grammars)),
        jnp.asarray(padded(feed, FEED)),
    )


@functools.partial(jax.jit, static_argnums=(3, 4), donate_argnums=0)
def _window(batch, automaton, table, num_steps, check_every):
    def step(cache, token_ids):
        digests = setups.next_digests(cache["digests"][0], token_ids)
        return table[digests], {"digests": digests[None], "calls": cache["calls"] + 1}

    return js.decode_loop(
        SAMPLER,
        step=step,
        **batch._asdict(),
        num_steps=num_steps,
        automaton=automaton,
        cache_axes={"digests": 1, "calls": None},
        check_every=check_every,
        max_logprobs=2,
    )


def whole(batch, table=TABLE):
    return _window(batch, setups.automaton(), table, STEPS, 5)


def short(batch, table=TABLE):
    return _window(batch, setups.automaton(), table, 3, 1)


def following(run):
    return Batch(run.state, run.logits, run.cache, run.nodes, run.feed_ids)


def in_short_windows(batch, table=TABLE):
    runs = []
    for _ in range(STEPS // 3):
        runs.append(short(batch, table))
        batch = following(runs[-1])
    return runs


def joined(runs, field="token_ids"):
    return np.concatenate([getattr(run, field) for run in runs], 1)


@pytest.fixture(scope="module")
def engine():
    with setups.engine() as engine:
        yield engine


def from_engine(engine, prompt, params, controller=None):
    return engine.generate([prompt], params, controller=controller)[0].outputs[0]


@pytest.mark.parametrize("seed", range(5))
def test_tokens_and_logprobs_are_the_engines(engine, seed):
    run = whole(prefill(requests(seed)))
    for row, (params, grammar) in enumerate(zip(requests(seed), GRAMMAR_OF_ROW, strict=True)):
        expected = from_engine(engine, PROMPTS[row], params, GRAMMARS[grammar] if grammar >= 0 else None)
        assert unpadded(run.token_ids)[row] == list(expected.token_ids)
        assert run.logprobs[row].sum() == pytest.approx(expected.cumulative_logprob, abs=1e-4)
    assert run.state.finished.all() and (run.status == js.Status.OK).all()
    np.testing.assert_array_equal(run.sampled, run.token_ids >= 0)


def test_a_request_that_ignores_eos_needs_an_automaton_without_it(engine):
    grammar = Regex("[a-d]+", fast_forward=False)
    params = [js.SamplingParams(seed=seed, max_tokens=STEPS, ignore_eos=True) for seed in range(ROWS)]

    def outputs(eos_token_ids):
        automaton = setups.compiled([grammar], eos_token_ids)
        batch = prefill(params)._replace(nodes=automaton.start(np.zeros(ROWS, int)))
        return unpadded(_window(batch, automaton, TABLE, STEPS, 5).token_ids)

    expected = [from_engine(engine, *request, grammar) for request in zip(PROMPTS, params, strict=True)]
    assert outputs([]) == [list(output.token_ids) for output in expected]
    assert any(output[-1] == EOS and len(output) < STEPS for output in outputs([EOS]))


def test_ranks_and_top_entries_are_those_of_the_models_logits():
    run = jax.device_get(whole(prefill(requests(0))))
    output = unpadded(run.token_ids)[0]
    for position, token_id in enumerate(output):
        logprobs = np.asarray(jax.nn.log_softmax(TABLE[digest(PROMPTS[0] + output[:position])]))
        order = np.argsort(-logprobs).tolist()
        assert run.ranks[0, position] == order.index(token_id) + 1
        assert run.top_token_ids[0, position].tolist() == order[:2]
        np.testing.assert_allclose(run.top_logprobs[0, position], logprobs[order[:2]], atol=1e-5)
    assert (run.top_token_ids[~run.sampled] == -1).all() and not run.ranks[~run.sampled].any()


@pytest.mark.parametrize("seed", range(5))
def test_short_windows_give_what_one_run_gives(seed):
    feed = [[2, 2, EOS, 5], [], [], [9]]
    run, runs = (
        whole(prefill(requests(seed), feed=feed)),
        in_short_windows(prefill(requests(seed), feed=feed)),
    )
    for field in ("token_ids", "sampled", "ranks", "top_token_ids"):
        np.testing.assert_array_equal(joined(runs, field), getattr(run, field))
    np.testing.assert_allclose(joined(runs, "logprobs"), run.logprobs, atol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, (runs[-1].state, runs[-1].nodes), (run.state, run.nodes))
    histories = [prompt + output for prompt, output in zip(PROMPTS, unpadded(run.token_ids), strict=True)]
    assert runs[-1].cache["digests"][0].tolist() == [digest(history) for history in histories]


def test_a_window_reuses_all_that_is_donated():
    batch = prefill(requests(0))
    short(batch)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(batch))


def test_the_loop_ends_at_the_first_check_after_its_last_row():
    def steps(window, max_tokens):
        params = js.SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        run = window(prefill([params] * 2, grammars=[-1] * ROWS))
        assert run.cache["calls"] == run.steps_run
        return int(run.steps_run)

    assert [steps(short, length) for length in (0, 1, 2, 9)] == [0, 1, 2, 3]
    assert [steps(whole, length) for length in (0, 1, 5, 6, 11)] == [0, 5, 5, 10, 12]


def test_a_row_that_fails_ends_alone_and_stays_ended():
    healthy = unpadded(whole(prefill(requests(0))).token_ids)
    table = TABLE.copy()
    table[digest(PROMPTS[2] + healthy[2][:5])] = np.nan
    runs = in_short_windows(prefill(requests(0)[:3]), table)
    assert unpadded(joined(runs)) == [healthy[0], healthy[1], healthy[2][:5], []]
    ok, empty = js.Status.OK, js.Status.EMPTY
    assert [int(run.status[2]) for run in runs] == [ok, js.Status.NON_FINITE, empty, empty]
    assert runs[0].status[3] == empty and runs[-1].state.finished.tolist() == [True, True, True, False]


def test_an_ended_row_can_be_replaced_between_windows(engine):
    first = short(prefill(requests(0)))
    assert first.state.finished[3]
    prompt, params = [8, 9], js.SamplingParams(seed=99, frequency_penalty=1, max_tokens=STEPS)
    batch = Batch(
        SAMPLER.write(first.state, [3, -1, -1, -1], SAMPLER.init([params], [prompt], num_rows=ROWS)),
        first.logits.at[3].set(TABLE[digest(prompt)]),
        first.cache | {"digests": first.cache["digests"].at[0, 3].set(digest(prompt))},
        first.nodes.at[3].set(setups.automaton().start(np.array([0]))[0]),
        first.feed_ids,
    )
    later, undisturbed = unpadded(whole(batch).token_ids), whole(prefill(requests(0)))
    assert later[:3] == unpadded(undisturbed.token_ids[:3, 3:])
    assert later[3] == list(from_engine(engine, prompt, params, GRAMMARS[0]).token_ids)


class Inserts(Controller):
    def __init__(self, position, token_ids):
        self.tokens_to_go, self.token_ids = position, token_ids

    def step(self, last):
        self.tokens_to_go -= len(last.added)
        return Splice(self.token_ids) if self.tokens_to_go == 0 else Sample()


def test_fed_tokens_act_as_the_engines_forced_ones(engine):
    params = js.SamplingParams(seed=5, frequency_penalty=2, max_tokens=STEPS, ignore_eos=True)
    first = short(prefill([params]))
    with_gaps = padded([[-1, 4, 4, 99, 6], [], [], []], FEED)
    second = whole(following(first)._replace(feed_ids=jnp.asarray(with_gaps)))
    expected = from_engine(engine, PROMPTS[0], params, Inserts(3, [4, 4, 6]))
    assert unpadded(joined([first, second]))[0] == list(expected.token_ids)
    assert second.sampled[0].tolist() == [False] * 3 + [True] * 6 + [False] * 3
    np.testing.assert_array_equal(second.logprobs < 0, second.sampled)


def test_a_row_that_stopped_waits_for_its_feed(engine):
    params = js.SamplingParams(seed=5, max_tokens=STEPS, ignore_eos=True, frequency_penalty=2)
    plain = list(from_engine(engine, PROMPTS[0], params).token_ids)
    stop, result = plain[0], [plain[0], 2, 2, plain[0]]
    first = short(prefill([params.replace(stop_token_ids=[stop]), params]))
    assert unpadded(first.token_ids)[0] == [stop] and first.steps_run == 3

    runs = in_short_windows(
        following(first)._replace(feed_ids=jnp.asarray(padded([result, [], [], []], FEED)))
    )
    expected = list(from_engine(engine, PROMPTS[0], params, Inserts(1, result)).token_ids)[5:]
    expected = expected[: [*expected, stop].index(stop) + 1]
    assert unpadded(joined(runs))[0] == result + expected and expected
    assert runs[0].status[0] == js.Status.OK


def test_a_feed_moves_no_node_and_ends_with_its_row():
    params = [js.SamplingParams(seed=0, max_tokens=count) for count in (2, 9)]
    batch = prefill(params, grammars=[-1, 0, -1, -1], feed=[[9, 8, 7, 6, 5]] * ROWS)
    nodes = batch.nodes.tolist()
    run = short(batch)
    assert unpadded(run.token_ids) == [[9, 8], [9, 8, 7], [], []]
    assert unpadded(run.feed_ids) == [[], [6, 5], [], []] and run.nodes.tolist() == nodes
