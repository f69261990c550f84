import gc
import weakref

import jax
import numpy as np
import pytest

import jax_sampling as js
from examples.scripted_model import ScriptedModel
from jax_sampling.engine.device.draws import to_host
from tests.engine.helpers import (
    EOS,
    EVERY_PENALIZER_OPTIONS,
    VOCAB,
    StrictModel,
    assert_nothing_left,
    completions,
    count_records,
    drain,
    endless,
    engine_for,
    favouring,
    make_engine,
    only,
    params,
    plain_decode,
    saying,
    steps,
)

PENALISED = params(seed=3, frequency_penalty=1.0, repetition_penalty=1.3, max_tokens=10)


def test_generate_gives_the_tokens_of_a_loop_without_a_cache():
    prompts = [[97] * length for length in (1, 9, 40, 3, 17, 8)]
    each = [PENALISED.replace(seed=seed, max_tokens=3 + 2 * seed) for seed in range(6)]
    engine = make_engine(max_prefill_tokens=8)
    for result, prompt, sampling in zip(engine.generate(prompts, each), prompts, each, strict=True):
        output = only([result])
        assert (result.prompt, result.prompt_token_ids, result.finished) == (None, prompt, True)
        assert output.token_ids == plain_decode(endless(), prompt, sampling)
        assert (output.text, output.finish_reason) == (bytes(output.token_ids).decode(), "length")
    assert_nothing_left(engine)


def test_a_lone_prompt_or_conversation_counts_as_a_list_of_one():
    engine = make_engine()
    assert engine.generate([]) == []
    assert only(engine.generate("ab", params())) == only(engine.generate(np.array([97, 98]), params()))
    messages = [{"role": "user", "content": "hi"}]
    assert only(engine.chat(messages, params())) == only(engine.generate("user: hi\nassistant: ", params()))
    (result,) = engine.chat([messages], params(), add_generation_prompt=False)
    assert bytes(result.prompt_token_ids) == b"user: hi\n"


def test_a_long_prompt_is_prefilled_between_decode_steps():
    model = StrictModel()
    engine = engine_for(model, 4, max_prefill_tokens=8)
    engine.add_request("short", "a", params(max_tokens=20))
    engine.add_request("long", "b" * 30, params())
    assert [[output.request_id for output in engine.step()] for _ in range(4)] == [["short"]] * 3 + [
        ["short", "long"]
    ]
    assert [[len(run) for run in call.values()] for call in model.calls] == [[1, 8], [1, 8], [1, 8], [1, 6]]


def test_a_preempted_sequence_resumes_in_another_row_with_the_same_tokens():
    model = StrictModel()
    engine = engine_for(model, 4)
    engine.add_request("a", "xy", PENALISED)
    steps(engine, 4)
    for name, max_tokens in [("b", 8), ("c", 1), ("d", 8), ("e", 8)]:
        engine.add_request(name, name, params(max_tokens=max_tokens))
    engine.preempt("a")
    resumed = completions(drain(engine), "a")[-1]
    assert resumed.token_ids == plain_decode(endless(), list(b"xy"), PENALISED)
    assert list(model.calls[5].values())[3] == list(b"xy") + resumed.token_ids[:4]
    assert engine.statistics.preemptions == 1


@pytest.mark.parametrize(
    ("fields", "token_ids", "text", "reason"),
    [
        ({}, [97, 98, EOS], "ab", "stop"),
        ({"max_tokens": 3}, [97, 98, EOS], "ab", "stop"),
        ({"max_tokens": 2}, [97, 98], "ab", "length"),
        ({"max_tokens": 4, "ignore_eos": True}, [97, 98, EOS, EOS], "ab", "length"),
        ({"stop_token_ids": [98]}, [97, 98], "a", "stop"),
        ({"stop": "ab"}, [97, 98], "", "stop"),
        ({"min_tokens": 3, "logit_bias": {33: 1}}, [97, 98, 33, EOS], "ab!", "stop"),
    ],
)
def test_stops(fields, token_ids, text, reason):
    output = only(make_engine(saying(97, 98)).generate("x", params(temperature=0, **fields)))
    assert (output.token_ids, output.text, output.finish_reason) == (token_ids, text, reason)


