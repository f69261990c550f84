"""Requests share a grammar's lexer, and none can spoil it for another."""

import re

import pytest

from jax_sampling.controllers import Context, GrammarLimits, Lark, Regex, Step
from jax_sampling.controllers.grammars import compiled
from jax_sampling.params import SamplingParams
from tests.controllers.loop import TEXT, PieceTokenizer, noise, prefer, run, run_one, unpack

pytestmark = pytest.mark.oldest

POISONOUS = 'start: "A" /[0-9]{3}/ | "B" a "!"\na[stop="."]: /[a-z]{1,2}/'
MANY_STATES = "[ab]*a[ab]{22}c"


@pytest.fixture
def rooms(monkeypatch):
    """The room of each lexer that is compiled."""
    rooms, lexer = [], compiled.Lexer
    monkeypatch.setattr(compiled, "Lexer", lambda start, room: rooms.append(room) or lexer(start, room))
    return rooms


def bytes_tokenizer():
    """A new one, with no grammar cached."""
    return PieceTokenizer(TEXT.token_bytes[:128])


def likes(text):
    return prefer(*text.encode(), size=128)


def started(grammar, tokenizer):
    context = Context(tokenizer=tokenizer, prompt_ids=(), params=SamplingParams(), stop_token_ids=frozenset())
    grammar.check(context)
    return grammar


def allowed_after(grammar, text):
    bitmask = grammar.step(Step(added=tuple(text.encode()))).bitmask
    return bytes(unpack(bitmask, 128).nonzero()[0].tolist()).decode()


def test_a_request_that_breaks_the_lexer_fails_alone(rooms):
    tokenizer = bytes_tokenizer()
    live = [started(Lark(POISONOUS), tokenizer) for _ in range(8)]
    queued = started(Lark(POISONOUS), tokenizer)
    assert {allowed_after(grammar, "A1") for grammar in live} == {"0123456789"}
    error = run_one(Lark(POISONOUS), likes("Bx"), tokenizer).error
    assert error.endswith("use suffix= in its place")
    assert {allowed_after(grammar, "2") for grammar in live} == {"0123456789"}
    assert allowed_after(queued, "") == "AB"
    assert run_one(Lark(POISONOUS), likes("A7"), tokenizer).token_ids == list(b"A777")
    assert len(rooms) == 3  # The first, the culprit's own, and one for all the others.


def test_a_draft_that_breaks_the_lexer_spoils_nothing():
    result = run_one(Lark(POISONOUS), likes("A7"), bytes_tokenizer(), drafter=lambda output: list(b"Bxx."))
    assert (result.token_ids, result.reason) == (list(b"A777"), "stop")


def test_an_answer_is_dropped_if_another_thread_broke_the_lexer_meanwhile(monkeypatch):
    monkeypatch.setattr(compiled, "_SHARED_STATES", 20)
    matcher = started(Regex(MANY_STATES), bytes_tokenizer())._matcher
    answers = ["from a broken lexer", "from a new one"]

    def question(state):
        if len(answers) == 2:
            position = matcher._grammar.shared_lexer(GrammarLimits()).new_position()
            assert not position.consume_tokens(list(b"abaabbbaaaabbabababbbbbaab"))
        return answers.pop(0)

    assert matcher._ask(question) == "from a new one"


def test_many_requests_work_in_small_lexers_and_get_the_same_tokens(monkeypatch, rooms):
    def outputs(tokenizer):
        results = [
            run_one(Regex(MANY_STATES), noise(seed, 128), tokenizer, max_tokens=99) for seed in range(40)
        ]
        return [bytes(result.token_ids).decode() for result in results]

    roomy = outputs(bytes_tokenizer())
    assert all(re.fullmatch(MANY_STATES, text) for text in roomy)
    assert rooms == [50_000]
    rooms.clear()
    monkeypatch.setattr(compiled, "_SHARED_STATES", 400)
    assert outputs(bytes_tokenizer()) == roomy
    shared = [room for room in rooms if room != 1_000_000]
    assert shared[:3] == [400, 800, 1_600]  # It grows until it serves enough sequences.
    assert len(rooms) <= 2 * len(shared) < 12


def test_a_lexer_that_served_many_is_replaced_by_one_no_larger(monkeypatch, rooms):
    monkeypatch.setattr(compiled, "_SHARED_STATES", 400)
    monkeypatch.setattr(compiled, "_FEW_SEQUENCES", 2)
    tokenizer = bytes_tokenizer()
    for seed in range(30):
        assert run_one(Regex(MANY_STATES), noise(seed, 128), tokenizer, max_tokens=99).reason == "stop"
    assert set(rooms) == {400, 1_000_000}
    assert rooms.count(400) > 3


def test_live_requests_outlast_their_lexer(monkeypatch):
    monkeypatch.setattr(compiled, "_SHARED_STATES", 40)
    alone = run_one(Regex(MANY_STATES), noise(1, 128), bytes_tokenizer(), max_tokens=99)
    results = run([Regex(MANY_STATES)] * 12, noise(1, 128), bytes_tokenizer(), max_tokens=99)
    assert [(r.token_ids, r.reason) for r in results.values()] == [(alone.token_ids, "stop")] * 12


def test_a_grammar_whose_start_needs_more_room_gets_it(monkeypatch):
    monkeypatch.setattr(compiled, "_SHARED_STATES", 3)
    assert run_one(Regex("[ab]{3}|c"), likes("a"), bytes_tokenizer()).token_ids == list(b"aaa")
