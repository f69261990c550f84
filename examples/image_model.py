"""How a request's payload reaches a model, as image or audio features must.

This toy's "features" are letters, each for one place in the input. A placeholder token there uses its feature
up, and the model then says what it has seen. Run it with `python -m examples.image_model`.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

import jax_sampling as js
from examples.scripted_model import ScriptedModel

IMAGE, EOS = 1, 256
"""The placeholder's id, and the last one."""
SEEN = 1_000
"""A feature is cached as this plus its letter, where a transformer would cache its keys and values."""


class Cache(NamedTuple):
    tokens: np.ndarray
    features: dict[int, dict[int, int]]
    """For each slot, those that have not been used, by position."""


def describe(history: np.ndarray) -> np.ndarray:
    """Says the features that came since the last EOS, one after another."""
    seen, num_said = [], 0
    for token in history.tolist():
        if token == EOS:
            seen, num_said = [], 0
        elif token >= SEEN:
            seen.append(token - SEEN)
        elif seen[num_said : num_said + 1] == [token]:
            num_said += 1
    return 40.0 * (np.arange(EOS + 1) == [*seen, EOS][num_said])


class ImageModel(ScriptedModel):
    def __init__(self) -> None:
        super().__init__(describe)

    def init_cache(self, num_slots: int, max_length: int) -> Any:
        return Cache(super().init_cache(num_slots, max_length), {})

    def take_payload(self, cache: Cache, slot: int, payload: dict[int, str] | None, start: int) -> Cache:
        """The payload is this call's own copy, so the model may use it up. Raising refuses it."""
        features = {start + place: ord(payload.pop(place)) for place in list(payload)} if payload else {}
        # At 0 a sequence starts over in this slot, so what an earlier one left is forgotten.
        cache.features[slot] = cache.features[slot] | features if start else features
        return cache

    def forward(self, cache: Any, token_ids: np.ndarray, *layout: np.ndarray) -> tuple[jax.Array, Any]:
        inputs, (slots, positions, _) = np.array(token_ids), layout
        for index in np.flatnonzero(inputs == IMAGE):
            inputs[index] = SEEN + cache.features[slots[index]].pop(positions[index], ord("?"))
        logits, _ = super().forward(cache.tokens, inputs, *layout)
        return logits, cache

    def copy_prefix(self, cache: Any, source: int, target: int, length: int) -> Any:
        super().copy_prefix(cache.tokens, source, target, length)
        return cache


def main() -> None:
    with js.Engine(ImageModel(), 1) as engine:
        params = js.SamplingParams(n=2, temperature=0, output_kind="final_only")
        engine.add_request("photo", [IMAGE] * 3, params, payload={0: "c", 1: "a", 2: "t"})
        while engine.has_work():
            for result in engine.step():
                print([output.text for output in result.outputs])


if __name__ == "__main__":
    main()