def test_a_full_cache_ends_a_sequence_with_length():
    output = only(make_engine(max_length=12).generate("abcde", params(max_tokens=None)))
    assert (len(output.token_ids), output.finish_reason) == (7, "length")


def test_a_bad_word_is_banned_in_each_spelling():
    pieces = [b"\0", b"dog", b"\2", b"ca", b"t!", b"\5", b"\6", b" cat!"]
    model = StrictModel(
        lambda history: favouring(7) + favouring(4 if history[-1] == 3 else 3) / 2 + favouring(1) / 4, pieces
    )
    engine = engine_for(model, **EVERY_PENALIZER_OPTIONS)
    greedy = params(temperature=0, max_tokens=4, logprobs=0)
    assert only(engine.generate("x", greedy)).token_ids == [7, 7, 7, 7]
    assert only(engine.generate("x", greedy.replace(bad_words=["cat!"]))).token_ids == [3, 1, 3, 1]


@pytest.mark.parametrize(
    ("request_id", "prompt", "fields", "error", "message"),
    [
        ("bad", [1], {"logit_bias": {8: 1.0}}, ValueError, "logit_bias.*8"),
        ("bad", [1], {"temperature": float("nan")}, ValueError, "temperature.*nan"),
        ("bad", [1], {"repetition_penalty": float("inf")}, ValueError, "repetition_penalty.*inf"),
        ("bad", [1], {"seed": 2**64}, ValueError, "seed.*18446744073709551616"),
        ("bad", [1], {"stop_token_ids": [8]}, ValueError, "stop_token_ids.*8"),
        ("bad", [1], {"n": 5000}, ValueError, r"n is 5000.*Engine\(max_n"),
        ("bad", [1], {"logprobs": 21}, ValueError, r"logprobs is 21.*Engine\(max_logprobs"),
        ("bad", [1], {"prompt_logprobs": 21}, ValueError, "prompt_logprobs is 21"),
        ("bad", [1], {"stop": ["a"] * 257}, ValueError, r"257.*Engine\(max_stop_strings"),
        ("bad", [1] * 30, {"min_tokens": 3}, ValueError, r"min_tokens=3 is 33.*Engine\(max_length"),
        ("bad", [1] * 32, {}, ValueError, r"32 tokens.*Engine\(max_length"),
        ("bad", "", {}, ValueError, "prompt must hold at least one token"),
        ("bad", [8], {}, ValueError, r"prompt.*\[0, 7\], got 8"),
        ("bad", [1.5], {}, TypeError, "prompt.*1.5"),
        ("bad", None, {}, TypeError, "prompt.*None"),
        ("good", [1], {}, ValueError, "request_id.*'good'"),
        (7, [1], {}, TypeError, "request_id.*7"),
    ],
)
def test_a_bad_request_is_refused_alone(request_id, prompt, fields, error, message):
    engine = engine_for(ScriptedModel(token_bytes=[bytes([97 + i]) for i in range(8)], max_length=32), 1)
    good = params(ignore_eos=True)
    expected = only(engine.generate("ab", good))
    engine.add_request("good", "ab", good)
    steps(engine, 2)
    with pytest.raises(error, match=message):
        engine.add_request(request_id, prompt, params(**fields))
    assert list(engine.request_ids) == ["good"]
    assert completions(drain(engine))[-1] == expected


