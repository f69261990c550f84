"""Sampler: the stateful interface. It checks arguments here, and does its work in jitted programs."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jaxtyping import Float

from jax_sampling._util import checks, reprs
from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.arguments import ArrayInput, Shape
from jax_sampling.ops.arrays.modes import sending
from jax_sampling.ops.arrays.sharding import Layout
from jax_sampling.ops.arrays.trees import checked_parents
from jax_sampling.ops.arrays.vocab import MAX_WIDTH
from jax_sampling.ops.backends.registry import check_backend
from jax_sampling.ops.draw.logprobs import LogprobsMode
from jax_sampling.ops.draw.rejection import Rejection, check_rejection
from jax_sampling.params import SamplingParams
from jax_sampling.params.limits import Limits
from jax_sampling.params.truncations import TEMPERATURE, TRUNCATION_NAMES, checked_names
from jax_sampling.penalizers.base import Penalizer
from jax_sampling.penalizers.chain import DEFAULT_PENALIZERS, Chain
from jax_sampling.penalizers.stages import Setup
from jax_sampling.sampler import packing
from jax_sampling.sampler.per_device import Inputs
from jax_sampling.sampler.programs import Programs
from jax_sampling.sampler.reporting import Reporting
from jax_sampling.sampler.seeds import seeds_to_words
from jax_sampling.sampler.state import SamplerOutput, SamplerState


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws tokens for a batch in which each row is a request with its own `SamplingParams`.

    A sampler is frozen, hashable configuration, and its methods are pure functions over a `SamplerState`.
    `init` makes the state, `sample` draws from a model's logits, and `update` records what was drawn.
    Every method but `check` and `init` also traces inside a caller's `jit`, `scan` or `shard_map`.

    >>> sampler = Sampler(vocab_size=4, eos_token_ids=[2])
    >>> state = sampler.init([SamplingParams(temperature=0)], prompt_ids=[[1]], num_rows=2)
    >>> out = sampler.sample(state, np.array([[0.0, 1, 5, 2], [0, 0, 0, 0]]))
    >>> out.token_ids.tolist(), sampler.update(state, out.token_ids).finished.tolist()
    ([2, -1], [True, False])
    """

    vocab_size: int
    """The number of token ids that can be drawn."""
    _: dataclasses.KW_ONLY
    logits_width: int = None  # type: ignore[assignment]
    """The model's number of columns, `vocab_size` by default. Any beyond that are never drawn."""

    eos_token_ids: Sequence[int] = ()
    """The ids that finish a row, unless its request has `ignore_eos`."""
    penalizers: Sequence[Penalizer] = dataclasses.field(default=DEFAULT_PENALIZERS, compare=False)
    """The sampler goes by the attributes that they have now. After changing one, build a new sampler."""

    truncations: Sequence[str] = TRUNCATION_NAMES
    """Only these are compiled, and a request for another is refused. They keep their usual order."""

    limits: Limits = dataclasses.field(default_factory=Limits)
    """How much room each row has for lists, such as logit biases and stop ids. See `docs/limits.md`."""
    logprobs_mode: LogprobsMode = "raw"
    """Which distribution the reported logprobs describe, from the model's own ("raw") to the one that is
    drawn from ("processed"). See `docs/logprobs.md`.
    """
    backend: str = "auto"
    """The implementation of the draw. "auto" picks one for the platform. See `docs/accelerators.md`."""
    logits_sharding: NamedSharding | None = None
    """With the spec P(row axes, vocabulary axes). The state is split to match."""

    replicate_outputs: bool = True
    """Whether every device gets all rows of an output, or only those of its own logits."""

    _programs: Programs = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        vocab_size = checks.integer("vocab_size", self.vocab_size, 1, MAX_WIDTH)
        width = (
            vocab_size
            if self.logits_width is None
            else checks.integer("logits_width", self.logits_width, vocab_size, MAX_WIDTH)
        )
        eos_token_ids = checks.token_ids("eos_token_ids", self.eos_token_ids, vocab_size)
        penalizers = checks.items("penalizers", self.penalizers, "penalizers")
        if not isinstance(self.limits, Limits):
            raise TypeError(f"limits must be Limits, got {self.limits!r}")
        if self.logprobs_mode not in (modes := get_args(LogprobsMode)):
            raise ValueError(f"logprobs_mode must be one of {', '.join(modes)}, got {self.logprobs_mode!r}")
        layout, setup = Layout.of(self.logits_sharding), Setup(vocab_size, eos_token_ids, self.limits)
        check_backend(self.backend, layout.vocab(vocab_size, width))
        replicate = checks.boolean("replicate_outputs", self.replicate_outputs)
        packer = packing.Packer(setup, Chain.of(penalizers, setup), checked_names(self.truncations))
        programs = Programs(packer, width, layout, self.backend, self.logprobs_mode, replicate)
        vars(self).update(
            vocab_size=vocab_size,
            logits_width=width,
            eos_token_ids=eos_token_ids,
            penalizers=penalizers,
            truncations=packer.truncations,
            _programs=programs,
        )

    def __hash__(self) -> int:
        return hash(self._programs)

    def __repr__(self) -> str:
        usual = {"logits_width": self.vocab_size, "penalizers": DEFAULT_PENALIZERS, "limits": Limits()}
        fields = [field for field in dataclasses.fields(self) if field.repr]
        values = {
            field.name: (getattr(self, field.name), usual.get(field.name, field.default)) for field in fields
        }
        return reprs.call(
            self, **{name: value for name, (value, default) in values.items() if value != default}
        )

    def check(
        self,
        params: SamplingParams,
        prompt_length: int | None = None,
        *,
        prompt_ids: Sequence[int] | None = None,
    ) -> None:
        """Raises what `init` would raise for this request. It needs no device.

        With `prompt_length` in place of `prompt_ids`, the prompt's ids are left for `init` to check.
        """
        if prompt_ids is not None:
            length = len(checks.token_ids("prompt_ids", prompt_ids, self.vocab_size))
            if prompt_length not in (None, length):
                raise ValueError(f"prompt_length is {prompt_length}, but prompt_ids has {length} ids")
            prompt_length = length
        elif prompt_length is None:
            raise TypeError("check needs prompt_ids or prompt_length")
        prompt_length = checks.integer("prompt_length", prompt_length, 0)
        self._programs.packer.pack(params, prompt_length)

    def init(
        self,
        params: Sequence[SamplingParams],
        prompt_ids: Sequence[Sequence[int]] | None = None,
        *,
        output_ids: Sequence[Sequence[int]] | None = None,
        num_rows: int | None = None,
        attempts: Sequence[int] | None = None,
    ) -> SamplerState:
        """A new state, with a row for each request, then empty rows up to `num_rows`.

        `prompt_ids` has each request's prompt, for the penalizers that look at it.
        `output_ids` resumes sequences, exactly as updates would. Each value of `attempts` gives a row noise
        of its own: raise it to try a position again, as after a backtrack.
        """
        packer, layout = self._programs.packer, self._programs.layout
        params = checks.items("params", params, "SamplingParams")
        count = len(params)
        num_rows = count if num_rows is None else checks.integer("num_rows", num_rows, count)
        layout.here().check_rows("num_rows", num_rows)
        prompts = packing.read_sequences("prompt_ids", prompt_ids, count, self.vocab_size)
        outputs = packing.read_sequences("output_ids", output_ids, count, self.vocab_size)
        attempts = (
            (0,) * count
            if attempts is None
            else packing.one_for_each("attempts", attempts, count, "integers")
        )
        attempts = [checks.integer("each of attempts", attempt, 0, 2**32 - 1) for attempt in attempts]
        requests = [packer.pack(each, len(prompt)) for each, prompt in zip(params, prompts, strict=True)]
        padding = [0] * (num_rows - count)
        with sending():
            return self._programs.init(
                packer.stack(requests, num_rows),
                seeds_to_words([each.seed for each in params] + padding, layout.spans_processes),
                np.array(attempts + padding, np.uint32),
                packer.pad_prompts(params, prompts, num_rows),
                packing.pad_sequences(outputs, num_rows),
            )

    def restart(
        self, state: SamplerState, prompt_ids: ArrayInput, seeds: ArrayInput, where: ArrayInput | None = None
    ) -> SamplerState:
        """Starts all rows anew, or those in `where`, keeping their parameters. Unlike `init`, it traces.

        `prompt_ids` is `[rows, length]`, padded with -1, and `seeds` is `[rows, 2]`, as from `make_seeds`.
        """
        rows = _num_rows(state)
        prompt_ids = arguments.indices("prompt_ids", prompt_ids, self.vocab_size, (rows, "length"))
        where = None if where is None else arguments.flags("where", where, (rows,))
        return self._programs.restart(state, prompt_ids, arguments.words("seeds", seeds, (rows, 2)), where)

    def sample(
        self,
        state: SamplerState,
        logits: ArrayInput,
        bitmask: ArrayInput | None = None,
        *,
        bias: ArrayInput | None = None,
        temperature: ArrayInput | None = None,
        rows: ArrayInput | None = None,
        max_logprobs: int | None = None,
        logprob_token_ids: ArrayInput | None = None,
        entropy: bool = False,
        max_kept: int | None = None,
    ) -> SamplerOutput:
        """Draws a token for each row of `logits`. Only `update` moves on, so a second call repeats the draw.

        Args:
            logits: `[rows, logits_width]`, in float32, bfloat16 or float16.
            bitmask: int32 `[rows, words]`, least significant bit first, 1 for allowed.
            bias: `[rows, width]`, added to the logits.
            temperature: `[rows]`, in place of the rows' own. NaN keeps a row's own.
            rows: The state row of each logits row, or -1 for none.
            max_logprobs: Static. Report logprobs and ranks, with this many top entries.
            logprob_token_ids: `[rows, m]`, padded with -1. Report the logprobs of these ids.
            entropy: Static. Report the entropy. It follows `logprobs_mode`, as all logprobs do.
            max_kept: Static. Report the set that each token was drawn from, listing up to this many of it.
        """
        inputs = self._inputs(state, logits, bitmask, bias, temperature, rows)
        inputs = self._with_named(inputs, logprob_token_ids)
        return self._programs.sample(state, inputs, self._reporting(max_logprobs, entropy, max_kept))

    def verify(
        self,
        state: SamplerState,
        logits: ArrayInput,
        draft_ids: ArrayInput,
        draft_logprobs: ArrayInput | None = None,
        bitmask: ArrayInput | None = None,
        *,
        bias: ArrayInput | None = None,
        temperature: ArrayInput | None = None,
        rows: ArrayInput | None = None,
        parents: ArrayInput | None = None,
        max_depth: int | None = None,
        rejection: Rejection = "token",
        max_logprobs: int | None = None,
        logprob_token_ids: ArrayInput | None = None,
        entropy: bool = False,
        max_kept: int | None = None,
    ) -> SamplerOutput:
        """Judges the draft tokens of speculative decoding against the logits of the target model.

        It returns the accepted drafts and one more token, padded with -1 and ready for `update`.

        `draft_ids` is `[rows, k]`, padded with -1, and `logits`, `bitmask` and `bias` have k + 1 positions
        after the rows. Without `draft_logprobs`, the tokens are those of plain decoding with the same seed.
        With them (`[rows, k, width]`, what the drafts were drawn from), they have its distribution.

        Args:
            parents: `[rows, k]`, which makes the drafts a tree: each one's parent, by an index lower than
                its own, or -1 for the last real token. The output follows the accepted path.
            max_depth: Static. No draft of a tree is deeper, which makes a wide tree's penalties cheaper.
            rejection: Static. How drafts with `draft_logprobs` are judged: each "token" by itself, or as a
                "block", which on average accepts no fewer. Draw a block's drafts from `for_drafting`.
            logprob_token_ids: `[rows, m]`, or `[rows, k + 1, m]` for other ids at each position.
        """
        _check_verification(draft_logprobs, parents, max_depth, rejection)
        draft_ids = arguments.indices(
            "draft_ids", draft_ids, self.vocab_size, (_logits_rows(state, rows), "k")
        )
        num_rows, count = draft_ids.shape
        inputs = self._inputs(state, logits, bitmask, bias, temperature, rows, (num_rows, count + 1))
        if draft_logprobs is not None:
            draft_logprobs = arguments.floats(
                "draft_logprobs", draft_logprobs, (num_rows, count, inputs.logits.shape[-1])
            )
        depth = count if max_depth is None else min(max_depth, count)
        parents = None if parents is None else checked_parents(parents, draft_ids, max_depth)
        inputs = inputs._replace(draft_ids=draft_ids, draft_logprobs=draft_logprobs, parents=parents)
        inputs = self._with_named(inputs, logprob_token_ids)
        wanted = self._reporting(max_logprobs, entropy, max_kept)
        return self._programs.verify(state, inputs, wanted, rejection, depth)

    def for_drafting(self, state: SamplerState) -> SamplerState:
        """The same rows with noise for one block of drafts. Draw those from it, and then drop it.

        Block verification looks at drafts that it then discards. Drawing again with their noise, as `sample`
        would at the same positions of `state`, would bias the output.
        """
        _num_rows(state)
        return dataclasses.replace(state, seeds=self._programs.drafting_seeds(state))

    def log_distribution(
        self,
        state: SamplerState,
        logits: ArrayInput,
        bitmask: ArrayInput | None = None,
        *,
        bias: ArrayInput | None = None,
        temperature: ArrayInput | None = None,
        rows: ArrayInput | None = None,
    ) -> Float[Array, "rows width"]:
        """The log probabilities that `sample` draws from. A row that would give no token is all -inf."""
        return self._programs.log_distribution(
            state, self._inputs(state, logits, bitmask, bias, temperature, rows)
        )

    def apply_penalties(
        self,
        state: SamplerState,
        logits: ArrayInput,
        draft_ids: ArrayInput | None = None,
        bitmask: ArrayInput | None = None,
        *,
        bias: ArrayInput | None = None,
        rows: ArrayInput | None = None,
    ) -> Float[Array, "rows width"]:
        """The float32 logits after masks, biases and penalties, for stacks that draw or verify by themselves.

        With `draft_ids` `[rows, k]`, the logits are flat, `[rows * positions, width]` with k or k + 1
        positions, and each sees the drafts before it. NaN comes back as +inf, and an overflowed row as NaN.
        """
        if draft_ids is None:
            return self._programs.apply_penalties(
                state, self._inputs(state, logits, bitmask, bias, None, rows)
            )
        draft_ids = arguments.indices(
            "draft_ids", draft_ids, self.vocab_size, (_logits_rows(state, rows), "k")
        )
        num_rows, count = draft_ids.shape
        logits = arguments.floats(
            "logits", logits, (num_rows * (count + 1), "width"), (num_rows * count, "width")
        )
        inputs = self._inputs(state, logits, bitmask, bias, None, rows, (len(logits),))
        return self._programs.apply_penalties(state, inputs._replace(draft_ids=draft_ids))

    def update(
        self,
        state: SamplerState,
        token_ids: ArrayInput,
        *,
        rows: ArrayInput | None = None,
        donate: bool = False,
    ) -> SamplerState:
        """The state with `[rows]` or `[rows, n]` tokens appended to the outputs; -1 is no token.

        Args:
            rows: The state row of each row of `token_ids`, or -1 for none.
            donate: Reuse the old state's memory. That state cannot be used afterwards.
        """
        count = _logits_rows(state, rows)
        token_ids = arguments.indices("token_ids", token_ids, self.vocab_size, (count,), (count, "n"))
        if rows is not None:
            rows = arguments.indices("rows", rows, state.num_rows, distinct=True)
        return (self._programs.update_in_place if donate else self._programs.update)(state, token_ids, rows)

    def filter(self, state: SamplerState, keep_indices: ArrayInput) -> SamplerState:
        """Drops, reorders or copies rows: row i becomes old row `keep_indices[i]`; -1 gives an empty row."""
        return self._programs.filter(
            state, arguments.indices("keep_indices", keep_indices, _num_rows(state), ("rows",))
        )

    def merge(self, state: SamplerState, other: SamplerState) -> SamplerState:
        """A state with the rows of `state`, then those of `other`."""
        return self._programs.merge(state, other)

    def write(
        self, state: SamplerState, row_indices: ArrayInput, other: SamplerState, *, donate: bool = False
    ) -> SamplerState:
        """Replaces rows of `state`: row i of `other` goes to `row_indices[i]`, or nowhere if that is -1.

        The number of rows stays, so a running batch can take in requests. `donate` is as in `update`.
        """
        row_indices = arguments.indices(
            "row_indices", row_indices, _num_rows(state), (_num_rows(other),), distinct=True
        )
        return (self._programs.write_in_place if donate else self._programs.write)(state, row_indices, other)

    def _reporting(self, max_logprobs: int | None, entropy: bool, max_kept: int | None) -> Reporting:
        return Reporting(
            self.logprobs_mode,
            None
            if max_logprobs is None
            else checks.integer("max_logprobs, which is static,", max_logprobs, 0),
            checks.boolean("entropy, which is static,", entropy),
            None if max_kept is None else checks.integer("max_kept, which is static,", max_kept, 1),
        )

    def _with_named(self, inputs: Inputs, named_ids: ArrayInput | None) -> Inputs:
        if named_ids is None:
            return inputs
        leading = inputs.logits.shape[:-1]
        shapes: list[Shape] = [(*leading[:axes], "m") for axes in range(1, len(leading) + 1)]
        return inputs._replace(
            named_ids=arguments.indices("logprob_token_ids", named_ids, self.vocab_size, *shapes)
        )

    def _inputs(
        self,
        state: SamplerState,
        logits: Any,
        bitmask: Any,
        bias: Any,
        temperature: Any,
        rows: Any,
        leading: tuple[int, ...] | None = None,
    ) -> Inputs:
        count = _logits_rows(state, rows)
        leading = leading or (count,)
        width = self._programs.layout.caller_width(self.logits_width)
        logits = arguments.floats("logits", logits, (*leading, width))
        if bitmask is not None:
            bitmask = arguments.words("bitmask", bitmask, (*leading, "words"))
        if bias is not None:
            bias = arguments.floats(
                "bias", bias, (*leading, "width" if width == self.logits_width else width)
            )
            if bias.shape[-1] < min(self.vocab_size, width):
                raise ValueError(
                    f"bias must have shape {(*leading, self.vocab_size)} or be wider, got {bias.shape}"
                )
        if temperature is not None:
            temperature = arguments.numbers("temperature", temperature, (count,))
            arguments.require(
                "temperature",
                temperature,
                f"{TEMPERATURE.range}, or NaN",
                lambda given: TEMPERATURE.range.holds(given) | np.isnan(given),
            )
        if rows is not None:
            rows = arguments.indices("rows", rows, state.num_rows)
        return Inputs(logits, bitmask, bias, temperature, rows)


