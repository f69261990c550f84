"""The Controller interface: what a controller is told, and what it can answer."""

import copy
import dataclasses
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from jaxtyping import Int32
from numpy.typing import ArrayLike

from jax_sampling._util import checks
from jax_sampling._util.token_lookups import Tokenizer, encode_piece
from jax_sampling.controllers.logprobs import TokenLogprobs
from jax_sampling.ops.arrays.masks import pack_bitmask
from jax_sampling.params import SamplingParams

type Bitmask = Int32[np.ndarray, " words"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Context:
    """What a controller knows of its request. All copies of the controller share it."""

    tokenizer: Tokenizer
    prompt_ids: tuple[int, ...]
    params: SamplingParams
    stop_token_ids: frozenset[int]
    """Every id that ends the sequence: the request's stop ids and, unless it ignores them, the EOS ids."""
    is_last: bool = True
    """False for a controller that another one follows in a `Chain`."""

    def __repr__(self) -> str:
        return (
            f"Context({len(self.prompt_ids)} prompt tokens, vocab_size={self.vocab_size}, "
            f"stop_token_ids={sorted(self.stop_token_ids)}, is_last={self.is_last})"
        )

    @property
    def vocab_size(self) -> int:
        """How many token ids there are."""
        return len(self.tokenizer.token_bytes)

    def encode(self, text: str) -> list[int]:
        """The tokens of a piece of text in mid-output, with no BOS and no space put before it."""
        return encode_piece(self.tokenizer, text)

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of some tokens. Half a character becomes U+FFFD."""
        return b"".join(self.tokenizer.token_bytes[i] for i in token_ids).decode(errors="replace")

    def allow(self, token_ids: Iterable[int]) -> Bitmask:
        """A bitmask that allows only these tokens."""
        return pack_bitmask(checks.token_ids("the bitmask", token_ids, self.vocab_size), self.vocab_size)

    def forbid(self, token_ids: Iterable[int]) -> Bitmask:
        """A bitmask that allows all but these tokens."""
        return ~self.allow(token_ids)

    def copy_of[Copied](self, controller: Copied) -> Copied:
        """A deep copy that shares this context and the tokenizer's tables."""
        shared = (self.tokenizer, self.tokenizer.token_bytes, self.tokenizer.special_token_ids)
        return copy.deepcopy(controller, {id(part): part for part in shared})

    def __deepcopy__(self, memo: dict[int, object]) -> "Context":
        return self


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """What the last step did to the output: it took `removed` tokens off the end, then appended `added`."""

    removed: int = 0
    added: tuple[int, ...] = ()
    sampled: int | None = None
    """The token drawn, if any. If a splice took it back at once, neither `removed` nor `added` counts it."""
    branch: int | None = None
    """Just after a fork, which branch this copy steers."""
    logprobs: TokenLogprobs | None = None
    """Those of the `sampled` token, if the `Sample` that drew it asked for them."""

    def apply(self, output_ids: list[int]) -> None:
        """Brings a controller's own list of the output up to date.

        >>> output_ids = [4, 5, 6]
        >>> Step(removed=2, added=(9,)).apply(output_ids)
        >>> output_ids
        [4, 9]
        """
        output_ids[len(output_ids) - self.removed :] = self.added


@dataclasses.dataclass(frozen=True)
class Splice:
    """Remove the last `backtrack` tokens, then append `token_ids`. An empty one waits a step.

    Within a `Sample` it applies after the sampled token is appended, if that token is in `when` or `when`
    is empty. So there a `backtrack` of 0 keeps the sampled token, and 1 replaces it.
    """

    token_ids: Sequence[int] = ()
    _: dataclasses.KW_ONLY
    backtrack: int = 0
    when: Collection[int] = ()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """Draw the next token, then apply the first splice that matches it."""

    bitmask: ArrayLike | None = None
    """int32 words, least significant bit first, 1 for allowed. Ids beyond the last word are forbidden."""
    bias: ArrayLike | None = None
    """A number for each id, added to its logit. -inf bans the token."""
    temperature: float | None = None
    """Replaces the request's temperature until it is changed again. 0 is greedy."""
    splices: Sequence[Splice] = ()
    """Edits that depend on the token drawn. The first whose `when` holds that token is applied."""
    logprobs: int | None = None
    """Asks for this draw's `Step.logprobs`, with this many top entries. The output does not get them."""
    entropy: bool = False
    """Asks for `Step.logprobs` with the entropy in it."""

    def __repr__(self) -> str:
        shown = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not field.default:
                is_array = field.name in ("bitmask", "bias")
                shown.append(f"{field.name}={f'<shape {np.shape(value)}>' if is_array else repr(value)}")
        return f"Sample({', '.join(shown)})"


@dataclasses.dataclass(frozen=True)
class Fork:
    """Go on as several sequences, each with a copy of the controller. `Step.branch` tells them apart."""

    branches: int


@dataclasses.dataclass(frozen=True)
class Stop:
    """End the sequence, with the finish reason `stop`."""


@dataclasses.dataclass(frozen=True)
class Release:
    """Stop steering: the sequence goes on freely, or under the next controller of a `Chain`."""


type Action = Sample | Splice | Fork | Stop | Release


class Controller:
    """Steers one sequence, token by token. Override `step`, and the other methods as needed.

    `step` is told what has happened, and answers with what to do next: `Sample`, `Splice`, `Fork`, `Stop` or
    `Release`. This one writes the start of the answer itself, and leaves the rest to the model:

    >>> import numpy as np
    >>> import jax_sampling as js
    >>> from examples.scripted_model import ScriptedModel
    >>> from jax_sampling.controllers import Controller, Release, Splice
    >>> class StartWithX(Controller):
    ...     def start(self, context):
    ...         self.opening = context.encode("x")
    ...
    ...     def step(self, last):
    ...         return Release() if last.added else Splice(self.opening)
    >>> alphabet = ScriptedModel(lambda tokens: 1.0 * (np.arange(257) == tokens[-1] + 1))
    >>> params = js.SamplingParams(temperature=0, max_tokens=3)
    >>> with js.Engine(alphabet, max_batch_size=1, penalizers=(), truncations=()) as engine:
    ...     engine.generate(["abc"], params, controller=StartWithX())[0].outputs[0].text
    'xyz'

    The object given with a request is a template that is never changed: each child and each branch of a
    fork works on its own `copy.deepcopy`. Calls on one copy come one at a time, on a worker thread.
    `docs/controllers.md` is the manual.
    """

    supports_drafts: bool = False
    """Set this if `step` depends on the controller's own state alone, and changes nothing else. Draft
    tokens are then previewed on a copy, and the row can take part in speculative decoding."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def check(self, context: Context) -> None:
        """Called at admission, on the caller's thread. Raise `ValueError` to refuse the request."""

    def start(self, context: Context) -> Sequence[int] | None:
        """Called once, before the children are copied. May return a prompt to use in place of the given."""
        return None

    def step(self, last: Step) -> Action:
        """Called once for each step after the prefill, with what the step before it did."""
        raise NotImplementedError(f"{type(self).__name__} must define step()")

    def finish(self, last: Step, reason: str) -> None:
        """The last call, with whatever `step` has not been told: `stop`, `length`, `abort` or `error`."""
