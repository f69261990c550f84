import asyncio
import random

import pytest

import jax_sampling as js
from examples.image_model import IMAGE, ImageModel
from jax_sampling.controllers import Fork, Sample, Splice
from tests.engine.helpers import (
    Answers,
    assert_nothing_left,
    completions,
    drain,
    engine_for,
    make_engine,
    params,
    steps,
)

GREEDY = params(temperature=0, max_tokens=4, output_kind="final_only")
PROMPT = [*b"What is this? It is a picture: ", IMAGE, IMAGE, IMAGE]


def picture(letters):
    return dict(enumerate(letters, len(PROMPT) - 3))


class Recording(ImageModel):
    def __init__(self, overlap):
        super().__init__()
        self.takes_device_tokens, self.given = overlap, []

    def take_payload(self, cache, slot, payload, start):
        self.given.append((start, payload and "".join(map(str, payload.values()))))
        return super().take_payload(cache, slot, payload, start)


@pytest.fixture(params=[False, True], ids=["plain", "overlap"])
def model(request):
    return Recording(request.param)


def texts(outputs, name):
    return [output.text for output in completions(outputs, name)]


@pytest.mark.parametrize("max_batch_size", [1, 4])
def test_the_warm_up_and_each_child_get_a_whole_payload(model, max_batch_size):
    engine, payload = engine_for(model, max_batch_size, max_prefill_tokens=8), picture("cat")
    engine.add_request("cat", PROMPT, GREEDY.replace(n=3), payload=payload)
    engine.add_request("dog", PROMPT, GREEDY, payload=picture("dog"))
    outputs = drain(engine)
    assert (texts(outputs, "cat"), texts(outputs, "dog")) == (["cat"] * 3, ["dog"])
    assert sorted(model.given) == [(0, "cat")] * 4 + [(0, "dog")] and payload == picture("cat")


@pytest.mark.parametrize("steps_before", range(1, 7))
def test_a_preempted_sequence_gets_its_payload_again(model, steps_before):
    engine = engine_for(model, max_prefill_tokens=8)
    engine.add_request("a", PROMPT, GREEDY, payload=picture("cat"))
    steps(engine, steps_before)
    engine.preempt("a")
    assert texts(drain(engine), "a") == ["cat"] and model.given == [(0, "cat")] * 2


def test_each_branch_gets_its_payload(model):
    engine = engine_for(model)
    engine.add_request("a", PROMPT, GREEDY, payload=picture("cat"), controller=Answers(Sample(), Fork(2)))
    assert texts(drain(engine), "a") == ["cat"] * 2 and model.given == [(0, "cat")] * 2


def test_a_backtrack_to_the_prompt_runs_its_last_placeholder_with_the_payload_again(model):
    engine, answers = engine_for(model), Answers(Sample(), Splice(backtrack=1))
    engine.add_request("a", PROMPT, GREEDY, payload=picture("cat"), controller=answers)
    assert texts(drain(engine), "a") == ["cat"] and model.given == [(0, "cat")] * 2


@pytest.mark.parametrize(("answer", "count"), [(Splice(), 1), (Fork(2), 2)], ids=["wait", "fork"])
def test_a_first_step_that_adds_no_token_loses_no_feature(model, answer, count):
    results = engine_for(model).generate(
        PROMPT, GREEDY, controller=Answers(answer), payloads=[picture("cat")]
    )
    assert texts(results, None) == ["cat"] * count


def test_a_payload_that_is_due_again_does_not_make_its_sequence_new_to_the_slot(model):
    engine = engine_for(model)
    engine._controllers._patience = 60  # So that the controller sits out no step, however busy the machine.
    engine.add_request("a", PROMPT, GREEDY, payload=picture("cat"), controller=Answers(Splice()))
    engine._controllers.wait(60)
    (sequence,) = engine._lifecycle.find("a").sequences
    engine.step()
    assert (sequence.num_payloads_given, sequence.has_run_in_slot) == (0, True)
    engine.preempt("a")
    assert (sequence.num_payloads_given, sequence.has_run_in_slot) == (0, False)
    assert texts(drain(engine), "a") == ["cat"]


@pytest.mark.parametrize("steps_before", range(1, 5))
def test_an_interrupt_during_the_prefill_loses_no_feature(model, steps_before):
    engine = engine_for(model, max_prefill_tokens=8)
    engine.add_request("a", PROMPT, GREEDY, payload=picture("cat"), duplex=True)
    steps(engine, steps_before)
    engine.append("a", "!", seq=1, interrupt=True, final=True)
    assert texts(drain(engine), "a") == ["", "cat"]


def test_appended_input_brings_its_own_payload_and_all_come_again_after_a_preemption(model):
    engine = engine_for(model)
    engine.add_request("a", [IMAGE], GREEDY, payload={0: "x"}, duplex=True)
    engine.append("a", [IMAGE], seq=1, payload={0: "y"})
    outputs = drain(engine)
    engine.preempt("a")
    engine.append("a", "?", seq=2, final=True)
    assert texts(outputs + drain(engine), "a") == ["x", "y", ""]
    assert model.given == [(0, "x"), (3, "y")] * 2


