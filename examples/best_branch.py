"""Forces an opening, forks into several branches that share it, and keeps the one the model likes best.

Run it with `python -m examples.best_branch`.
"""

import jax_sampling as js
from jax_sampling.controllers import Context, Controller, Fork, Sample, Splice, Step, Stop
from jax_sampling_models import load


class FinishSentence(Controller):
    def __init__(self, opening: str, branches: int) -> None:
        self.opening, self.branches = opening, branches

    def start(self, context: Context) -> None:
        self.context = context
        self.first_answers = [Splice(context.encode(self.opening)), Fork(self.branches)]

    def step(self, last: Step) -> Sample | Splice | Fork | Stop:
        if self.first_answers:
            return self.first_answers.pop(0)
        return Stop() if "." in self.context.decode(last.added) else Sample()


def score(output: js.CompletionOutput) -> float:
    """The mean logprob of the tokens that were drawn. Forced tokens have none."""
    logprobs = [entry.logprob for entry in output.logprobs or () if entry is not None]
    return sum(logprobs) / len(logprobs)


def ranked_branches(engine: js.Engine, question: str, opening: str) -> list[js.CompletionOutput]:
    params = js.SamplingParams(temperature=0.9, top_p=0.95, seed=0, max_tokens=32, logprobs=0)
    conversation = [{"role": "user", "content": question}]
    (result,) = engine.chat([conversation], params, controller=FinishSentence(opening, branches=4))
    return sorted(result.outputs, key=score, reverse=True)


def main() -> None:
    with js.Engine(load("HuggingFaceTB/SmolLM2-135M-Instruct"), max_batch_size=4) as engine:
        branches = ranked_branches(engine, "Why do cats purr?", "Cats purr because")
    for branch in branches:
        print(f"{score(branch):6.2f}  branch {branch.branch}: {branch.text}")
    print(f"kept: {branches[0].text}")


if __name__ == "__main__":
    main()
