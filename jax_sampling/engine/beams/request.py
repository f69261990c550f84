"""What a call of `Engine.beam_search` asks for. All of it is checked before the engine's state changes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_sampling._util import checks
from jax_sampling.automata import Automaton
from jax_sampling.controllers import Controller
from jax_sampling.engine import arguments
from jax_sampling.engine.errors import EngineLimitError
from jax_sampling.engine.requests.admission import Admission
from jax_sampling.engine.requests.constraints import as_controller
from jax_sampling.engine.requests.parent import own_copy
from jax_sampling.engine.requests.prompts import Prompt, text_of
from jax_sampling.loops.beams.ranking import Ranking
from jax_sampling.loops.decoder import mask_of
from jax_sampling.ops.arrays.arguments import ArrayInput, indices
from jax_sampling.params import SamplingParams
from jax_sampling.params.stops import stop_ids

_NO_ENTRIES = "a beam reports only its cumulative_logprob"
_REFUSED = {
    "n": "it returns all beam_width outputs, best first",
    "xtc_probability": "it draws nothing at random",
    "logprobs": _NO_ENTRIES,
    "prompt_logprobs": _NO_ENTRIES,
    "logprob_token_ids": _NO_ENTRIES,
    "entropy": _NO_ENTRIES,
    "return_sampling_mask": _NO_ENTRIES,
    "return_text_in_logprobs": _NO_ENTRIES,
}


class BeamPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    max_tokens: int
    """What was asked for, or what the cache has room for if that is less."""
    node: int
    payload: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class BeamRequest:
    prompts: list[BeamPrompt]
    beam_width: int
    params: SamplingParams
    sampler_params: SamplingParams
    ranking: Ranking
    automaton: Automaton | None


def admit_search(
    admission: Admission,
    max_batch_size: int,
    prompts: Sequence[Prompt],
    *,
    beam_width: int,
    max_tokens: int | None,
    ranking: Ranking,
    params: SamplingParams | None,
    controller: Controller | None,
    automaton: Automaton | None,
    nodes: ArrayInput | None,
    payloads: Sequence[Any],
) -> BeamRequest:
    if hasattr(beam_width, "beam_width") or hasattr(params, "beam_width"):
        raise TypeError(
            "vLLM's BeamSearchParams is not supported: give beam_width, max_tokens and length_penalty "
            "as keywords, and the rest in params=SamplingParams(...)"
        )
    if (beam_width := checks.integer("beam_width", beam_width, 1)) > max_batch_size:
        raise EngineLimitError.of("beam_width", beam_width, max_batch_size, "max_batch_size")
    # Here even a value on the device can be read, and so checked.
    ranking = Ranking.checked(
        float(ranking.length_penalty), ranking.early_stopping, ranking.renormalize_logits
    )
    params = _checked_params(params, max_tokens)
    if params.thinking_token_budget is not None and params.structured_outputs is None and controller is None:
        raise ValueError("beam search takes thinking_token_budget only with structured_outputs or a grammar")
    params, controller = as_controller(params, controller)
    admission.check_limit("the number of stop strings", len(params.stop), "max_stop_strings")
    sampler_params = params.for_sampler(admission.tokenizer)
    encoded = []
    for index, prompt in enumerate(prompts):
        with arguments.naming_prompt(index):
            encoded.append(admission.encode("the prompt", prompt, add_special_tokens=True))
            admission.check_prompt(len(encoded[-1]), sampler_params)
    if nodes is not None and automaton is None:
        raise TypeError("nodes needs the automaton that they are nodes of")
    automaton = _constraint(admission, params, controller, automaton)
    first_nodes = _first_nodes(automaton, nodes, len(prompts), admission.sampler.vocab_size)
    return BeamRequest(
        prompts=[
            BeamPrompt(
                text=text_of(prompt),
                token_ids=token_ids,
                max_tokens=min(
                    params.max_tokens or admission.max_length, admission.max_length - len(token_ids)
                ),
                node=node,
                payload=own_copy("payload", payload),
            )
            for prompt, token_ids, node, payload in zip(prompts, encoded, first_nodes, payloads, strict=True)
        ],
        beam_width=beam_width,
        params=params,
        sampler_params=sampler_params,
        ranking=ranking,
        automaton=automaton,
    )


def _checked_params(params: Any, max_tokens: int | None) -> SamplingParams:
    """With the lower of the two limits on the output."""
    params = SamplingParams() if params is None else params
    if not isinstance(params, SamplingParams):
        raise TypeError(
            f"params must be one SamplingParams for all prompts, got {arguments.described(params)}"
        )
    for name, value in params.changed().items():
        if name in _REFUSED:
            raise ValueError(f"beam search cannot take {name}={value!r:.100}: {_REFUSED[name]}")
    given = (limit for limit in (max_tokens, params.max_tokens) if limit is not None)
    limits = [checks.integer("max_tokens", limit, 1) for limit in given]
    return params.replace(max_tokens=min(limits, default=None), output_kind="final_only")


def _constraint(
    admission: Admission, params: SamplingParams, controller: Any, automaton: Any
) -> Automaton | None:
    """Beams end on the device, so a grammar and stop strings have to become an automaton."""
    if not isinstance(automaton, Automaton | None):
        raise TypeError(f"automaton must be an Automaton, got {automaton!r:.100}")
    if not isinstance(controller, Controller | None):
        raise TypeError(f"controller must be one grammar for all prompts, got {controller!r:.100}")
    if controller is None and not params.stop:
        return automaton
    if automaton is not None:
        name = "stop" if controller is None else "controller"
        raise ValueError(f"beam search cannot take both automaton and {name}; give that to Automaton.compile")
    if params.stop and params.min_tokens:
        raise ValueError("beam search cannot take both stop and min_tokens; stop_token_ids can be held off")
    sampler = admission.sampler
    return Automaton.compile(
        [controller],
        admission.tokenizer,
        eos_token_ids=stop_ids(params, sampler.eos_token_ids),
        stop=params.stop,
        vocab_size=sampler.vocab_size,
    )


def _first_nodes(automaton: Automaton | None, nodes: Any, count: int, vocab_size: int) -> list[int]:
    if automaton is None:
        return [-1] * count
    first = automaton.start([0])
    mask_of(automaton, first, vocab_size)  # It refuses an automaton of too small a vocabulary.
    if nodes is None:
        return first.tolist() * count
    return np.asarray(indices("nodes", nodes, 2**31, (count,))).tolist()