@pytest.mark.parametrize("bad", [{0: 300}, [5]], ids=["TypeError", "IndexError"])
def test_a_refused_payload_ends_its_own_request_and_a_slot_keeps_none(model, bad):
    engine = engine_for(model, 2)
    engine.add_request("good", PROMPT, GREEDY, payload=picture("cat"))
    engine.add_request("bad", PROMPT, GREEDY.replace(n=2), payload=bad)
    engine.add_request("none", PROMPT, GREEDY)
    outputs = drain(engine)
    assert (texts(outputs, "good"), texts(outputs, "none")) == (["cat"], ["???"])
    assert [output.error[:30] for output in completions(outputs, "bad")] == [
        "the model refused the payload:"
    ] * 2
    assert_nothing_left(engine)


def test_a_refusal_that_was_found_ahead_is_not_held_against_the_next_request_of_that_id(model):
    engine = engine_for(model)
    engine.add_request("other", "x", GREEDY.replace(ignore_eos=True))
    engine.step()
    engine.add_request("a", PROMPT, GREEDY, payload=[5])
    engine.step()
    engine.abort("a")
    engine.add_request("a", PROMPT, GREEDY, payload=picture("cat"))
    assert texts(drain(engine), "a")[-1] == "cat"
    assert_nothing_left(engine)


def test_a_payload_is_given_after_a_copy_that_takes_the_whole_slot():
    class WholeSlots(ImageModel):
        def copy_prefix(self, cache, source, target, length):
            cache.features[target] = dict(cache.features[source])
            return super().copy_prefix(cache, source, target, length)

    engine = engine_for(WholeSlots())
    engine.add_request("a", PROMPT, GREEDY, payload=picture("cat"), controller=Answers(Fork(2)))
    assert texts(drain(engine), "a") == ["cat"] * 2


def test_a_controller_that_rewrites_the_prompt_of_a_later_segment_loses_no_feature(model):
    class Rewrites(Answers):
        def start(self, context):
            return [ord("b" if len(context.prompt_ids) > 2 else "a"), *context.prompt_ids[1:]]

    engine = engine_for(model)
    engine.add_request("a", [0, IMAGE], GREEDY, payload={1: "x"}, controller=Rewrites(), duplex=True)
    engine.append("a", "?", seq=1, final=True)
    assert texts(drain(engine), "a") == ["x", ""] and model.given == [(0, "x")] * 2


def test_chat_and_the_async_engine_take_payloads():
    engine, messages = engine_for(ImageModel()), [{"role": "user", "content": chr(IMAGE)}]
    assert texts(engine.chat([messages] * 2, GREEDY, payloads=[{6: "x"}, None]), None) == ["x", "?"]
    with pytest.raises(ValueError, match="one for each of the 2 prompts, got 1"):
        engine.generate(["a", "b"], payloads=[{}])
    with pytest.raises(TypeError, match="payloads must be a list"):
        engine.generate("a", payloads={0: "x"})

    async def serve():
        async with js.AsyncEngine(engine) as server:
            return [output async for output in server.generate(PROMPT, GREEDY, payload=picture("dog"))]

    assert texts(asyncio.run(serve()), None) == ["dog"]


def test_a_take_payload_that_returns_no_cache_is_an_error():
    class Forgetful(ImageModel):
        def take_payload(self, *arguments):
            super().take_payload(*arguments)

    with pytest.raises(TypeError, match="take_payload must return the cache"):
        engine_for(Forgetful()).generate(PROMPT, GREEDY)


def test_a_payload_that_the_model_cannot_read_is_warned_of():
    with pytest.warns(UserWarning, match="the payload is not used"):
        make_engine().add_request("a", "a", payload="picture")


@pytest.mark.parametrize("seed", range(4))
def test_every_sequence_sees_its_own_picture_whatever_happens_around_it(model, seed):
    rng, outputs, expected = random.Random(seed), [], {}
    engine = engine_for(model, rng.choice([2, 5]), max_prefill_tokens=rng.choice([5, 64]))
    detours = [[], [Splice()], [Fork(2)], [Sample(), Splice(backtrack=1), Fork(2)]]
    for index in range(150):
        action, live = rng.random(), list(engine.request_ids)
        if index % 7 == 0:
            letters, n, answers = "".join(rng.sample("abcdef", 3)), rng.choice([1, 3]), rng.choice(detours)
            sampling = GREEDY.replace(n=n, prompt_logprobs=rng.choice([None, 0]))
            controller = Answers(*answers) if answers else None
            engine.add_request(str(index), PROMPT, sampling, payload=picture(letters), controller=controller)
            expected[str(index)] = [letters] * n * (1 + any(isinstance(each, Fork) for each in answers))
        elif action < 0.15 and live:
            engine.preempt(rng.choice(live[:3]))
        elif action > 0.98:
            engine.reload(model)
        else:
            outputs += engine.step()
    outputs += drain(engine)
    assert {name: texts(outputs, name) for name in expected} == expected
    assert_nothing_left(engine)
