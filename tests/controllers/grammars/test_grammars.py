import gc
import re
import subprocess
import sys
import threading
import weakref

import pytest

from jax_sampling.controllers import Choice, GrammarLimits, JsonSchema, Lark, Regex
from jax_sampling.controllers.grammars import compiled as compiled_grammars
from tests.controllers.grammars.schemas import FLAG, record
from tests.controllers.loop import EOS, TEXT, PieceTokenizer, noise, prefer, run, run_one

pytestmark = pytest.mark.oldest


def generate(grammar, logits=None, **options):
    return run_one(grammar, logits or noise(0), TEXT, **{"eos": [EOS], "max_tokens": 300, **options})


def text_of(grammar, logits=None, **options):
    result = generate(grammar, logits, **options)
    assert (result.reason, result.error) == ("stop", None)
    return TEXT.decode(result.token_ids)


@pytest.mark.parametrize("seed", range(4))
def test_regex_choice_and_lark(seed):
    assert re.fullmatch(r"[a-c]{2,4}/[0-9]é", text_of(Regex(r"[a-c]{2,4}/[0-9]é"), noise(seed)))
    choices = ["a.b", 'say "x"\n', "\\", "(", "\x00\x7f", "😀"]
    assert text_of(Choice(choices), noise(seed)) in choices
    text = text_of(Lark('start: "(" start ")" | "x"'), noise(seed))
    assert text == "(" * text.index("x") + "x" + ")" * text.index("x")


def test_lark_may_name_tokens_and_hold_schemas():
    grammar = Lark('start: <[33]> "%json " %json {"const": [1, 2]}  // %json')
    grammar.validate()
    assert text_of(grammar, noise(0, favour={ord("\n"): 50})) == "!%json [1, 2]"


def test_fast_forwarding_gives_the_same_tokens_in_fewer_steps():
    schema = record(first_flag=FLAG, second_flag=FLAG)
    fast, slow = generate(JsonSchema(schema)), generate(JsonSchema(schema, fast_forward=False))
    assert fast.token_ids == slow.token_ids
    assert len(slow.edits) == len(slow.token_ids) + 1
    assert len(fast.edits) < len(slow.edits) / 3


def test_second_stop_id_is_allowed_only_where_the_grammar_may_end():
    tokenizer = PieceTokenizer(['"', "<eos>", "[", "a", "]", "{", "b"], special=[1])
    grammar = JsonSchema({"type": "string", "minLength": 1, "maxLength": 1})
    result = run_one(grammar, prefer(6, 3, size=7), tokenizer, eos=[1], stop_token_ids=[6])
    assert (result.token_ids, result.reason) == ([0, 3, 0], "stop")
    result = run_one(Regex("a+"), prefer(6, 3, size=7), tokenizer, eos=[1], stop_token_ids=[6])
    assert (result.token_ids, result.reason) == ([3, 6], "stop")


@pytest.mark.parametrize("fast_forward", [True, False])
def test_forced_text_is_spelled_around_a_stop_id(fast_forward):
    stop_ids = TEXT.encode("name")
    result = generate(Choice(["my name!"], fast_forward=fast_forward), stop_token_ids=stop_ids)
    assert result.token_ids == list(b"my name!")
    result = generate(Choice(["a!b"], fast_forward=fast_forward), stop_token_ids=[ord("!")])
    assert result.reason == "error"
    assert "the grammar cannot go on" in result.error


@pytest.mark.parametrize(("last_byte", "expected"), [(0x80, "一"), (0x89, "三")])
def test_forced_bytes(last_byte, expected):
    assert text_of(Choice(["一", "三"]), noise(0, favour={last_byte: 50})) == expected


def test_forced_split_leaves_the_longer_token_possible():
    tokenizer = PieceTokenizer(["a", "b", "ab", "<eos>"], special=[3])
    assert run_one(Regex("ab?"), prefer(2, size=4), tokenizer, eos=[3]).token_ids == [2]
    assert run_one(Regex("ab?"), prefer(3, 0, size=4), tokenizer, eos=[3]).token_ids == [0, 3]