def reporting(sampler: Sampler, **options: Any) -> Sampler:
    """With another `logprobs_mode` or `replicate_outputs`. `replace` would read the penalizers anew."""
    other = copy.copy(sampler)
    vars(other).update(options, _programs=dataclasses.replace(sampler._programs, **options))
    return other


def _num_rows(state: SamplerState) -> int:
    if not isinstance(state, SamplerState):
        raise TypeError(f"state must be a SamplerState, got {type(state).__name__}")
    return state.num_rows


def _logits_rows(state: SamplerState, rows: ArrayInput | None) -> int:
    num_rows = _num_rows(state)
    return num_rows if rows is None else len(arguments.integers("rows", rows, ("rows",)))


def _check_verification(
    draft_logprobs: Any, parents: Any, max_depth: int | None, rejection: Rejection
) -> None:
    check_rejection(rejection)
    if parents is not None and (draft_logprobs is not None or rejection == "block"):
        raise ValueError(
            "parents cannot go with draft_logprobs or rejection='block', which are for chains; "
            "a tree is exact without them"
        )
    if rejection == "block" and draft_logprobs is None:
        raise ValueError("rejection='block' needs draft_logprobs")
    if max_depth is not None:
        checks.integer("max_depth, which is static,", max_depth, 1)
        if parents is None:
            raise ValueError("max_depth is for trees, so it needs parents")
