"""Drafts in the engine: who gets them, where they go in the forward pass, and which were accepted."""

import dataclasses
import itertools
from collections import abc

import numpy as np
from jaxtyping import Array, Float, Int32

from jax_sampling._util import checks
from jax_sampling.controllers import ControllerRunner, Edit, Plan
from jax_sampling.engine.device.batch import Rows, RunningBatch
from jax_sampling.engine.drafting.drafters import Drafter, DraftRow
from jax_sampling.engine.outputs.statistics import Statistics
from jax_sampling.engine.requests.schedule import Feed
from jax_sampling.engine.requests.sequence import Sequence, common_length
from jax_sampling.sampler import Sampler


@dataclasses.dataclass(frozen=True)
class Proposal:
    """One step's drafts. With none at all, the step is a plain one and pays nothing for them."""

    token_ids: abc.Mapping[Sequence, list[int]] = dataclasses.field(default_factory=dict)
    num_drafts: int | None = None
    logprobs: Float[Array, "rows num_drafts width"] | None = None

    @property
    def num_positions(self) -> int:
        return (self.num_drafts or 0) + 1

    def feeds(self, rows: Rows, sampled: abc.Mapping[Sequence, Feed]) -> abc.Iterator[Feed]:
        """Each row's feed and then its drafts, with their logits at the start of the row's positions."""
        for first, sequence in zip(itertools.count(0, self.num_positions), rows):
            if sequence is not None:
                slot, start, token_ids, _, drawn_row = sampled[sequence]
                drafts = self.token_ids.get(sequence, [])
                yield Feed(slot, start, token_ids + drafts, range(first, first + 1 + len(drafts)), drawn_row)

    def draft_ids(self, rows: Rows, plan: Plan) -> Int32[np.ndarray, "rows num_drafts"] | None:
        """The drafts to verify, which include the one at which a controller's preview stopped.

        Leaving a draft out for what it is would bias rejection sampling. It stays, and `Draws` drops the
        token after it, which has no mask.
        """
        if self.num_drafts is None:
            return None
        draft_ids = np.full((len(rows), self.num_drafts), -1, np.int32)
        for row, sequence in enumerate(rows):
            if sequence is not None and sequence in self.token_ids:
                drafts = self.token_ids[sequence][: plan.draft_counts[row] + 1]
                draft_ids[row, : len(drafts)] = drafts
        return draft_ids

    def commit(self, edits: abc.Mapping[Sequence, Edit], statistics: Statistics) -> None:
        """Counts the accepted drafts, which the model has cached already."""
        for sequence, drafts in self.token_ids.items():
            if (edit := edits.get(sequence)) and edit.num_sampled:
                accepted = common_length(drafts, list(edit.token_ids[: edit.num_sampled]))
                if sequence.slot is not None:
                    sequence.num_cached += accepted
                statistics.drafted_tokens += len(drafts)
                statistics.accepted_tokens += accepted


@dataclasses.dataclass
class Speculator:
    """Asks the drafter, if there is one, on behalf of the rows that can take drafts."""

    drafter: Drafter | None
    sampler: Sampler
    batch: RunningBatch
    controllers: ControllerRunner

    def propose(self, rows: Rows) -> Proposal:
        """A row's drafts depend on that row alone, or its tokens under rejection sampling would not."""
        if self.drafter is None:
            return Proposal()
        num_drafts = self.drafter.num_tokens
        asked: dict[Sequence, DraftRow] = {}
        for row, sequence in enumerate(rows):
            if sequence is not None and sequence.slot is not None and self._takes_drafts(sequence):
                room = min(num_drafts, sequence.end - len(sequence.token_ids) - 1)
                if room > 0:
                    asked[sequence] = DraftRow(row, sequence.slot, sequence.token_ids, room)
        if not asked:
            return Proposal()
        drafts = self.drafter.propose(list(asked.values()), self.sampler, self.batch.running.read())
        token_ids = {}
        for sequence, (row, _, _, room) in asked.items():
            if given := checks.token_ids("the drafts", drafts.token_ids.get(row), self.sampler.vocab_size):
                token_ids[sequence] = list(given[:room])
        return Proposal(token_ids, num_drafts, drafts.logprobs) if token_ids else Proposal()

    def _takes_drafts(self, sequence: Sequence) -> bool:
        if sequence.request.is_duplex:
            return False
        return sequence not in self.controllers or self.controllers.takes_drafts(sequence)
