import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from examples.scripted_model import GreedyTokenizer
from jax_sampling.engine.outputs.completion import Completion
from jax_sampling.engine.outputs.detokenizer import Detokenizer
from jax_sampling.params import SamplingParams
from tests.engine.helpers import added_up


def stream(pieces, **fields):
    """The deltas of a sequence whose tokens have these bytes. `<eos>` and `<pad>` are special."""
    vocabulary = [b"<eos>", b"<pad>", *pieces]
    completion = Completion(
        GreedyTokenizer(vocabulary, [0, 1]), [0], SamplingParams(output_kind="delta", **fields)
    )
    deltas = []
    for count, piece in enumerate(pieces, 1):
        completion.append(vocabulary.index(piece), None, is_last=count == len(pieces))
        deltas.append(completion.report(0, 0, (), 0))
        if completion.finish_reason:
            break
    return deltas


@pytest.mark.parametrize(
    ("pieces", "fields", "texts", "reason", "cause"),
    [
        ([b"aE", b"N", b"Dz", b"x"], {"stop": "END"}, ["a", "", ""], "stop", "END"),
        ([b"aE", b"N", b"<eos>"], {"stop": "END"}, ["a", "", "EN"], "stop", 0),
        ([b"aE", b"N"], {"stop": "END"}, ["a", "EN"], "length", None),
        ([b"aE", b"NE", b"ND"], {"stop": "END"}, ["a", "EN", ""], "stop", "END"),
        ([b"aE", b"NDz"], {"stop": "END", "include_stop_str_in_output": True}, ["a", "END"], "stop", "END"),
        ([b"xabcd"], {"stop": ["bc", "abcd"]}, ["x"], "stop", "abcd"),
        ([b"\xe2\x82", b"\xac!"], {}, ["", "€!"], "length", None),
        ([b"a\xe2\x82", b"\xac!"], {"stop": "€"}, ["a", ""], "stop", "€"),
        ([b"a", b"\xe2\x82"], {}, ["a", ""], "length", None),
        ([b"\xe2", b"a"], {}, ["", "\ufffda"], "length", None),
        ([b"a", b"b", b"c"], {"stop_token_ids": [3]}, ["a", ""], "stop", 3),
        ([b"a", b"b"], {"stop_token_ids": [3], "include_stop_str_in_output": True}, ["a", "b"], "stop", 3),
        ([b"a", b"<eos>", b"b"], {"ignore_eos": True}, ["a", "", "b"], "length", None),
        ([b"<pad>", b"<eos>"], {"skip_special_tokens": False}, ["<pad>", ""], "stop", 0),
        ([b"a.", b"b", b"c.d"], {"stop": ".", "min_tokens": 2}, ["a", ".b", "c"], "stop", "."),
        ([b"hi", b"<pad>", b"more"], {"stop": "<pad>"}, ["hi", ""], "stop", "<pad>"),
        ([b"a\n", b"<pad>", b"us", b"er"], {"stop": "\n<pad>user"}, ["a", "", "", ""], "stop", "\n<pad>user"),
        ([b"a\n", b"<pad>", b"us", b"!"], {"stop": "\n<pad>user"}, ["a", "", "", "\nus!"], "length", None),
        ([b"a<p", b"ad>"], {"stop": "<pad>"}, ["a", ""], "stop", "<pad>"),
        ([b"a", b"<pad>", b"b"], {"stop": "pad"}, ["a", "", "b"], "length", None),
        ([b"xa", b"<pad>", b"b"], {"stop": "ab"}, ["x", "", ""], "stop", "ab"),
        ([b"a", b"<eos>", b"b"], {"stop": "<eos>"}, ["a", ""], "stop", 0),
        ([b"a", b"<eos>", b"b"], {"stop": "<eos>", "ignore_eos": True}, ["a", ""], "stop", "<eos>"),
        (
            [b"<pad>", b"a", b"<pad>", b"b"],
            {"stop": "<pad>", "min_tokens": 1},
            ["", "a", ""],
            "stop",
            "<pad>",
        ),
    ],
)
def test_stream(pieces, fields, texts, reason, cause):
    deltas = stream(pieces, **fields)
    assert [delta.text for delta in deltas] == texts
    assert [len(delta.token_ids) for delta in deltas] == [1] * len(texts)
    assert (deltas[-1].finish_reason, deltas[-1].stop_reason) == (reason, cause)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.text("ab€", min_size=1, max_size=20),
    st.lists(st.text("ab€", min_size=2, max_size=5), max_size=3),
    st.sets(st.integers(1, 59)),
)
def test_any_split_stops_where_a_search_of_the_whole_text_would(text, stops, cuts):
    data = text.encode()
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    expected = text
    for edge in edges[1:]:
        so_far = data[:edge].decode(errors="ignore")
        if starts := [so_far.find(stop) for stop in stops if stop in so_far]:
            expected = so_far[: min(starts)]
            break
    (output,) = added_up(stream([data[a:b] for a, b in itertools.pairwise(edges)], stop=stops))
    assert output.text == expected


def test_truncating_restores_half_a_character_and_the_start_of_a_stop():
    text = Detokenizer(["E€"])
    text.add(b"aE\xe2")
    text.add(b"\x80\xa6 more")
    assert text.read() == "aE… more"
    text.truncate(1)
    assert text.read() == "a"
    assert (text.add(b"\x82\xac"), text.read()) == ("E€", "a")