def test_generate_runs_nothing_if_a_prompt_is_refused():
    model = StrictModel()
    engine = engine_for(model, 4)
    with pytest.raises(ValueError, match="in prompt 1"):
        engine.generate(["a", ""])
    with pytest.raises(
        ValueError, match="params must be one for all prompts or a list of 2, got a list of 1"
    ):
        engine.generate(["a", "b"], [params()])
    with pytest.raises(TypeError, match="params must be SamplingParams"):
        engine.generate("a", {"top_k": 1})
    with pytest.raises(TypeError, match="prompts must be a list of prompts, got None"):
        engine.generate(None)
    with pytest.raises(TypeError, match="each message must be a mapping"):
        engine.chat([["hello"]])
    with pytest.raises(TypeError, match=r"give it in SamplingParams\(temperature=...\)"):
        engine.chat([{"role": "user", "content": "hello"}], temperature=0)
    assert model.calls == []
    assert_nothing_left(engine)


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_size": 0},
        {"max_length": 513},
        {"max_prefill_tokens": 0},
        {"batch_buckets": [1, 2]},
        {"drafter": "ngram"},
        {"controller_limits": js.Limits()},
    ],
)
def test_a_bad_setting_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        make_engine(**options)


def test_a_name_in_place_of_a_model_is_refused():
    for take in (js.Engine, make_engine().reload):
        with pytest.raises(
            TypeError, match=r"load\(name\) returns, but 'owner/name' has no tokenizer, vocab_size"
        ):
            take("owner/name")


def test_the_limits_and_penalizers_reach_the_sampler():
    with pytest.raises(ValueError, match="max_logit_biases"):
        make_engine(limits=js.Limits(max_logit_biases=1)).generate("a", params(logit_bias={1: 1, 2: 1}))
    with pytest.raises(ValueError, match="frequency_penalty"):
        make_engine(penalizers=()).generate("a", PENALISED)


def test_the_truncations_reach_the_sampler():
    with pytest.raises(ValueError, match=r"min_p=0\.1 needs 'min_p' among the sampler's truncations"):
        make_engine(truncations=["top_k"]).generate("a", params(min_p=0.1))


def test_a_row_that_cannot_draw_ends_alone():
    def script(history):
        return endless()(history) * (np.nan if history[0] == 0 and len(history) > 2 else 1)

    engine, each = make_engine(script, **EVERY_PENALIZER_OPTIONS), params(logprobs=0)
    nan, barred, good = engine.generate([[0], [1], [1]], [each, each.replace(allowed_token_ids=[5]), each])
    assert (len(only([nan]).token_ids), only([nan]).finish_reason) == (2, "error")
    assert "NaN" in only([nan]).error
    assert (only([barred]).finish_reason, only([barred]).error[:19]) == ("error", "no token is allowed")
    assert only([good]).token_ids == plain_decode(endless(), [1], params())


def test_generate_keeps_the_outputs_of_other_requests():
    engine = make_engine()
    engine.add_request("generate-0", "a", params(output_kind="delta", max_tokens=12))
    expected = only(engine.generate("a", params(max_tokens=4))).text
    text = "".join(output.text for output in completions(drain(engine)))
    assert (len(text), text[:4]) == (12, expected)


def test_no_request_is_lost_when_a_step_fails():
    failures = [RuntimeError("out of memory")]

    def script(history):
        if len(history) == 5 and failures:
            raise failures.pop()
        return endless()(history)

    engine = make_engine(script)
    engine.add_request("a", "xy", PENALISED)
    with pytest.raises(RuntimeError, match="out of memory"):
        drain(engine)
    assert completions(drain(engine))[-1].token_ids == plain_decode(endless(), list(b"xy"), PENALISED)

    failures.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        engine.generate(["xy"] * 6, PENALISED)
    assert_nothing_left(engine)


def test_a_reload_goes_on_with_the_new_weights():
    engine, other = make_engine(), endless(range(48, 58))
    engine.add_request("a", "xy", PENALISED)
    first = steps(engine, 3)[-1].outputs[0].token_ids
    with pytest.raises(ValueError, match="vocab_size must be the old one's, 257, got 2"):
        engine.reload(ScriptedModel(token_bytes=[b"a", b"b"]))
    engine.reload(StrictModel(other))
    assert completions(drain(engine))[-1].token_ids == plain_decode(
        other, list(b"xy"), PENALISED, output=first
    )


