"""Parameters as users have them. Each function returns fields for `SamplingParams.from_dict`."""

import importlib.resources
import math
import os
import re
import tomllib
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from jax_sampling._util import checks, suggestions, text_files
from jax_sampling._util.advice import adviser
from jax_sampling.params.truncations import PARAMETERS

_INTEGER_FIELDS = {
    *("n", "seed", "no_repeat_ngram_size", "dry_allowed_length"),
    *("max_tokens", "min_tokens", "logprobs", "prompt_logprobs"),
    *("stop_token_ids", "allowed_token_ids", "dry_sequence_breaker_ids", "bad_token_sequences"),
    *("logprob_token_ids", "thinking_token_budget"),
    *(name for name, parameter in PARAMETERS.items() if parameter.range.is_integer),
}

# The parts of an OpenAI request that have no bearing on which tokens are drawn.
_OPENAI_ENVELOPE = {
    *("model", "messages", "prompt", "stream_options", "user", "metadata", "store", "service_tier"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("moderation", "request_id", "priority", "cache_salt"),
}
# Keys that no field can honour, each with the values that ask for nothing.
_OPENAI_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none",),
    "parallel_tool_calls": (False,),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    **dict.fromkeys(("audio", "prediction", "reasoning_effort", "verbosity", "web_search_options"), ()),
}

_TRANSFORMERS_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
}
_TRANSFORMERS_BOOKKEEPING = {
    *("transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id", "chat_format"),
    *("use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "trust_remote_code", "attn_implementation"),
    *("max_cache_len", "prefill_chunk_size", "continuous_batching_config"),
    # These matter only to beam search, which takes them as arguments, or to transformers' own speculation.
    *("early_stopping", "length_penalty", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind", "is_assistant"),
    *("max_matching_ngram_size", "renormalize_logits"),
}
# These turn on kinds of speculation that leave the tokens' distribution as it is.
_TRANSFORMERS_SPECULATION = (
    "use_mtp",
    "speculation_type",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
)
_TRANSFORMERS_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("diversity_penalty", "penalty_alpha"), (0,)),
    **dict.fromkeys(("min_length", "encoder_no_repeat_ngram_size", "token_healing"), (0,)),
    **dict.fromkeys(("begin_suppress_tokens", "force_words_ids", "forced_decoder_ids"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "max_time", "watermarking_config"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "constraints", "top_h"), ()),
    "remove_invalid_values": (False,),
    "assistant_ensemble_weight": (),
}


def given(values: Any, source: str) -> dict[str, Any]:
    """The entries that are not null."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{source} must map names to values, got {values!r:.100}")
    return {key: value for key, value in values.items() if value is not None}


def check_keys(keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise suggestions.unknown("parameter", key, known)


def whole_numbers(value: Any, depth: int = 2) -> Any:
    """Makes integers of those that a tool wrote as 40.0, also within a list or a list of lists."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    # Prompts are long, so the usual case avoids a call for each id.
    if isinstance(value, list) and depth and set(map(type, value)) != {int}:
        return [whole_numbers(item, depth - 1) for item in value]
    return value


