"""What the engine needs of a model and its tokenizer. `examples/scripted_model.py` implements both."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, Float, Int32

Cache = Any
"""A model's memory of the tokens that it has seen: any pytree, which the engine only hands back."""


class Tokenizer(Protocol):
    """Turns text into token ids. The engine turns ids into text by itself, from `token_bytes`."""

    @property
    def token_bytes(self) -> Sequence[bytes]:
        """The bytes of each of the `vocab_size` tokens, by id. A special token has its literal text."""

    @property
    def special_token_ids(self) -> frozenset[int]:
        """The tokens whose text `skip_special_tokens` leaves out."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, with a BOS or the like only if `add_special_tokens` is true."""

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **template_arguments: Any) -> str:
        """The conversation as text, with the generation prompt unless `add_generation_prompt=False`.

        It gets the caller's messages and keywords as they are, and should warn of any that it does not use.
        Raises ValueError if there is no template, or if it refuses the messages.
        """


class Model(Protocol):
    """A causal language model with a cache of numbered slots, each of which holds one sequence.

    It may also have these members:

    - `takes_device_tokens`: if true, `forward`'s `token_ids` may be a device array that is still being
      computed, and steps overlap.
    - `weights_version`: a counter or id that changes whenever the weights have. The cache is dropped when it
      changes, and until then any request may use what an earlier one left there.
    - `take_payload(cache, slot, payload, start)`: returns the cache, with a request's payload noted for the
      slot. `docs/engine-models.md` says when it is called.
    - `copy_suffix(cache, source, target, start, length)`: `copy_prefix` for slots that have their first
      `start` tokens in common, as beams do.
    """

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that the model was trained with."""

    @property
    def vocab_size(self) -> int:
        """How many ids can be drawn."""

    @property
    def logits_width(self) -> int:
        """The columns of the logits: `vocab_size`, then any padding."""

    @property
    def max_length(self) -> int:
        """The longest sequence that the model can run."""

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The ids that end an output, unless its request sets `ignore_eos`."""

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """The content of the checkpoint's `generation_config.json`, or an empty mapping."""

    def init_cache(self, num_slots: int, max_length: int) -> Cache:
        """An empty cache, with room for `num_slots` sequences of up to `max_length` tokens."""

    def forward(
        self,
        cache: Cache,
        token_ids: Int32[np.ndarray, " tokens"],
        slots: Int32[np.ndarray, " tokens"],
        positions: Int32[np.ndarray, " tokens"],
        logit_indices: Int32[np.ndarray, " m"],
    ) -> tuple[Float[Array, "m width"], Cache]:
        """Writes tokens into their slots, and gives the logits that follow those at `logit_indices`.

        A slot's tokens are adjacent, at consecutive positions. A token at position p sees positions 0 to p
        of its slot, so writing at p cuts the slot short there. Padding comes last, with slot -1, token 0
        and position 0; `logit_indices` is padded with 0.

        `tokens` and `m` come from a few fixed sizes. What is compiled may depend on them and on the cache's
        shape, never on the values, so that a call of padding alone compiles a shape. The old cache is not
        used again, and may be donated. The call should not wait for the device.
        """

    def copy_prefix(self, cache: Cache, source: int, target: int, length: int) -> Cache:
        """Makes the first `length` positions of slot `target` equal those of slot `source`."""