@jax.tree_util.register_pytree_node_class
class Sealed:
    """Logits that a compiled program can read, and that the host cannot."""

    def __init__(self, logits):
        self._logits, self.shape, self.ndim = logits, logits.shape, logits.ndim

    def __array__(self, *_, **__):
        raise AssertionError("the logits came to the host")

    def tree_flatten(self):
        return [self._logits], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        assert not isinstance(leaves[0], np.ndarray), "the logits came to the host"
        return leaves[0]


class SealedModel(StrictModel):
    def forward(self, *arguments):
        logits, cache = super().forward(*arguments)
        return Sealed(logits), cache


@pytest.mark.parametrize("fetch", [np.asarray, jax.device_get, to_host])
def test_sealed_logits_show_each_way_of_fetching_them(fetch):
    with pytest.raises(AssertionError, match="came to the host"):
        fetch(Sealed(jax.device_put(np.zeros((1, VOCAB)))))


def test_a_step_fetches_once_and_never_the_logits(monkeypatch):
    engine, fetched = engine_for(SealedModel(), max_prefill_tokens=8), []
    monkeypatch.setattr(
        "jax_sampling.engine.step.finish.to_host", lambda tree: fetched.append(tree) or to_host(tree)
    )
    engine.add_request("a", "a", params(logprobs=2))
    engine.add_request("b", "b" * 20, params(prompt_logprobs=2))
    steps(engine, 6)
    assert len(fetched) == 6
    assert max(leaf.shape[-1] for leaf in jax.tree.leaves(fetched)) == 20 < VOCAB


def test_closing_releases_the_memory_and_the_model():
    class DeviceCacheModel(StrictModel):
        def init_cache(self, num_slots, max_length):
            return super().init_cache(num_slots, max_length), jax.device_put(np.zeros(9))

        def forward(self, cache, *batch):
            logits, tokens = super().forward(cache[0], *batch)
            return logits, (tokens, cache[1])

    make_engine().generate("a", params())
    gc.collect()
    arrays, model = len(jax.live_arrays()), DeviceCacheModel()
    with engine_for(model) as engine:
        model = weakref.ref(model)
        engine.add_request("a", "a", params())
        engine.step()
        assert len(jax.live_arrays()) > arrays
    assert (len(jax.live_arrays()), model(), engine.has_work()) == (arrays, None, False)
    engine.close()
    with pytest.raises(RuntimeError, match="closed"):
        engine.generate("a")


def test_statistics_add_up_and_no_record_outlives_its_request():
    engine, records = make_engine(), count_records()
    assert (engine.statistics.tokens_per_second, engine.statistics.mean_time_to_first_token) == (None, None)
    results = engine.generate(["abc", "de"], [params(max_tokens=3), params(max_tokens=5, n=2)])
    statistics = engine.statistics
    assert [(record.n, record.longest_output) for record in statistics.recent_requests] == [(1, 3), (2, 5)]
    assert statistics.tokens_per_second == 13 / statistics.step_seconds
    waits = [result.statistics.time_to_first_token for result in results]
    assert 0 < waits[0] < waits[1] and statistics.mean_time_to_first_token == pytest.approx(np.mean(waits))
    assert count_records() == records


def test_a_refused_generate_counts_none_of_its_prompts():
    engine = make_engine()
    with pytest.raises(ValueError, match="in prompt 2"):
        engine.generate(["a", "b", ""], params())
    assert engine.statistics == js.engine.Statistics() and engine.interrupted_outputs == []
    assert_nothing_left(engine)


def test_sampling_params_is_another_name_for_params():
    engine, messages, three = make_engine(), [{"role": "user", "content": "Hi"}], params(max_tokens=3)
    assert len(only(engine.chat(messages, sampling_params=three)).token_ids) == 3
    assert len(only(engine.generate("a", sampling_params=[three])).token_ids) == 3
    with pytest.raises(TypeError, match="two names for one argument"):
        engine.chat(messages, three, sampling_params=three)