def plain_fields(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Undoes what JSON and TOML do to values: ids become string keys, and integers may come as 40.0."""
    fields = given(values, "the parameters")
    check_keys(values, names)
    for name in _INTEGER_FIELDS & fields.keys():
        fields[name] = whole_numbers(fields[name])
    if isinstance(biases := fields.get("logit_bias"), Mapping):
        fields["logit_bias"] = {
            int(key) if isinstance(key, str) and re.fullmatch(r"-?[0-9]{1,20}", key) else key: (
                -math.inf if bias == "-inf" else bias
            )
            for key, bias in biases.items()
        }
        if len(fields["logit_bias"]) < len(biases):
            raise ValueError(f"logit_bias must name each id once, got {list(biases)!r:.100}")
    return fields


def _take_unsupported(
    fields: dict[str, Any], neutral_values: Mapping[str, Any], ending: Callable[[str], str]
) -> None:
    for key, neutral in neutral_values.items():
        if key in fields and (value := fields.pop(key)) not in neutral:
            raise ValueError(f"{key}={value!r:.100} cannot be honoured{ending(key)}")


def _advice_on_config(key: str) -> str:
    advice = (
        adviser().search_with_beams() if key == "num_beams" else f"leave {key} out of the generation config"
    )
    return f" by SamplingParams; {advice}"


def _rename(fields: dict[str, Any], old: str, new: str) -> None:
    if old in fields and fields.setdefault(new, value := fields.pop(old)) != value:
        raise ValueError(f"{old} and {new} must agree, got {value!r:.100} and {fields[new]!r:.100}")


def openai_fields(body: Mapping[str, Any], names: Collection[str], handled: Iterable[str]) -> dict[str, Any]:
    elsewhere = _OPENAI_ENVELOPE.union(checks.strings("handled", handled))
    fields = {key: value for key, value in given(body, "the request body").items() if key not in elsewhere}
    translated = ("max_completion_tokens", "top_logprobs", "stream")
    check_keys(fields, {*names, *elsewhere, *_OPENAI_UNSUPPORTED, *translated})
    # Clients send these by default, and here they ask for nothing.
    if fields.get("best_of") == fields.get("n"):
        fields.pop("best_of", None)
    if fields.get("seed") == -1:  # To vLLM's and llama.cpp's clients, this means any seed.
        del fields["seed"]
    if not body.get("tools"):
        fields.pop("parallel_tool_calls", None)
        if fields.get("tool_choice") == "auto":
            del fields["tool_choice"]
    _take_unsupported(fields, _OPENAI_UNSUPPORTED, adviser().unhandled_key)
    _rename(fields, "max_completion_tokens", "max_tokens")
    # Chat requests have a switch and a count, and completion requests have the count alone.
    top_logprobs = checks.integer("top_logprobs", whole_numbers(fields.pop("top_logprobs", 0)), 0)
    if fields.get("logprobs") is True:
        fields["logprobs"] = top_logprobs
    elif top_logprobs:
        raise ValueError(f"top_logprobs needs logprobs to be true, got {fields.get('logprobs')!r}")
    elif fields.get("logprobs") is False:
        del fields["logprobs"]
    if "stream" in fields:
        fields["stream"] = "delta" if checks.boolean("stream", fields["stream"]) else "final_only"
        _rename(fields, "stream", "output_kind")
    return fields


def generation_config_fields(config: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The EOS ids come as `stop_token_ids`."""
    entries = given(config, "the generation config")
    fields = {k: v for k, v in entries.items() if k not in _TRANSFORMERS_BOOKKEEPING and k[:1] != "_"}
    translated = (
        "do_sample",
        "eos_token_id",
        "max_length",
        "bad_words_ids",
        "suppress_tokens",
        "sequence_bias",
    )
    known = (*_TRANSFORMERS_NAMES, *_TRANSFORMERS_UNSUPPORTED, *_TRANSFORMERS_SPECULATION, *translated)
    check_keys(fields, {*names, *known})
    _take_unsupported(fields, _TRANSFORMERS_UNSUPPORTED, _advice_on_config)
    for key in _TRANSFORMERS_SPECULATION:
        if value := fields.pop(key, None):
            warnings.warn(
                f"the generation config's {key}={value!r:.100} is not applied, which changes only the speed",
                stacklevel=3,
            )
    _translate_token_ids(fields)
    for old, new in _TRANSFORMERS_NAMES.items():
        _rename(fields, old, new)
    if not checks.boolean("do_sample", fields.pop("do_sample", True)):
        fields["temperature"] = 0.0
    for entry in checks.items("sequence_bias", fields.pop("sequence_bias", None), "[[id], bias] pairs"):
        match entry:
            case [[token_id], bias] if isinstance(token_id, Hashable):
                fields["logit_bias"] = {**fields.get("logit_bias", {}), whole_numbers(token_id): bias}
            case _:
                raise ValueError(
                    f"each of sequence_bias must be [[id], bias] with one id, got {entry!r:.100}"
                )
    if (max_length := fields.pop("max_length", None)) is not None and "max_tokens" not in fields:
        warnings.warn(
            f"the generation config's max_length={max_length} counts the prompt, so it is not applied; "
            "limit the output with max_tokens",
            stacklevel=3,
        )
    return fields


def _translate_token_ids(fields: dict[str, Any]) -> None:
    def take(key: str) -> Any:
        return whole_numbers(fields.pop(key, ()))

    eos = take("eos_token_id")
    eos_ids = checks.token_ids("eos_token_id", eos if isinstance(eos, Iterable) else [eos])
    fields["stop_token_ids"] = (*eos_ids, *checks.token_ids("stop_token_ids", take("stop_token_ids")))
    bad_words = checks.token_sequences("bad_words_ids", take("bad_words_ids"))
    fields["bad_token_sequences"] = [
        *checks.token_sequences("bad_token_sequences", take("bad_token_sequences")),
        # In transformers a bad word cannot keep an output from ending, though `suppress_tokens` can.
        *(ids for ids in bad_words if len(ids) > 1 or ids[0] not in eos_ids),
        *([token_id] for token_id in checks.token_ids("suppress_tokens", take("suppress_tokens"))),
    ]


def preset_names() -> list[str]:
    files = importlib.resources.files("jax_sampling.presets").iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def preset_file(name_or_path: str | os.PathLike[str]) -> Traversable:
    """A string of letters, digits, "-" and "_" names a shipped preset. Anything else is a path."""
    if isinstance(name_or_path, str) and re.fullmatch(r"[\w-]*", name_or_path):
        if name_or_path not in (names := preset_names()):
            raise ValueError(f"{suggestions.unknown('preset', name_or_path, names)} (of {', '.join(names)})")
        return importlib.resources.files("jax_sampling.presets").joinpath(f"{name_or_path}.toml")
    return Path(name_or_path)


def preset_fields(name_or_path: str | os.PathLike[str]) -> dict[str, Any]:
    data = preset_file(name_or_path).read_bytes()
    try:
        fields = tomllib.loads(text_files.decode(data))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the preset {name_or_path} cannot be read as TOML: {error}") from None
    if not fields:
        raise ValueError(f"the preset {name_or_path} sets no parameter")
    return fields
