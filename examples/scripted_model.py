"""How to plug a model into the engine: the smallest one that meets `jax_sampling.engine.Model`.

Its "network" is a script, a Python function from the tokens so far to the next token's logits, and its
cache holds the tokens themselves where a transformer's would hold their keys and values.

Run it with `python -m examples.scripted_model`.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

import jax_sampling as js

type Script = Callable[[np.ndarray], ArrayLike]

BYTES_AND_EOS = (*(bytes([byte]) for byte in range(256)), b"<eos>")


class GreedyTokenizer:
    """Splits text into the longest tokens that fit."""

    def __init__(self, token_bytes: Sequence[bytes], special_token_ids: Iterable[int] = ()) -> None:
        self.token_bytes = tuple(token_bytes)
        self.special_token_ids = frozenset(special_token_ids)
        self._ids = {piece: token_id for token_id, piece in enumerate(token_bytes)}
        self._longest = max(map(len, token_bytes))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        data, start, token_ids = text.encode(), 0, []  # This tokenizer has no start token to add.
        while start < len(data):
            pieces = (data[start : start + size] for size in range(self._longest, 0, -1))
            piece = next((piece for piece in pieces if piece in self._ids), None)
            if piece is None:
                raise ValueError(f"no token starts {data[start:]!r}")
            token_ids.append(self._ids[piece])
            start += len(piece)
        return token_ids

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **template_arguments: Any) -> str:
        turns = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        return turns + "assistant: " if template_arguments.get("add_generation_prompt", True) else turns


def scrambled(vocab_size: int, scale: float = 2.0) -> Script:
    """A script whose logits are a hash of the whole history, so that any fault in the cache shows."""
    return lambda history: scale * np.random.default_rng(zlib.crc32(history)).standard_normal(vocab_size)


class ScriptedModel:
    """A model whose logits are `script(tokens so far)`. By default its tokens are the 256 bytes and EOS."""

    def __init__(
        self,
        script: Script | None = None,
        token_bytes: Sequence[bytes] = BYTES_AND_EOS,
        eos_token_ids: Sequence[int] | None = None,
        max_length: int = 512,
    ) -> None:
        self.vocab_size = self.logits_width = len(token_bytes)
        self.eos_token_ids = (self.vocab_size - 1,) if eos_token_ids is None else tuple(eos_token_ids)
        self.tokenizer = GreedyTokenizer(token_bytes, special_token_ids=self.eos_token_ids)
        self.max_length = max_length
        self.generation_config: Mapping[str, Any] = {}
        self.script = script or scrambled(self.vocab_size)

    @property
    def weights_version(self) -> Script:
        """Optional: it lets the engine keep cached prefixes for as long as the script stays the same."""
        return self.script

    def init_cache(self, num_slots: int, max_length: int) -> np.ndarray:
        return np.full((num_slots, max_length), -1, np.int32)

    def forward(
        self,
        cache: np.ndarray,
        token_ids: np.ndarray,
        slots: np.ndarray,
        positions: np.ndarray,
        logit_indices: np.ndarray,
    ) -> tuple[jax.Array, np.ndarray]:
        real = slots >= 0
        cache[slots[real], positions[real]] = token_ids[real]
        logits = np.zeros((len(logit_indices), self.logits_width), np.float32)
        for row, index in enumerate(logit_indices):
            if real[index]:
                logits[row] = self.script(cache[slots[index], : positions[index] + 1])
        return jax.device_put(logits), cache

    def copy_prefix(self, cache: np.ndarray, source: int, target: int, length: int) -> np.ndarray:
        cache[target, :length] = cache[source, :length]
        return cache


def main() -> None:
    def next_letter(history: np.ndarray) -> np.ndarray:
        return 20.0 * (np.arange(len(BYTES_AND_EOS)) == history[-1] + 1)

    with js.Engine(ScriptedModel(next_letter)) as engine:
        (result,) = engine.generate(["abc"], js.SamplingParams(temperature=0, stop="x"))
    print(result.outputs[0].text)


if __name__ == "__main__":
    main()
