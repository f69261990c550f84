"""The error for a name that is not known, with a hint where one is likely to be right."""

import difflib
import re
from collections.abc import Iterable

# Ours, and what other libraries and servers call the same thing.
_EQUIVALENTS = {
    "max_tokens": "max_completion_tokens max_new_tokens max_output_tokens max_gen_len n_predict num_predict",
    "min_tokens": "min_new_tokens",
    "n": "num_return_sequences candidate_count",
    "seed": "random_seed",
    "temperature": "temp",
    "typical_p": "typical typ_p",
    "repetition_penalty": "repeat_penalty rep_pen",
    "stop": "stop_strings stop_sequences stop_words",
    "stop_token_ids": "eos_token_id",
    "bad_token_sequences": "bad_words_ids",
    "logprobs": "top_logprobs n_probs",
    "prompt": "input inputs prompt_token_ids input_ids",
    "id": "custom_id request_id",
    "json_schema": "response_format guided_json schema",
    "regex": "guided_regex",
    "choice": "guided_choice",
    "lark": "grammar guided_grammar",
}


def unknown(kind: str, name: object, known: Iterable[str]) -> ValueError:
    """
    >>> unknown("parameter", "temprature", ["temperature", "top_k"])
    ValueError("unknown parameter 'temprature'; did you mean 'temperature'?")
    >>> unknown("parameter", "mirostat", ["temperature", "top_k"])
    ValueError("unknown parameter 'mirostat'")
    """
    known = set(known)
    meant = _equivalent(str(name), known) or _near_miss(str(name), known)
    return ValueError(f"unknown {kind} {name!r:.100}" + (f"; did you mean {meant!r}?" if meant else ""))


def _equivalent(name: str, known: set[str]) -> str | None:
    for ours, theirs in _EQUIVALENTS.items():
        if ours in known and _letters(name) in map(_letters, theirs.split()):
            return ours
    return None


def _near_miss(name: str, known: set[str]) -> str | None:
    """The one name within a slip of the keyboard, or two in a long name. Between equals there is no hint."""
    typed = _letters(name)
    allowed = 0 if len(typed) < 3 else 1 if len(typed) < 11 else 2
    slips = {candidate: _slips(typed, _letters(candidate)) for candidate in known}
    fewest = min([allowed, *slips.values()])
    nearest = [candidate for candidate, count in slips.items() if count == fewest]
    return nearest[0] if len(nearest) == 1 else None


def _letters(name: str) -> str:
    return re.sub(r"[-_\s]", "", name[:100].lower())


def _slips(typed: str, meant: str) -> int:
    """The letters that were added, left out or changed. One that was only moved counts once."""
    edits = difflib.SequenceMatcher(None, typed, meant).get_opcodes()
    count = sum(max(i2 - i1, j2 - j1) for tag, i1, i2, j1, j2 in edits if tag != "equal")
    return 1 if count == 2 and sorted(typed) == sorted(meant) else count
