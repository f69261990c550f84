"""Reporting: what a call wants to know beside its tokens, and how that becomes a `SamplerOutput`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jax_sampling.ops.arrays.masks import keep
from jax_sampling.ops.backends.general.kept_sets import kept_sets
from jax_sampling.ops.backends.interface import Backend
from jax_sampling.ops.draw.batch import Batch
from jax_sampling.ops.draw.logprobs import Asked, LogprobsMode, Report
from jax_sampling.ops.draw.outcome import Outcome
from jax_sampling.ops.draw.status import Status
from jax_sampling.sampler.state import SamplerOutput

type Drawing = Callable[[LogprobsMode, Asked | None], Outcome]
"""Draws a batch's tokens, as `Backend.sample` does."""


class Reporting(NamedTuple):
    """It is static, and what it leaves out is not compiled."""

    mode: LogprobsMode
    max_logprobs: int | None
    entropy: bool
    max_kept: int | None

    def output(
        self,
        backend: Backend,
        batch: Batch,
        drawing: Drawing,
        named_ids: Int[Array, "rows m"] | None,
        limits: Callable[[], Float[Array, " rows"]],
    ) -> SamplerOutput:
        """`limits` loads the number of top entries that each row asks for."""
        asked, kept = self._asked(named_ids), None
        if self.max_kept is None:
            draw, report = drawing(self.mode, asked)
        else:
            # The kept set is the processed top entries, so in that mode one report serves both.
            shared = asked if asked and self.mode == "processed" else Asked(0)
            count = max(shared.max_logprobs, self.max_kept + 1)
            draw, report = drawing(
                "processed", dataclasses.replace(shared, max_logprobs=count, top_logits=True)
            )
            assert report is not None
            kept = kept_sets(backend.worker, batch, draw.token_ids, report, self.max_kept)
            if asked and self.mode != "processed":
                report = backend.report(batch, self.mode, draw.token_ids, asked)
        output = SamplerOutput(draw.token_ids, draw.status, kept=kept)
        return output if report is None else self._with_report(output, report, limits)

    def _asked(self, named_ids: Int[Array, "rows m"] | None) -> Asked | None:
        if self.max_logprobs is None and named_ids is None and not self.entropy:
            return None
        return Asked(self.max_logprobs or 0, named_ids, self.entropy)

    def _with_report(
        self, output: SamplerOutput, report: Report, limits: Callable[[], Float[Array, " rows"]]
    ) -> SamplerOutput:
        output = dataclasses.replace(output, named_logprobs=report.named_logprobs, entropy=report.entropy)
        if (count := self.max_logprobs) is None:
            return output
        listed = jnp.arange(count) < limits()[:, None]
        return dataclasses.replace(
            output,
            logprobs=report.logprobs,
            ranks=report.ranks,
            top_token_ids=jnp.where(listed, report.top_token_ids[:, :count], -1),
            top_logprobs=keep(report.top_logprobs[:, :count], listed),
        )


_BLANKS = {
    "token_ids": -1,
    "status": Status.EMPTY.value,
    "logprobs": -jnp.inf,
    "top_token_ids": -1,
    "top_logprobs": -jnp.inf,
    "named_logprobs": -jnp.inf,
    "temperature": 1,
}
"""By field name, of a `SamplerOutput` or its `KeptSets`. The others are 0."""


def no_output(like: SamplerOutput) -> SamplerOutput:
    return jax.tree.map_with_path(
        lambda path, values: jnp.full_like(values, _BLANKS.get(path[-1].name, 0)), like
    )
