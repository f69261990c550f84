"""SlotPool: the one owner of a sampler's state, for a stack whose requests come and go."""

import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int32

from jax_sampling._util import checks
from jax_sampling._util.compile_notices import CompileNotices
from jax_sampling.ops.arrays import arguments
from jax_sampling.ops.arrays.arguments import ArrayInput
from jax_sampling.ops.arrays.modes import sending
from jax_sampling.ops.arrays.sharding import Layout
from jax_sampling.params import SamplingParams
from jax_sampling.sampler.sampler import Sampler
from jax_sampling.sampler.slot_table import SlotTable
from jax_sampling.sampler.state import SamplerOutput, SamplerState

ADMITTED_AT_ONCE = 4
"""New rows are made in groups of one size, so that no number of arrivals compiles anything."""


class _Arrival(NamedTuple):
    params: SamplingParams
    prompt_ids: tuple[int, ...]
    output_ids: tuple[int, ...]


class SlotPool:
    """Owns a sampler's state for a server whose requests come and go. `docs/slot-pool.md` is the manual.

    It keeps each request in one row of the state, its slot, wherever its logits come in a step's batch. Here
    one request moves from the first row to the second, and its penalty follows it:

    >>> pool = SlotPool(Sampler(vocab_size=4), num_slots=2)
    >>> pool.admit(SamplingParams(temperature=0, frequency_penalty=2), prompt_ids=[1], request_id="a")
    0
    >>> logits = np.array([[9.0, 8, 0, 0], [9, 8, 0, 0]], np.float32)
    >>> pool.step(logits, ["a", None]).token_ids.tolist(), pool.step(logits, [None, "a"]).token_ids.tolist()
    ([0, -1], [-1, 1])
    >>> pool.release("a")

    `admit` and `release` only take note. The state changes inside `step` and `run`, under a lock, and its
    memory is reused. So any thread may call any method, and calls take effect in the order they were made.
    """

    def __init__(self, sampler: Sampler, num_slots: int) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be a Sampler, got {type(sampler).__name__}")
        self.sampler, self.num_slots = sampler, checks.integer("num_slots", num_slots, 1)
        self._split = Layout.of(sampler.logits_sharding).here()
        self._split.check_rows("num_slots", self.num_slots)
        self._table = SlotTable(self.num_slots, self._split.row_shards)
        self._state = sampler.init([], num_rows=self.num_slots)
        self._sharding = self._state.live.sharding
        if self._split.mesh is None:  # JAX compiles anew for an array that has become committed to a device.
            self._state = jax.device_put(self._state, self._sharding)
        self._admissions: dict[int, _Arrival] = {}
        self._has_releases = self._is_lent = False
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<SlotPool: {self.num_free} of {self.num_slots} slots free>"

    def __contains__(self, request_id: Hashable) -> bool:
        return request_id in self._table

    @property
    def num_free(self) -> int:
        """How many slots no request holds."""
        return int((~self._table.taken).sum())

    def admit(
        self,
        params: SamplingParams,
        prompt_ids: Sequence[int] = (),
        output_ids: Sequence[int] = (),
        *,
        request_id: Hashable = None,
        slot: int | None = None,
        shard: int | None = None,
    ) -> int:
        """Gives a request a slot, and returns that. A request that is refused leaves the pool as it was.

        Args:
            output_ids: The output so far of a request that resumes after preemption.
            request_id: Any hashable name to step and release it by. Without one, use the slot.
            slot: For a stack that numbers its own slots. It replaces an earlier request that had no id.
            shard: The row shard, or data-parallel rank, that will compute the request's logits. On any other
                the tokens are the same, but state travels in each step. By default, the emptiest one.
        """
        vocab_size = self.sampler.vocab_size
        prompt_ids = checks.token_ids("prompt_ids", prompt_ids, vocab_size)
        output_ids = checks.token_ids("output_ids", output_ids, vocab_size)
        self.sampler.check(params, len(prompt_ids))
        with self._lock:
            slot = self._table.take(request_id, slot, shard)
            self._admissions[slot] = _Arrival(params, prompt_ids, output_ids)
        return slot

    def release(self, request_id: Hashable = None, *, slot: int | None = None) -> None:
        """Frees the slot of a request that has ended or is preempted. One that sits a step out keeps it."""
        with self._lock:
            self._admissions.pop(self._table.free(request_id, slot), None)
            self._has_releases = True

    def slots_of(self, request_ids: Sequence[Hashable]) -> Int32[np.ndarray, " rows"]:
        """Each request's slot, and -1 for None."""
        with self._lock:
            return self._table.slots_of(request_ids)

    def step(
        self,
        logits: ArrayInput,
        request_ids: Sequence[Hashable] | None = None,
        *,
        slots: ArrayInput | None = None,
        **options: Any,
    ) -> SamplerOutput:
        """Draws for each row of `logits`, and appends the tokens to their requests.

        Args:
            request_ids: Whose each row is. None for a row whose token would be thrown away: padding, or a
                prefill chunk that is not the last.
            slots: The same by slot, with -1 for none.
            options: Those of `Sampler.sample`, or with `draft_ids` those of `Sampler.verify`.
        """
        if (request_ids is None) == (slots is None):
            raise TypeError("give either request_ids or slots, to say whose each row of logits is")
        if isinstance(logits, jax.core.Tracer):
            raise TypeError("step cannot be traced; use advance there, in a function that you give to run")
        with self._lock, sending(logits, slots, *options.values()):
            if request_ids is not None:
                slots = self._table.slots_of(request_ids)
            else:
                slots = arguments.indices("slots", slots, self.num_slots, ("rows",), distinct=True)
                if isinstance(slots, np.ndarray):
                    self._table.check_taken(slots)
            logits = self._placed(logits)
            if len(slots) != len(logits):
                raise ValueError(
                    f"logits has {len(logits)} rows, but a request or slot is given for {len(slots)}"
                )
            return self.run(self.advance, logits, slots, **options)

    def run[T](self, function: Callable[..., tuple[SamplerState, T]], /, *args: Any, **kwargs: Any) -> T:
        """Lends the state to your own program, such as a jitted loop of `advance`.

        `function(state, *args, **kwargs)` returns the new state and a result, which `run` returns. It may
        donate the state, and must keep none of it.
        """
        with self._lock:
            self._catch_up()
            try:
                self._is_lent = True
                returned = function(self._state, *args, **kwargs)
            finally:
                self._is_lent = False
            state = returned[0] if isinstance(returned, tuple) and len(returned) == 2 else None
            if not isinstance(state, SamplerState) or state.num_rows != self.num_slots:
                raise TypeError(f"function must return (the pool's state, a result), got {returned!r:.100}")
            self._keep(state)
            return returned[1]

    def advance(
        self, state: SamplerState, logits: ArrayInput, slots: ArrayInput, **options: Any
    ) -> tuple[SamplerState, SamplerOutput]:
        """`step` as a function that traces: it returns the new state, and uses up the old one."""
        if (draft_ids := options.pop("draft_ids", None)) is None:
            output = self.sampler.sample(state, logits, rows=slots, **options)
        else:
            output = self.sampler.verify(state, logits, draft_ids, rows=slots, **options)
        return self.sampler.update(state, output.token_ids, rows=slots, donate=True), output

    def snapshot(self) -> SamplerState:
        """A copy of the state that later steps leave alone. It has a row for each slot."""
        return self.run(lambda state: (state, jax.tree.map(jnp.copy, state)))

    def warmup(
        self,
        batch_sizes: Sequence[int],
        dtype: DTypeLike = np.float32,
        variants: Callable[[int], Iterable[Mapping[str, Any]]] = lambda rows: [{}],
    ) -> None:
        """Compiles admission, release, and a step for each number of rows of logits. No request moves on.

        Args:
            dtype: That of the logits.
            variants: From a number of rows to the `options` of each kind of step that you will take.
        """
        sizes = [
            checks.integer("each of batch_sizes", size, 1)
            for size in checks.items("batch_sizes", batch_sizes, "integers")
        ]
        steps = [(rows, options) for rows in sizes for options in _options_of(variants, rows)]
        with self._lock, CompileNotices():
            self._has_releases = True
            self._catch_up()
            self._write({-1: _Arrival(SamplingParams(), (), ())})  # Unseeded, so hosts must agree on a seed.
            for rows, options in steps:
                drafts = options.get("draft_ids")
                positions = [] if drafts is None else [np.shape(drafts)[-1] + 1]
                with sending():
                    logits = self._placed(np.zeros((rows, *positions, self.sampler.logits_width), dtype))
                jax.block_until_ready(self.step(logits, [None] * rows, **options))

    def _keep(self, state: SamplerState) -> None:
        if isinstance(state.live, jax.core.Tracer):
            raise TypeError("a pool cannot be traced; give run your jitted function, and use advance in that")
        self._state = state

    def _catch_up(self) -> None:
        if self._is_lent:
            raise RuntimeError("the state is lent to run's function, which can use advance but not the pool")
        if self._state.live.is_deleted():
            raise RuntimeError(
                "the pool's state is lost: a function given to run used it up, and did not return a new one; "
                "make a new pool, and admit the requests again with their output_ids"
            )
        if self._has_releases:
            with sending():
                live = _still_live(self._state.live, self._table.taken.copy())
            self._keep(dataclasses.replace(self._state, live=live))
            self._has_releases = False
        while slots := list(self._admissions)[: self._group_size]:
            self._write({slot: self._admissions[slot] for slot in slots})
            for slot in slots:
                del self._admissions[slot]

    @property
    def _group_size(self) -> int:
        return math.ceil(ADMITTED_AT_ONCE / self._split.row_shards) * self._split.row_shards

    def _write(self, admissions: dict[int, _Arrival]) -> None:
        group = admissions.values()
        rows = self.sampler.init(
            [each.params for each in group],
            [each.prompt_ids for each in group],
            output_ids=[each.output_ids for each in group],
            num_rows=self._group_size,
        )
        slots = np.array([*admissions, *[-1] * (self._group_size - len(group))], np.int32)
        with sending():
            self._keep(self.sampler.write(self._state, slots, rows, donate=True))

    def _placed(self, logits: ArrayInput) -> Float[Array, "rows ... width"]:
        """Logits that come in another way than those of `warmup` would compile anew."""
        logits, width = arguments.logits(logits), self.sampler.logits_width
        if logits.ndim < 2 or logits.shape[-1] != width:
            raise ValueError(f"logits must have shape (rows, ..., {width}), got {logits.shape}")
        self._split.check_rows("the number of rows of logits", len(logits))
        sharding = self._sharding
        if (given := self.sampler.logits_sharding) is not None:
            rows, columns = (*given.spec, None, None)[:2]
            sharding = NamedSharding(given.mesh, PartitionSpec(rows, *[None] * (logits.ndim - 2), columns))
        elif isinstance(logits, jax.Array) and logits.devices() != sharding.device_set:
            raise ValueError(
                f"logits lie on {logits.devices()}, but the pool on {sharding.device_set}; give the Sampler "
                "their logits_sharding"
            )
        if isinstance(logits, np.ndarray):
            return jax.make_array_from_callback(logits.shape, sharding, logits.__getitem__)
        return jax.device_put(logits, sharding)


def _options_of(variants: Any, rows: int) -> tuple[Mapping[str, Any], ...]:
    if not callable(variants):
        raise TypeError(f"variants must be a function of the number of rows, got {variants!r:.100}")
    options = checks.items("what variants returns", variants(rows), "dicts of options")
    if not all(isinstance(each, Mapping) for each in options):
        raise TypeError(f"what variants returns must be a list of dicts of options, got {options!r:.100}")
    return options


@jax.jit
def _still_live(live: Bool[Array, " slots"], taken: Bool[Array, " slots"]) -> Bool[Array, " slots"]:
    return live & taken
