import json

import jsonschema
import numpy as np
import pytest

from jax_sampling.controllers import (
    Chain,
    Choice,
    Controller,
    JsonSchema,
    Regex,
    Release,
    Sample,
    ThinkingBudget,
)
from tests.controllers.grammars.schemas import SCHEMAS
from tests.controllers.loop import EOS, TEXT, PieceTokenizer, noise, prefer, run_one


def script(*token_ids, size=10):
    """Logits that write these tokens in turn, and then the last for ever."""
    return lambda output, attempt: np.eye(size)[token_ids[min(len(output), len(token_ids) - 1)]]


def budget(max_tokens):
    return ThinkingBudget(max_tokens, opening=8, closing=9)


@pytest.mark.parametrize(
    ("max_tokens", "prompt", "wanted", "expected"),
    [
        (3, [0], [8, 5], [8, 5, 5, 5, 9, 5, 5, 5]),
        (0, [0], [8, 5], [8, 9, 5, 5, 5, 5, 5, 5]),
        (3, [0], [8, 5, 9, 4], [8, 5, 9, 4, 4, 4, 4, 4]),
        (3, [0], [5], [5] * 8),
        (3, [0, 8, 1], [5], [5, 5, 9, 5, 5, 5, 5, 5]),
        (2, [8, 1, 1, 1, 9, 0], [8, 5], [8, 5, 5, 9, 5, 5, 5, 5]),
        (2, [8, 1, 7, 0], [5], [5] * 8),  # The block lies in an earlier turn, which 7 ended.
        (2, [0], [8, 5, 9, 8, 5], [8, 5, 9, 8, 5, 9, 5, 5]),
    ],
)
def test_the_block_is_closed_at_the_budget(max_tokens, prompt, wanted, expected):
    assert run_one(budget(max_tokens), script(*wanted), prompt=prompt, eos=[7]).token_ids == expected


def test_budget_under_drafts():
    result = run_one(budget(3), prefer(5), prompt=[8, 5, 5], drafter=lambda output: [5, 5, 5], max_tokens=6)
    assert [edit.token_ids for edit in result.edits] == [(5,), (9,), (5, 5, 5, 5)]


@pytest.mark.parametrize(
    ("max_tokens", "expected"), [(1, "<think>x</think>"), (3, "<think>x</think>"), (50, "<think>x</think>")]
)
def test_text_markers_are_found_however_they_are_split_and_completed_if_begun(max_tokens, expected):
    wanted = script(*b"<think>x</think>!", size=len(TEXT.token_bytes))
    text = TEXT.decode(run_one(ThinkingBudget(max_tokens), wanted, TEXT, max_tokens=20).token_ids)
    assert text.startswith(expected)
    assert text.count("<") == 2


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("Q", "<think>xxx</think>no"), ("Q<think>", "xxx</think>no"), ("Q<think>\n</think>\n", "no")],
)
def test_thinking_then_a_grammar_cannot_end_early(prompt, expected):
    logits = prefer(EOS, ord("x"), size=len(TEXT.token_bytes))
    chain = Chain(ThinkingBudget(3), Choice(["no"]))
    result = run_one(chain, logits, TEXT, eos=[EOS], prompt=TEXT.encode(prompt), max_tokens=50)
    assert (TEXT.decode(result.token_ids), result.reason) == (expected, "stop")


def test_a_grammar_that_may_end_hands_over_when_a_stop_id_is_drawn():
    digits = Regex("1+")
    assert run_one(Chain(digits, Choice(["23"]), digits), prefer(7), eos=[7]).token_ids == [1, 2, 3, 1, 7]


def test_a_chain_within_a_chain_hands_over_one_stage_at_a_time():
    chain = Chain(Chain(Regex("1+"), Choice(["2"])), Choice(["3"]))
    assert run_one(chain, prefer(7), eos=[7]).token_ids == [1, 2, 3]


@pytest.mark.parametrize("drafter", [None, lambda output: [1, 2, 4][len(output) :]])
@pytest.mark.parametrize(("following", "expected"), [([Choice(["y"])], "x</t>y"), ([], "x</t>.yy")])
def test_no_stray_text_comes_between_the_block_and_the_next_controller(following, expected, drafter):
    tokenizer = PieceTokenizer(["<t>", "x", "</t", ">", ">.", "y"])
    chain = Chain(ThinkingBudget(9, opening="<t>", closing="</t>"), *following)
    result = run_one(chain, script(1, 2, 4, 5, size=6), tokenizer, max_tokens=5, drafter=drafter)
    assert tokenizer.decode(result.token_ids) == expected


def test_every_stage_rewrites_the_prompt_and_gets_its_last_call():
    calls = []

    class Stage(Controller):
        def start(self, context):
            self.prompt = context.prompt_ids
            return [*context.prompt_ids, 1]

        def step(self, last):
            return Release() if self.prompt == (0,) else Sample()

        def finish(self, last, reason):
            calls.append((self.prompt, last.added, reason))

    run_one(Chain(Stage(), Stage(), Stage()), prefer(4), max_tokens=2)
    assert calls == [((0,), (), "length"), ((0, 1), (4,), "length"), ((0, 1, 1), (), "length")]


@pytest.mark.parametrize("fast_forward", [True, False])
@pytest.mark.parametrize("name", ["record", "nested", "integer", "enum"])
@pytest.mark.parametrize("thinks", [False, True])
def test_drafts_give_the_very_tokens_of_plain_decoding(name, fast_forward, thinks):
    grammar = JsonSchema(SCHEMAS[name], fast_forward=fast_forward)
    controller = Chain(ThinkingBudget(6), grammar) if thinks else grammar
    steps_saved = 0
    for seed in range(3):
        options = {"eos": [EOS], "max_tokens": 200}
        plain = run_one(controller, noise(seed), TEXT, **options)
        rng = np.random.default_rng(seed)

        def drafter(output, rng=rng, plain=plain):
            right = plain.token_ids[len(output) : len(output) + 4]
            return [token if rng.random() < 0.85 else int(rng.integers(EOS + 1)) for token in right]

        drafted = run_one(controller, noise(seed), TEXT, drafter=drafter, **options)
        assert (drafted.token_ids, drafted.reason) == (plain.token_ids, "stop")
        steps_saved += len(plain.edits) - len(drafted.edits)
        data = b"".join(TEXT.token_bytes[i] for i in plain.token_ids if i != EOS)
        jsonschema.validate(json.loads(data.split(b"</think>")[-1]), SCHEMAS[name])
    assert steps_saved > 0


def test_bad_arguments():
    with pytest.raises(ValueError, match="max_tokens must be an integer of at least 0, got -1"):
        ThinkingBudget(-1)
    with pytest.raises(ValueError, match="closing must be text or token ids, and not empty"):
        ThinkingBudget(1, closing="")
    with pytest.raises(ValueError, match=r"each id in closing must be an integer in \[0, 9\], got 10"):
        run_one(ThinkingBudget(1, opening=8, closing=10), prefer(0))
    with pytest.raises(TypeError, match="Chain takes one or more controllers"):
        Chain([Regex("a")])
