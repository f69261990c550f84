"""Stop strings and thinking budgets end where the host's do."""

import numpy as np
import pytest

from jax_sampling import Automaton, SamplingParams
from jax_sampling.automata import Capacity
from jax_sampling.controllers import Chain, Choice, Regex, ThinkingBudget
from jax_sampling.engine.outputs.completion import Completion
from tests.controllers.loop import EOS, TEXT, WORDS, PieceTokenizer, noise, run_one, unpack

PIECES = [*(bytes([byte]) for byte in range(256)), *WORDS, "<think>", "</think>", "<b>", ">y"]
MARKED = PieceTokenizer(PIECES, special=[EOS, 270, 271, 272])
PLAIN = PieceTokenizer([*TEXT.token_bytes, "k>", "<t", "nk", "  >"], special=[EOS])
SIZE, ROWS = len(PIECES), 8


def compiled(grammars, tokenizer, **options):
    """All with the same shapes, but for the text of the two vocabularies."""
    capacity = Capacity(grammars=2, states=512, masks=128)
    return Automaton.compile(grammars, tokenizer, eos_token_ids=[EOS], capacity=capacity, **options)


def greedy(automaton, nodes, logits, num_steps):
    outputs = [[] for _ in logits]
    for _ in range(num_steps):
        token_ids, masks = np.full(ROWS, -1), np.asarray(automaton.bitmask(nodes))
        for row in np.flatnonzero(~np.asarray(automaton.is_finished(nodes))):
            token_ids[row] = np.where(
                unpack(masks[row], SIZE), logits[row](outputs[row], 0), -np.inf
            ).argmax()
            outputs[row].append(int(token_ids[row]))
        nodes = automaton.advance(nodes, token_ids)
    return outputs, np.asarray(automaton.is_finished(nodes)).tolist()


@pytest.mark.parametrize("grammar", [None, Regex("([abné]|<b>)+")], ids=["free", "regex"])
@pytest.mark.parametrize("stop", [["aab", "bn"], ["ba"], ["<b>a"], ["éé"], ["b>", "bb"]], ids=str)
def test_stop_strings_are_found_where_the_engine_finds_them(grammar, stop):
    automaton = compiled([None, grammar], MARKED, stop=[[], stop])
    favour = dict.fromkeys([*b"abn<", *MARKED.encode("ab<b>")] if stop != ["éé"] else "é".encode(), 9) | {
        EOS: -99
    }
    logits = [noise(seed, SIZE, favour) for seed in range(ROWS)]
    outputs, finished = greedy(automaton, automaton.start([0] + [1] * (ROWS - 1)), logits, 30)
    assert len(outputs[0]) == 30 and any(finished)
    for token_ids, is_finished in zip(outputs[1:], finished[1:], strict=True):
        host = Completion(MARKED, [EOS], SamplingParams(stop=stop))
        for token_id in token_ids:
            assert host.finish_reason is None
            host.append(token_id, None, is_last=False)
        assert (host.finish_reason == "stop") == is_finished


BUDGETS = {
    "markers of many tokens": (PLAIN, ThinkingBudget(6), b"</think>\xe2\x82"),
    "special tokens": (MARKED, ThinkingBudget(5), [271, 272, 0xF0, 0x9F, 0xE0, 0xA0, 97]),
    "no budget": (MARKED, ThinkingBudget(0), b""),
    "a short marker": (PLAIN, ThinkingBudget(7, opening="[", closing="]]é"), "]]é".encode()),
    "ids": (MARKED, ThinkingBudget(9, opening=[1, 2], closing=[3, 3, 4]), [3, 4]),
}


@pytest.mark.parametrize("thought", [-1, 0, 2, 50])
@pytest.mark.parametrize("name", BUDGETS)
def test_a_thinking_budget_gives_the_hosts_tokens(name, thought):
    tokenizer, budget, favoured = BUDGETS[name]
    chain = Chain(budget, Regex("[a-c]{2}[xy]"))
    automaton = compiled([Choice(["other"]), chain], tokenizer)
    favour = dict.fromkeys(favoured, 7) | {EOS: 9, 273: -99}
    logits = [noise(seed, SIZE, favour) for seed in range(ROWS)]
    outputs, finished = greedy(automaton, automaton.start([1] * ROWS, thought=thought), logits, 30)
    opening = {"ids": [1, 2], "a short marker": [ord("[")]}.get(name, tokenizer.encode("<think>"))
    prompt = [0] if thought < 0 else [*opening, *b"a" * thought]
    for token_ids, own in zip(outputs, logits, strict=True):
        assert token_ids == run_one(chain, own, tokenizer, eos=[EOS], prompt=prompt, max_tokens=30).token_ids
    assert all(finished)


def test_no_token_runs_past_the_closing_marker_and_no_stop_string_ends_a_thought():
    automaton = compiled([Chain(ThinkingBudget(99), Regex("y+"))], MARKED, stop="yy")
    nodes, overrun = automaton.start([0] * ROWS, thought=0), MARKED.encode(">y")[0]
    for text, may_overrun, is_finished in [("yy", 1, 0), ("</think", 0, 0), (">", 0, 0), ("yy", 0, 1)]:
        for token_id in MARKED.encode(text):
            nodes = automaton.advance(nodes, [token_id] * ROWS)
        assert unpack(np.asarray(automaton.bitmask(nodes))[0], SIZE)[overrun] == may_overrun
        assert np.asarray(automaton.is_finished(nodes))[0] == is_finished


def test_free_text_can_follow_a_thought():
    automaton = compiled([Chain(ThinkingBudget(2), Regex("(?s).*"))], MARKED, stop="\n!")
    wanted = MARKED.encode("<think>xy</think>z\n!")
    nodes = automaton.walk(automaton.start([0]), [wanted])[0]
    counts = [unpack(mask, SIZE).sum() for mask in np.asarray(automaton.bitmask(nodes))]
    assert [count == 1 for count in counts] == [True, False, False, True, False, False, False, True]
    assert np.asarray(automaton.is_finished(nodes)).tolist() == [False] * 7 + [True]


def test_the_tables_do_not_grow_with_the_budget():
    small, large = (
        Automaton.compile([Chain(ThinkingBudget(budget), Choice(["a"]))], MARKED, eos_token_ids=[EOS])
        for budget in (1, 10**6)
    )
    assert small.nbytes == large.nbytes
