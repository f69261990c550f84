"""Models and loops for the tests of host logic.

Each sampler, batch size and set of optional arguments takes seconds to compile. So nearly all tests share
one vocabulary, one bucket and the small sampler of `SAMPLER_OPTIONS`. The few that need every penalizer
share `EVERY_PENALIZER_OPTIONS`, and all ask for logprobs, so that they share its programs too.
"""

import dataclasses
import gc

import numpy as np

import jax_sampling as js
from examples.scripted_model import BYTES_AND_EOS, ScriptedModel, scrambled
from jax_sampling.controllers import Controller, Sample
from jax_sampling.engine.outputs.results import stream_of
from jax_sampling.engine.requests.sequence import LiveRequest, Sequence
from jax_sampling.penalizers import DEFAULT_PENALIZERS, CountPenalties, LogitBias, MinTokens

VOCAB, EOS, ROWS = 257, 256, 8
SAMPLER_OPTIONS = {
    "backend": "cpu",  # "auto" would trace the accelerators' too.
    "truncations": ("top_k", "top_p"),
    "penalizers": (LogitBias(), CountPenalties(), MinTokens()),
}
ENGINE_OPTIONS = SAMPLER_OPTIONS | {"batch_buckets": [ROWS]}
EVERY_PENALIZER_OPTIONS = ENGINE_OPTIONS | {"penalizers": DEFAULT_PENALIZERS}
SAMPLER = js.Sampler(VOCAB, eos_token_ids=(EOS,), **SAMPLER_OPTIONS)


class StrictModel(ScriptedModel):
    """Records its calls, and fails on any that breaks the protocol or reads a part of a slot that was cut."""

    def __init__(self, script=None, pieces=(), **options):
        """`pieces` replace the first tokens."""
        super().__init__(script or endless(), (*pieces, *BYTES_AND_EOS[len(pieces) :]), **options)
        self.calls = []

    def forward(self, cache, token_ids, slots, positions, logit_indices):
        assert all(array.dtype == np.int32 for array in (token_ids, slots, positions, logit_indices))
        count = int((slots >= 0).sum())
        assert (slots[count:] == -1).all() and not token_ids[count:].any() and not positions[count:].any()
        runs = {}
        for slot in dict.fromkeys(slots[:count].tolist()):
            (at,) = np.nonzero(slots == slot)
            assert (np.diff(at) == 1).all() and (np.diff(positions[at]) == 1).all()
            start = positions[at[0]]
            assert (cache[slot, :start] >= 0).all(), "a hole in the cache"
            cache[slot, start:] = -1
            runs[slot] = token_ids[at].tolist()
        self.calls.append(runs)
        return super().forward(cache, token_ids, slots, positions, logit_indices)

    def copy_prefix(self, cache, source, target, length):
        assert (cache[source, :length] >= 0).all(), "a copy of what is not cached"
        if length:
            cache[target, length:] = -1
        return super().copy_prefix(cache, source, target, length)

    @property
    def tokens_run(self):
        return sum(len(run) for call in self.calls for run in call.values())


class OverlappingModel(StrictModel):
    """Takes tokens on the device, and counts the calls that brought them."""

    takes_device_tokens = True
    calls_ahead = 0

    def forward(self, cache, token_ids, *layout):
        self.calls_ahead += not isinstance(token_ids, np.ndarray)
        return super().forward(cache, np.asarray(token_ids), *layout)


def endless(ids=range(97, 123), scale=2.0):
    """Logits over these ids alone that depend on the whole history."""
    script, mask = scrambled(VOCAB, scale), np.where(np.isin(np.arange(VOCAB), list(ids)), 0, -np.inf)
    return lambda history: script(history) + mask


def favouring(token_id):
    return 40.0 * (np.arange(VOCAB) == token_id)


def saying(*token_ids, after=1):
    """After a prompt of `after` tokens it says these, and then EOS."""
    return lambda history: favouring((*token_ids, EOS)[min(max(len(history) - after, 0), len(token_ids))])


def engine_for(model, max_batch_size=4, **options):
    return js.Engine(model, max_batch_size, **ENGINE_OPTIONS | options)


def make_engine(script=None, max_batch_size=4, **options):
    return engine_for(StrictModel(script), max_batch_size, **options)


def params(**fields):
    return js.SamplingParams(**{"seed": 0, "max_tokens": 8} | fields)


def plain_decode(script, prompt, sampling, *, output=(), attempt=0):
    """The tokens that follow `output`, with no engine or cache, and a fresh state for every token."""
    output, sampling = list(output), sampling.replace(output_kind="cumulative")
    while len(output) < sampling.max_tokens and output[-1:] != [EOS]:
        state = SAMPLER.init([sampling], [prompt], output_ids=[output], attempts=[attempt])
        state = SAMPLER.filter(state, [0] + [-1] * (ROWS - 1))
        logits = np.zeros((ROWS, VOCAB), np.float32)
        logits[0] = script(np.array([*prompt, *output], np.int32))
        output.append(int(np.asarray(SAMPLER.sample(state, logits).token_ids)[0]))
    return output


def only(results):
    (result,) = results
    (output,) = result.outputs
    return output


def drain(engine, most_steps=5_000):
    outputs = []
    for _ in range(most_steps):
        if not engine.has_work():
            return outputs
        outputs += engine.step()
    raise AssertionError("the engine never came to rest")


def steps(engine, count):
    return [output for _ in range(count) for output in engine.step()]


def completions(outputs, request_id=None):
    return [c for output in outputs if request_id in (None, output.request_id) for c in output.outputs]


def added_up(deltas):
    """What a client makes of delta outputs: the finished streams, in order."""
    streams = {}
    for delta in deltas:
        empty = dataclasses.replace(delta, text="", token_ids=[], logprobs=[], finish_reason=None)
        before = streams.get(stream_of(delta), empty)
        assert before.finish_reason is None, "an output after the finish"
        tokens, characters = (
            len(before.token_ids) - delta.retracted_tokens,
            len(before.text) - delta.retracted_chars,
        )
        assert tokens >= 0 and characters >= 0
        streams[stream_of(delta)] = dataclasses.replace(
            delta,
            text=before.text[:characters] + delta.text,
            token_ids=before.token_ids[:tokens] + delta.token_ids,
            logprobs=None if delta.logprobs is None else before.logprobs[:tokens] + delta.logprobs,
            retracted_tokens=0,
            retracted_chars=0,
        )
    return [streams[key] for key in sorted(streams) if streams[key].finish_reason]


def count_records():
    gc.collect()
    return sum(type(thing) in (LiveRequest, Sequence) for thing in gc.get_objects())


def assert_nothing_left(engine):
    assert not engine.has_work() and not engine.request_ids and not len(engine._controllers)
    assert sorted(engine._scheduler._free_slots) == list(range(engine._scheduler._shapes.max_batch_size))
    lifecycle = engine._lifecycle
    assert engine._launcher._batch._running is None and not lifecycle.streams and not lifecycle.has_openings


class Answers(Controller):
    """Gives these answers, one for each step, and then samples freely. All its copies write to one log."""

    def __init__(self, *answers):
        self.answers = list(answers)
        log = self.log = []
        self.write = lambda entry: log.append(entry)

    def step(self, last):
        self.write(last)
        return self.answers.pop(0) if self.answers else Sample()

    def finish(self, last, reason):
        self.write((reason, last))
