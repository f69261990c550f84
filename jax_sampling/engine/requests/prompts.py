"""Turns a prompt or a conversation into token ids, at a cost that the engine's `max_length` bounds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax_sampling._util import chat_messages, checks, suggestions
from jax_sampling._util.token_lookups import encode_piece
from jax_sampling.engine.errors import ChatTemplateError, EngineLimitError
from jax_sampling.engine.protocols import Tokenizer
from jax_sampling.params import FIELD_NAMES

type Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or either in a dict, under vLLM's keys `prompt` and `prompt_token_ids`."""

type Conversation = Sequence[Mapping[str, Any]]

_HUGE = 2**20
"""Characters or ids. Up to here a prompt is read whole, so that its exact length can be told."""

_FIRST_PREFIX = 2**14

_KEYS = ("prompt", "prompt_token_ids")
_UNSUPPORTED_KEYS = {
    "multi_modal_data": "a model of your own can take such input as the request's payload",
    "prompt_embeds": "a model of your own can take such input as the request's payload",
    "cache_salt": "keep requests apart with Engine(share_prefixes=False)",
}


def unwrapped(name: str, prompt: Prompt) -> Any:
    """The text or ids of a prompt that may be a dict. If it has both, the ids are what is run."""
    if not isinstance(prompt, Mapping):
        return prompt
    for key, value in prompt.items():
        if value is None or (key in _UNSUPPORTED_KEYS and isinstance(value, Mapping) and not value):
            continue
        if key in _UNSUPPORTED_KEYS:
            raise ValueError(f"{key} in {name} is not supported: {_UNSUPPORTED_KEYS[key]}")
        if key not in _KEYS:
            hint = " (messages go to chat)" if key in ("role", "content", "messages") else ""
            raise TypeError(f"{name} has an {suggestions.unknown('key', key, _KEYS)}{hint}")
    text, token_ids = map(prompt.get, _KEYS)
    if text is None and token_ids is None:
        raise TypeError(f"{name} must have 'prompt' or 'prompt_token_ids', got {prompt!r:.100}")
    if not isinstance(text, str | None):
        raise TypeError(f"'prompt' in {name} must be text, got {text!r:.100}")
    if isinstance(token_ids, str | Mapping):
        raise TypeError(f"'prompt_token_ids' in {name} must be a list of token ids, got {token_ids!r:.100}")
    return text if token_ids is None else token_ids


def text_of(prompt: Prompt) -> str | None:
    """What an output reports as its `prompt`."""
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


@dataclasses.dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    vocab_size: int
    max_length: int

    def encode(self, name: str, prompt: Prompt, *, add_special_tokens: bool) -> list[int]:
        prompt = unwrapped(name, prompt)
        if isinstance(prompt, str):
            self._refuse_huge_text(name, prompt)
            prompt = self._with_one_bos(prompt) if add_special_tokens else self._bare(prompt)
        elif prompt is None:
            raise TypeError(f"{name} must be text or a list of token ids, got None")
        elif isinstance(prompt, list | tuple) and len(prompt) > max(_HUGE, self.max_length):
            raise self._too_long(name, len(prompt))
        return list(checks.token_ids(name, prompt, self.vocab_size))

    def encode_continuation(self, name: str, continuation: Prompt) -> list[int]:
        """Text gets the tokens that it has in the middle of a text, with no BOS or space put before it."""
        if isinstance(continuation, str):
            self._refuse_huge_text(name, continuation)
            continuation = encode_piece(self.tokenizer, continuation)
        return self.encode(name, continuation, add_special_tokens=False)

    def encode_chat(self, messages: Conversation, template_arguments: Mapping[str, Any]) -> list[int]:
        if misplaced := [name for name in template_arguments if name in FIELD_NAMES]:
            raise TypeError(
                f"{misplaced[0]} would go to the chat template; give it in SamplingParams({misplaced[0]}=...)"
            )
        messages = chat_messages.from_caller(messages)
        try:
            text = self.tokenizer.render_chat(messages, **template_arguments)
        except ValueError as error:
            if type(error) is not ValueError:
                raise  # Callers may catch a tokenizer's own class.
            raise ChatTemplateError(*error.args) from error
        # The template writes the special tokens itself.
        return self.encode("the conversation", text, add_special_tokens=False)

    def _bare(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _with_one_bos(self, text: str) -> list[int]:
        """A rendered chat starts with its own BOS, and must not get the tokenizer's too."""
        ids = self.tokenizer.encode(text, add_special_tokens=True)
        if len(ids) > 1 and ids[0] == ids[1] and int(ids[0]) in self.tokenizer.special_token_ids:
            written = list(self._bare(text))
            if written and list(ids[1 : 1 + len(written)]) == written:
                return ids[1:]
        return ids

    def _refuse_huge_text(self, name: str, text: str) -> None:
        """Tokenizing takes some hundred bytes for each character, so ever longer prefixes go first.

        The text's length alone proves nothing, since a tokenizer may drop or fuse any amount of it.
        """
        if len(text) <= _HUGE:
            return
        # The cut changes the tokens next to it, so a prefix must be well over the limit.
        too_many = self.max_length * 9 // 8 + 2 * max(map(len, self.tokenizer.token_bytes))
        size = max(_FIRST_PREFIX, too_many)
        while size < len(text):
            if (count := self._count(text[:size])) > too_many:
                raise self._too_long(f"the first {size} of the {len(text)} characters of {name}", count)
            size *= 2

    def _count(self, prefix: str) -> int:
        try:
            return len(self._bare(prefix))
        except ValueError:
            return 0  # The cut may be to blame. If not, the whole text raises this too.

    def _too_long(self, what: str, count: int) -> EngineLimitError:
        return EngineLimitError.of(f"the number of tokens in {what}", count, self.max_length, "max_length")
