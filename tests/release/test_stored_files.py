"""Files of format version 1 open and resume. Users have files like these, so never edit them."""

import math

import pytest

import jax_sampling as js
from tests.release.record import (
    COMPLETE,
    FILES,
    HALF_FINISHED,
    OPENAI_COMPLETE,
    OPENAI_HALF_FINISHED,
    OPENAI_REQUESTS,
    alphabet,
    batch,
    read,
)


def test_the_preset_opens():
    assert js.SamplingParams.from_preset(FILES / "preset.toml").changed() == {
        "n": 2,
        "seed": -7,
        "temperature": 0.6,
        "top_n_sigma": 2.0,
        "min_p": 0.02,
        "top_k": 40,
        "top_p": 0.9,
        "typical_p": 0.95,
        "xtc_probability": 0.25,
        "xtc_threshold": 0.2,
        "allowed_token_ids": (97, 98, 99, 256),
        "bad_words": ("café",),
        "bad_token_sequences": ((97, 98), (99,)),
        "no_repeat_ngram_size": 3,
        "logit_bias": {97: 1.5, 98: -math.inf, 99: -math.inf},
        "repetition_penalty": 1.1,
        "penalize_prompt": False,
        "frequency_penalty": 0.5,
        "presence_penalty": -0.25,
        "dry_multiplier": 0.8,
        "dry_base": 1.5,
        "dry_allowed_length": 3,
        "dry_sequence_breakers": ("\n", '"'),
        "dry_sequence_breaker_ids": (58,),
        "max_tokens": 64,
        "min_tokens": 2,
        "stop": ("\n\n",),
        "stop_token_ids": (10, 13),
        "ignore_eos": True,
        "logprobs": 3,
        "prompt_logprobs": 0,
        "skip_special_tokens": False,
        "include_stop_str_in_output": True,
        "output_kind": js.OutputKind.FINAL_ONLY,
        "extra_args": {"recency": 0.5},
    }


def assert_holds(actual, released, where):
    """Keys may be added, and logprobs may round differently. Nothing else may change."""
    assert type(actual) is type(released), where
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in actual, where
            assert_holds(actual[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        assert len(actual) == len(released), where
        for index, value in enumerate(released):
            assert_holds(actual[index], value, f"{where}[{index}]")
    else:
        assert actual == (pytest.approx(released, abs=1e-5) if type(released) is float else released), where


def assert_complete(results):
    actual, released = (sorted(read(path), key=lambda record: record["line"]) for path in (results, COMPLETE))
    assert [record["line"] for record in actual] == [1, 2, 3, *range(5, 14)]
    assert_holds(actual, released, "results")


@pytest.mark.slow
def test_the_requests_get_the_released_results(tmp_path):
    assert batch(tmp_path / "results.jsonl") == 0
    assert_complete(tmp_path / "results.jsonl")


def test_the_half_finished_results_resume(tmp_path):
    results, prompts = tmp_path / "results.jsonl", set()
    *finished, cut_short = HALF_FINISHED.read_bytes().splitlines(keepends=True)
    assert (len(finished), cut_short.endswith(b"\n")) == (6, False)
    results.write_bytes(HALF_FINISHED.read_bytes())

    def watched(history):
        prompts.add(chr(history[0]))  # Each line's prompt starts with a letter of its own.
        return alphabet(history)

    assert batch(results, "--resume", script=watched) == 0
    assert results.read_bytes().splitlines(keepends=True)[:6] == finished
    assert prompts == set("defgkl")
    assert_complete(results)


def read_openai_records(path):
    """The records, sorted by `custom_id`, without the random ids and the timestamp."""
    records = read(path)
    for record in records:
        response = record["response"]
        del response["request_id"]
        if response["status_code"] == 200:
            del response["body"]["id"], response["body"]["created"]
        else:
            del record["id"], response["body"]["error"]["message"]  # A message may be reworded.
    return sorted(records, key=lambda record: record["custom_id"])


def test_the_half_finished_openai_output_resumes(tmp_path):
    results, histories = tmp_path / "results.jsonl", set()
    failed, *answered, truncated = OPENAI_HALF_FINISHED.read_bytes().splitlines(keepends=True)
    assert (b'"status_code": 400' in failed, len(answered), truncated.endswith(b"\n")) == (True, 3, False)
    results.write_bytes(OPENAI_HALF_FINISHED.read_bytes())

    def record_history(history):
        histories.add("".join(map(chr, history)))
        return alphabet(history)

    # The invalid request is retried, and fails again.
    assert batch(results, "--resume", script=record_history, requests=OPENAI_REQUESTS) == 1
    assert results.read_bytes().splitlines(keepends=True)[:3] == answered
    assert histories & {"x", "u", "w", "hij", "c", "k"} == {"hij", "c", "k"}
    assert not any("Hi" in history for history in histories)
    assert_holds(read_openai_records(results), read_openai_records(OPENAI_COMPLETE), "results")
