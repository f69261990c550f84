import pytest

import jax_sampling as js
from jax_sampling.controllers import Chain, Choice, Regex, ThinkingBudget
from tests.engine.helpers import added_up, completions, drain, make_engine, params, saying

THOUGHT = "[a\n\nb]"


def thinking():
    return ThinkingBudget(50, opening="[", closing="]")


def run(controller, said, drafter=None, **fields):
    engine = make_engine(saying(*said.encode()), drafter=drafter)
    engine.add_request("a", "x", params(max_tokens=40, output_kind="delta", **fields), controller=controller)
    (output,) = added_up(completions(drain(engine)))
    return output.text, output.stop_reason


class Oracle(js.engine.Drafter):
    """Drafts just what the model will say, so that one step's tokens could span a handover."""

    num_tokens = 4

    def __init__(self, said):
        self.said = list(said.encode())

    def propose(self, rows, sampler, state):
        return js.engine.Drafts({row.row_idx: self.said[len(row.token_ids) - 1 :][:4] for row in rows})


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(
    ("answer", "stop", "expected"),
    [
        ("yes\n\nno", "\n\n", (THOUGHT + "yes", "\n\n")),
        ("\n\nyes", "\n\n", (THOUGHT, "\n\n")),
        ("yes", "]y", (THOUGHT + "yes", 256)),
    ],
)
def test_stop_strings_count_in_the_last_controllers_text_alone(answer, stop, expected, drafts):
    said = THOUGHT + answer
    chain = Chain(thinking(), Regex("[a-z\n]+"))
    assert run(chain, said, Oracle(said) if drafts else None, stop=stop) == expected


def test_a_stop_string_in_a_thought_or_in_forced_text_does_not_end_the_chain():
    chain = Chain(thinking(), Choice(["\n\nAnswer: "]), Choice(["yes", "no"]))
    assert run(chain, THOUGHT + "\n\nAnswer: no", stop="\n\n") == (THOUGHT + "\n\nAnswer: no", None)


def test_a_budget_that_stands_alone_is_the_last_controller():
    assert run(thinking(), THOUGHT, stop="\n\n") == ("[a", "\n\n")
