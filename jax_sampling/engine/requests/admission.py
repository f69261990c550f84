"""The checks that a request must pass. They change nothing, so a bad request is refused alone."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_sampling._util import checks
from jax_sampling.controllers import Controller
from jax_sampling.engine import arguments
from jax_sampling.engine.errors import EngineLimitError
from jax_sampling.engine.protocols import Tokenizer
from jax_sampling.engine.requests.constraints import as_controller
from jax_sampling.engine.requests.parent import ParentRequest
from jax_sampling.engine.requests.prompts import Conversation, Prompt, PromptEncoder, text_of
from jax_sampling.engine.requests.sequence import LiveRequest
from jax_sampling.params import SamplingParams
from jax_sampling.params.reports import check_text_has_logprobs, detail_of
from jax_sampling.sampler import Sampler


@dataclasses.dataclass(frozen=True, kw_only=True)
class Admission:
    tokenizer: Tokenizer
    sampler: Sampler
    max_length: int
    max_logprobs: int
    max_logprob_token_ids: int
    max_kept: int | None
    max_n: int
    max_stop_strings: int

    def admit(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None,
        controller: Controller | None,
        payload: Any,
        duplex: bool,
        session_id: str | None,
    ) -> LiveRequest:
        if not isinstance(request_id, str):
            raise TypeError(f"request_id must be a string, got {request_id!r}")
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be SamplingParams, got {arguments.described(params)}")
        params, controller = as_controller(params, controller)
        self.check_limit("n", params.n, "max_n")
        self.check_limit("the number of stop strings", len(params.stop), "max_stop_strings")
        self.check_reports(params)
        token_ids = self.encode("the prompt", prompt, add_special_tokens=True)
        # The host picks each row's top entries, since a controller may ask for more than its request.
        sampler_params = params.for_sampler(self.tokenizer).replace(logprobs=None)
        self.check_prompt(len(token_ids), sampler_params)
        parent = ParentRequest(request_id, params, payload)
        if not isinstance(session_id, str | None):
            raise TypeError(f"session_id must be a string or None, got {session_id!r}")
        return LiveRequest(
            parent=parent,
            prompt=text_of(prompt),
            prompt_token_ids=token_ids,
            sampler_params=sampler_params,
            controller=controller,
            detail=detail_of(params),
            is_duplex=self.checked_duplex(duplex, params),
            session_id=session_id,
        )

    def check_reports(self, params: SamplingParams) -> None:
        self.check_limit("logprobs", params.logprobs or 0, "max_logprobs")
        self.check_limit("prompt_logprobs", params.prompt_logprobs or 0, "max_logprobs")
        named = checks.token_ids("logprob_token_ids", params.logprob_token_ids, self.sampler.vocab_size)
        self.check_limit("the number of logprob_token_ids", len(named), "max_logprob_token_ids")
        check_text_has_logprobs(params)
        if params.return_sampling_mask and self.max_kept is None:
            raise ValueError("return_sampling_mask needs room for the sets, as in Engine(max_kept=64)")

    def checked_duplex(self, duplex: bool, params: SamplingParams) -> bool:
        if checks.boolean("duplex", duplex) and params.max_tokens == 0:
            raise ValueError("max_tokens must be None or at least 1 for a duplex request, got 0")
        return bool(duplex)

    def encode(self, name: str, prompt: Prompt, *, add_special_tokens: bool) -> list[int]:
        return self.encoder.encode(name, prompt, add_special_tokens=add_special_tokens)

    def encode_chat(self, messages: Conversation, template_arguments: Mapping[str, Any]) -> list[int]:
        return self.encoder.encode_chat(messages, template_arguments)

    def check_prompt(self, length: int, sampler_params: SamplingParams) -> None:
        if not length:
            raise ValueError("the prompt must hold at least one token, got none")
        least = 0 if sampler_params.max_tokens == 0 else max(sampler_params.min_tokens, 1)
        output = f"min_tokens={least}" if sampler_params.min_tokens else f"{least} to generate"
        self.check_limit(f"the prompt's {length} tokens plus {output}", length + least, "max_length")
        self.sampler.check(sampler_params, length)

    @property
    def encoder(self) -> PromptEncoder:
        return PromptEncoder(self.tokenizer, self.sampler.vocab_size, self.max_length)

    def check_limit(self, what: str, size: int, name: str) -> None:
        if size > (limit := getattr(self, name)):
            raise EngineLimitError.of(what, size, limit, name)
