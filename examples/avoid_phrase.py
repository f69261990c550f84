"""Backtracks out of an unwanted phrase, however the model splits it into tokens.

`bad_words` bans only a phrase's last token, which leaves the model stranded in the middle of it. This
controller goes back to where the phrase began, and has the model choose another way from there.

Run it with `python -m examples.avoid_phrase`.
"""

import jax_sampling as js
from jax_sampling.controllers import Context, Controller, Sample, Splice, Step, Stop
from jax_sampling_models import load


class AvoidPhrase(Controller):
    def __init__(self, phrase: str) -> None:
        self.phrase = phrase.lower()
        self.output_ids: list[int] = []
        self.dead_ends: dict[tuple[int, ...], set[int]] = {}  # After these tokens, those led to the phrase.

    def start(self, context: Context) -> None:
        self.context = context

    def step(self, last: Step) -> Sample | Splice | Stop:
        last.apply(self.output_ids)
        if self.has_phrase(self.output_ids):
            first = max(i for i in range(len(self.output_ids)) if self.has_phrase(self.output_ids[i:]))
            self.dead_ends.setdefault(tuple(self.output_ids[:first]), set()).add(self.output_ids[first])
            return Splice(backtrack=len(self.output_ids) - first)
        if len(self.output_ids) + 1 == self.context.params.max_tokens:
            return Stop()  # The next token would end the sequence before it could be taken back.
        return Sample(bitmask=self.context.forbid(self.dead_ends.get(tuple(self.output_ids), ())))

    def has_phrase(self, token_ids: list[int]) -> bool:
        return self.phrase in self.context.decode(token_ids).lower()


def compare(engine: js.Engine, question: str, phrase: str) -> list[str]:
    """The greedy answer as it is, and without the phrase."""
    conversation = [{"role": "user", "content": question}]
    params = js.SamplingParams(temperature=0, max_tokens=24)
    results = engine.chat([conversation] * 2, params, controller=[None, AvoidPhrase(phrase)])
    return [result.outputs[0].text for result in results]


def main() -> None:
    with js.Engine(load("HuggingFaceTB/SmolLM2-135M-Instruct"), max_batch_size=4) as engine:
        free, steered = compare(engine, "What is the capital of France?", "capital of France")
    print(f"free:    {free}\nsteered: {steered}")


if __name__ == "__main__":
    main()
