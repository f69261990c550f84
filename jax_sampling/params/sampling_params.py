"""SamplingParams: what one request asks for, as plain data that is checked once."""

import copy
import dataclasses
import enum
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from jax_sampling._util import checks, reprs, suggestions, token_lookups
from jax_sampling.params import sources, structured_outputs, vllm_options
from jax_sampling.params.structured_outputs import StructuredOutputsParams
from jax_sampling.params.truncations import PARAMETERS


class OutputKind(enum.StrEnum):
    """How a request's outputs arrive from the engine."""

    CUMULATIVE = "cumulative"
    """Each output holds everything so far."""
    DELTA = "delta"
    """Each output holds only what is new."""
    FINAL_ONLY = "final_only"
    """There is one output, when the request has finished."""


def _output_kind(name: str, value: Any) -> OutputKind:
    if value not in tuple(OutputKind):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(OutputKind)}, got {value!r:.100}")
    return OutputKind(value)


def _string_keyed(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must map names to values, got {value!r:.100}")
    return dict(value)


def _budget(name: str, value: Any) -> int | None:
    """-1 is vLLM's way to say that there is none."""
    budget = checks.integer(name, value, -1)
    return None if budget == -1 else budget


def _field(default: Any, check: Callable[..., Any], *bounds: float, **options: bool) -> Any:
    """A field with its check. None passes wherever it is the default."""
    metadata = {"check": lambda name, value: check(name, value, *bounds, **options)}
    return dataclasses.field(default=default, metadata=metadata)


def _from_table(name: str) -> Any:
    return _field(PARAMETERS[name].default, PARAMETERS[name].range.check)


_positive = partial(checks.real, open_low=True)

_LONGEST_BAD_WORD = 2**20
"""Far over any sampler's limit. Tokenizing a huge text could take all memory before that limit is checked."""

CONTROLLER_FIELDS = ("structured_outputs", "thinking_token_budget")
"""Those that the engine turns into a controller."""

HOST_FIELDS = (
    "n",
    "stop",
    "bad_words",
    "dry_sequence_breakers",
    "prompt_logprobs",
    "logprob_token_ids",
    "entropy",
    "return_sampling_mask",
    "return_text_in_logprobs",
    "output_kind",
    "skip_special_tokens",
    "include_stop_str_in_output",
    *CONTROLLER_FIELDS,
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams:
    """The parameters of one request, under vLLM's names wherever vLLM has the feature.

    They are frozen, and lists are stored as tuples. `docs/parameters.md` gives each one's range and exact
    rule. A bad value is refused at once:

    >>> SamplingParams(temperature=0.8, stop=["END"])
    SamplingParams(temperature=0.8, stop=('END',))
    >>> SamplingParams(top_p=0)
    Traceback (most recent call last):
    ValueError: top_p must be a number in (0, 1], got 0
    """

    # The draw.
    n: int = _field(1, checks.integer, 1)
    """How many outputs to generate for the prompt."""
    seed: int | None = _field(None, checks.integer, -(2**63), 2**63 - 1)
    """Makes the tokens repeatable, whatever else is in the batch. None takes a fresh one."""
    temperature: float = _from_table("temperature")
    """Divides the logits. 0 is greedy."""

    # Truncation, in the order that it applies.
    top_n_sigma: float = _from_table("top_n_sigma")
    """Keeps the logits within so many standard deviations of the highest. 0 is off."""
    min_p: float = _from_table("min_p")
    """Keeps the tokens with at least this share of the top probability."""
    top_k: int = _from_table("top_k")
    """Keeps the k likeliest tokens. 0 and -1 are off."""
    top_p: float = _from_table("top_p")
    """Keeps the fewest likeliest tokens whose probabilities add up to this."""
    typical_p: float = _from_table("typical_p")
    """Like `top_p`, but takes first the tokens whose surprise is nearest to the entropy."""
    epsilon_cutoff: float = _from_table("epsilon_cutoff")
    """Keeps the tokens with at least this probability, and always the likeliest."""
    eta_cutoff: float = _from_table("eta_cutoff")
    """Like `epsilon_cutoff`, but lower where the entropy is high."""
    xtc_probability: float = _from_table("xtc_probability")
    """How often XTC ("exclude top choices") applies. It removes all top choices but the least likely."""
    xtc_threshold: float = _from_table("xtc_threshold")
    """The probability from which a token is a top choice."""

    # Masks and biases.
    allowed_token_ids: Sequence[int] | None = _field(None, checks.token_ids)
    """Bans all other tokens."""
    bad_words: Sequence[str] = _field((), checks.strings)
    """Words that the output may not hold, with or without a space before them."""
    bad_token_sequences: Sequence[Sequence[int]] = _field((), checks.token_sequences)
    """Runs of token ids that the output may not hold."""
    no_repeat_ngram_size: int = _field(0, checks.integer, 0)
    """Bans a token that would repeat a run of so many tokens. 0 is off."""
    logit_bias: Mapping[int, float] | None = _field(None, checks.biases)
    """Numbers to add to the logits, by token id. -inf bans a token."""

    # Penalties.
    repetition_penalty: float = _field(1.0, _positive, 0)
    """For a token seen before, divides a positive logit and multiplies a negative one."""
    penalize_prompt: bool = _field(True, checks.boolean)
    """Whether the prompt's tokens count as seen for `repetition_penalty`."""
    frequency_penalty: float = _field(0.0, checks.real, -2, 2)
    """Subtracted from a token's logit once for each time that it is in the output."""
    presence_penalty: float = _field(0.0, checks.real, -2, 2)
    """Subtracted from a token's logit once if it is in the output."""
    dry_multiplier: float = _field(0.0, checks.real, 0)
    """The penalty of DRY ("don't repeat yourself") on a token that would extend a repeated run. 0 is off."""
    dry_base: float = _field(1.75, checks.real, 1)
    """The factor by which that penalty grows with each further token of the run."""
    dry_allowed_length: int = _field(2, checks.integer, 1)
    """The length of run at which that penalty starts."""
    dry_sequence_breakers: Sequence[str] = _field((), checks.strings)
    """Any token that holds one of these texts ends a run."""
    dry_sequence_breaker_ids: Sequence[int] = _field((), checks.token_ids)
    """These tokens end a run too."""

    # Stopping.
    max_tokens: int | None = _field(None, checks.integer, 0)
    """The longest output. With None, an engine goes on until its `max_length`."""
    min_tokens: int = _field(0, checks.integer, 0)
    """Bans EOS and stop ids until the output is this long."""
    stop: Sequence[str] = _field((), checks.strings)
    """Texts that end the output."""
    stop_token_ids: Sequence[int] = _field((), checks.token_ids)
    """Ids that end the output, beside the model's EOS."""
    ignore_eos: bool = _field(False, checks.boolean)
    """Goes on past the model's EOS."""

    # The output's form.
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = _field(  # noqa: RUF009
        None, structured_outputs.checked
    )
    """A schema, pattern, choice or grammar that the output must follow."""
    thinking_token_budget: int | None = _field(None, _budget)
    """Closes a `<think>` block after so many tokens."""

    # What is reported.
    logprobs: int | None = _field(None, checks.integer, 0)
    """Reports each token's logprob and rank, with this many of the likeliest tokens."""
    prompt_logprobs: int | None = _field(None, checks.integer, 0)
    """The same for the prompt's tokens."""
    logprob_token_ids: Sequence[int] = _field((), checks.token_ids)
    """Reports the logprobs of these ids at each position."""
    entropy: bool = _field(False, checks.boolean)
    """Reports the entropy at each position."""
    return_sampling_mask: bool = _field(False, checks.boolean)
    """Reports the set that each token was drawn from. It needs `Engine(max_kept=...)`."""
    return_text_in_logprobs: bool = _field(False, checks.boolean)
    """Adds the tokens' text to their logprobs."""
    skip_special_tokens: bool = _field(True, checks.boolean)
    """Leaves special tokens out of the text."""
    include_stop_str_in_output: bool = _field(False, checks.boolean)
    """Keeps the stop string, or the stop token's text, at the end of the text."""
    output_kind: OutputKind | str = _field(OutputKind.CUMULATIVE, _output_kind)  # noqa: RUF009
    """Whether an engine's steps give everything so far, what is new, or only the final output."""

    extra_args: Mapping[str, Any] | None = _field(None, _string_keyed)
    """The values of your own penalizers, by their names."""

    def __post_init__(self) -> None:
        self._set_checked({name: getattr(self, name) for name in FIELD_NAMES})

    def _set_checked(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            field = _FIELDS[name]
            checked = value if value is field.default else field.metadata["check"](name, value)
            object.__setattr__(self, name, checked)
        if self.allowed_token_ids == ():
            raise ValueError("allowed_token_ids must be None or hold at least one id, got an empty list")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens must be at most max_tokens ({self.max_tokens}), got {self.min_tokens}"
            )

    def __repr__(self) -> str:
        return reprs.call(self, **{name: getattr(self, name) for name in self.changed()})

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], /, **overrides: Any) -> Self:
        """From fields by name, as JSON or TOML holds them. A null is a value that is not given.

        >>> SamplingParams.from_dict({"logit_bias": {"7": -2}, "top_k": None}, seed=1)
        SamplingParams(seed=1, logit_bias={7: -2.0})
        >>> SamplingParams.from_dict({"temprature": 0.5})
        Traceback (most recent call last):
        ValueError: unknown parameter 'temprature'; did you mean 'temperature'?
        """
        fields = sources.plain_fields(values, FIELD_NAMES)
        sources.check_keys(overrides, FIELD_NAMES)
        return cls(**{**fields, **overrides})

    @classmethod
    def from_openai(
        cls, body: Mapping[str, Any], /, *, handled: Iterable[str] = (), **overrides: Any
    ) -> Self:
        """From an OpenAI-style chat or completion request, which may also hold any field by its own name.

        A key that changes the answer but is no sampling parameter, such as `tools` or `response_format`, is
        refused unless `handled` says that the caller acts on it. A `seed` of -1 asks for a fresh one.

        >>> SamplingParams.from_openai({"model": "m", "max_completion_tokens": 9, "logprobs": True})
        SamplingParams(max_tokens=9, logprobs=0)
        """
        return cls.from_dict(sources.openai_fields(body, FIELD_NAMES, handled), **overrides)

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any], /, **overrides: Any) -> Self:
        """From the content of a `generation_config.json`. Its EOS ids join the stop ids, unless `ignore_eos`.

        >>> config = {"temperature": 0.7, "top_k": 40, "eos_token_id": [1, 6]}
        >>> SamplingParams.from_generation_config(config, temperature=0)
        SamplingParams(temperature=0.0, top_k=40, stop_token_ids=(1, 6))
        """
        fields = sources.generation_config_fields(config, FIELD_NAMES)
        eos_token_ids = fields.pop("stop_token_ids", ())
        params = cls.from_dict(fields, **overrides)
        if params.ignore_eos:
            return params
        return params.replace(stop_token_ids=tuple(dict.fromkeys((*eos_token_ids, *params.stop_token_ids))))

    @classmethod
    def from_preset(cls, name_or_path: str | os.PathLike[str], /, **overrides: Any) -> Self:
        """From a shipped preset's name, or the path of a TOML file of fields.

        >>> SamplingParams.from_preset("greedy", max_tokens=16)
        SamplingParams(temperature=0.0, max_tokens=16)
        """
        return cls.from_dict(sources.preset_fields(name_or_path), **overrides)

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as plain data that `from_dict` takes back.

        >>> SamplingParams(top_k=40, structured_outputs=StructuredOutputsParams(regex="a+")).changed()
        {'top_k': 40, 'structured_outputs': {'regex': 'a+'}}
        """
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        changed = {field.name: value for field, value in values if value != field.default}
        if form := changed.get("structured_outputs"):
            changed["structured_outputs"] = sources.given(vars(form), "structured_outputs")
        return changed

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Only those are checked again, so long lists cost nothing."""
        if type(self) is not SamplingParams:  # A subclass may have fields and checks of its own.
            return dataclasses.replace(self, **changes)
        for name in changes.keys() - _FIELDS.keys():
            raise TypeError(f"replace() got an {suggestions.unknown('parameter', name, FIELD_NAMES)}")
        params = copy.copy(self)
        for name in ("logit_bias", "extra_args"):  # The other fields cannot be changed in place.
            object.__setattr__(params, name, copy.copy(getattr(self, name)))
        params._set_checked(changes)
        return params

    def for_sampler(self, tokenizer: token_lookups.Tokenizer | None = None) -> Self:
        """The parameters of one row of a `Sampler`: text turned into ids, and the host's fields left out.

        The caller remains in charge of `n`, `stop` and the form of the output. `bad_words` and
        `dry_sequence_breakers` need the tokenizer. A grammar or a thinking budget is refused, not left out.

        >>> SamplingParams(n=4, top_k=50, stop="END").for_sampler()
        SamplingParams(top_k=50)
        """
        defaults = {name: getattr(SamplingParams, name) for name in HOST_FIELDS}
        changes = {name: default for name, default in defaults.items() if getattr(self, name) != default}
        for name in CONTROLLER_FIELDS:
            if name in changes:
                raise ValueError(
                    f"{name} needs a controller, which a Sampler does not run; use an Engine, "
                    f"or enforce it in your own loop and call replace({name}=None) first"
                )
        if self.bad_words or self.dry_sequence_breakers:
            if tokenizer is None:
                name = "bad_words" if self.bad_words else "dry_sequence_breakers"
                raise ValueError(f"{name} is text, so turning it into ids needs for_sampler(tokenizer)")
            if (longest := max(map(len, self.bad_words), default=0)) > _LONGEST_BAD_WORD:
                raise ValueError(
                    f"each of bad_words must be at most {_LONGEST_BAD_WORD} characters, got {longest}"
                )
            words, texts = dict.fromkeys(self.bad_words), dict.fromkeys(self.dry_sequence_breakers)
            banned = (ids for word in words for ids in token_lookups.spellings(tokenizer, word))
            breakers = (token_lookups.ids_containing(tokenizer, text) for text in texts)
            changes["bad_token_sequences"] = tuple(dict.fromkeys((*self.bad_token_sequences, *banned)))
            changes["dry_sequence_breaker_ids"] = sorted(set(self.dry_sequence_breaker_ids).union(*breakers))
        return self.replace(**changes) if changes else self


SamplingParams.__init__ = vllm_options.SAMPLING_PARAMS(SamplingParams.__init__)  # type: ignore[method-assign]

_FIELDS = {field.name: field for field in dataclasses.fields(SamplingParams)}
FIELD_NAMES = tuple(_FIELDS)
