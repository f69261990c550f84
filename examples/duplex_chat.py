"""A duplex chat: silent while the user speaks, it answers when the turn ends, and can be interrupted.

Run it with `python -m examples.duplex_chat`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jax_sampling as js
from jax_sampling.engine import DuplexRow, Model
from jax_sampling_models import load

USER = "<|im_start|>user\n"
ASSISTANT = "<|im_end|>\n<|im_start|>assistant\n"
LISTEN = "<empty_output>"
"""SmolLM2 was not trained to listen, so one of its spare special tokens stands in."""


class Listener:
    """Any model, plus a hook that forces the listen token once for each chunk of an unfinished turn."""

    def __init__(self, model: Model) -> None:
        self._model = model
        (self.listen_id,) = model.tokenizer.encode(LISTEN, add_special_tokens=False)
        self._seen: set[tuple[str, int | None]] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def prepare_duplex_sampling(
        self, logits: jax.Array, state: js.SamplerState, rows: Sequence[DuplexRow]
    ) -> jax.Array:
        seen, self._seen = self._seen, {(row.request_id, row.seq) for row in rows}
        only_listen = jnp.where(jnp.arange(logits.shape[-1]) == self.listen_id, 0.0, -jnp.inf)
        for row in rows:
            if row.payload["partial"] and (row.request_id, row.seq) not in seen:
                logits = logits.at[row.row_idx].set(only_listen)
            else:
                logits = logits.at[row.row_idx, self.listen_id].set(-jnp.inf)
        return logits


def converse(model: Model) -> list[js.CompletionOutput]:
    """Plays a short call, and returns the model's segment after each thing that the user said."""
    listener = Listener(model)
    params = js.SamplingParams(temperature=0, max_tokens=48, stop_token_ids=[listener.listen_id])
    segments: list[js.CompletionOutput] = []

    with js.Engine(listener, max_batch_size=1, max_length=256) as engine:

        def run(most_steps: int = 1_000) -> None:
            for _ in range(most_steps):
                if engine.has_work():
                    segments.extend(c for output in engine.step() for c in output.outputs if c.finish_reason)

        engine.add_request(
            "call", USER + "Hello.", params, duplex=True, session_id="demo", payload={"partial": True}
        )
        run()
        engine.append(
            "call", " Tell me a long story about a cat." + ASSISTANT, seq=1, payload={"partial": False}
        )
        run(most_steps=12)
        # The user breaks in while the model is still talking.
        engine.append(
            "call", f"<|im_end|>\n{USER}Wait, stop.", seq=2, payload={"partial": True}, interrupt=True
        )
        run()
        question = " What is the capital of France?" + ASSISTANT
        engine.append("call", question, seq=3, payload={"partial": False}, final=True)
        run()
    return segments


def main() -> None:
    for segment in converse(load("HuggingFaceTB/SmolLM2-135M-Instruct")):
        ending = " (interrupted)" if segment.finish_reason == "abort" else ""
        print(f"seq {segment.segment}: {segment.text or '(listening)'}{ending}")


if __name__ == "__main__":
    main()