@pytest.mark.parametrize("fast_forward", [True, False])
def test_special_tokens_never_pass_as_text(fast_forward):
    likes_eos = noise(0, favour={EOS: 50})
    for grammar in (Choice(["a<eos>b"], fast_forward=fast_forward), Regex(".{7}", fast_forward=fast_forward)):
        result = generate(grammar, likes_eos, eos=[])
        assert EOS not in result.token_ids
        assert len(TEXT.decode(result.token_ids)) == 7


def test_a_finished_grammar_stops_despite_min_tokens_and_ignore_eos():
    assert text_of(Choice(["yes"]), min_tokens=20) == "yes"
    assert text_of(Regex("x{1,5}"), noise(0, favour={EOS: 50}), ignore_eos=True) == "xxxxx"
    assert text_of(Regex("x{1,5}"), noise(0, favour={EOS: 50})) == "x"


def test_nothing_is_forced_past_the_bans_of_the_request():
    result = generate(Choice(["hello"]), bad_words=["x"])
    assert [edit.num_sampled for edit in result.edits] == [1] * 5 + [0]


def test_a_token_against_the_grammar_is_an_error_and_no_quiet_stop():
    class Cheat(Regex):
        def step(self, last):
            return super().step(type(last)(added=(ord("z"),)))

    result = generate(Cheat("a+"))
    assert result.reason == "error"
    assert "the grammar cannot go on" in result.error


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        (Regex("(a"), "unclosed group"),
        (Regex("a(?=b)"), "look-around"),
        (Regex("\ud800"), "surrogates"),
        (Lark("start: missing"), "missing"),
        (Lark('start: "a" %json {"maxlength": 3}'), "did you mean 'maxLength'"),
        (Lark("start: x\nx[temperature=0.1]: /a/"), "temperature is not supported"),
        (Choice([]), "at least one string"),
        (Lark('start: "a" start'), "the rule 'start' could never end"),
        (Lark('start: "a" | x\nx: "b"? ("c" x | x+) /d|e/ // | "f"\n  | "|" x{1,2}'), "the rule 'x' could"),
        (Regex("abc", limits=GrammarLimits(max_characters=2)), "length is 3, over the limit of 2"),
    ],
)
def test_bad_grammars_are_refused_in_one_line(grammar, reason):
    for admit in (grammar.validate, lambda: generate(grammar)):
        with pytest.raises(ValueError, match=reason) as refusal:
            admit()
        assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "grammar",
    [
        *(Lark(f'start: "a" {rest}') for rest in ["start?", "(start)*", "[start]", "start{0,2}", "start |"]),
        Lark('start: "a" start | WORD\nWORD: %regex {\n  "substring_chars": "abc"\n}'),
        Lark('start: "a" start // A comment.\n  | end\nend[max_tokens=3]: /start/\n%ignore " "'),
    ],
)
def test_recursion_with_a_way_out_is_accepted(grammar):
    assert generate(grammar, max_tokens=4).error is None


def test_a_slow_compilation_is_refused_runs_once_and_serves_a_higher_limit(monkeypatch):
    go, compiled, lexer = threading.Event(), [], compiled_grammars.Lexer
    monkeypatch.setattr(
        compiled_grammars, "Lexer", lambda *parts: compiled.append(go.wait(10)) or lexer(*parts)
    )
    for _ in range(2):
        with pytest.raises(ValueError, match=r"over 0.01 seconds.*max_compile_seconds"):
            generate(Regex("slow", limits=GrammarLimits(max_compile_seconds=0.01)))
    go.set()
    assert (text_of(Regex("slow")), compiled) == ("slow", [True])


def test_a_grammar_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="matches nothing"):
        generate(Regex(r"[^\s\S]"))


def test_a_grammar_is_compiled_once_and_freed_with_its_tokenizer(monkeypatch):
    compiled = []
    lexer = compiled_grammars.Lexer
    monkeypatch.setattr(compiled_grammars, "Lexer", lambda *parts: compiled.append(1) or lexer(*parts))
    tokenizer = PieceTokenizer("ab")
    results = run([Regex("ab?") for _ in range(3)], prefer(1, size=2), tokenizer)
    assert [result.token_ids for result in results.values()] == [[0, 1]] * 3
    assert len(compiled) == 1
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None


def test_llguidance_is_loaded_only_on_use():
    code = "import sys, jax_sampling.controllers as c; c.Regex('a'); print('llguidance' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
