"""KernelBackend: kernels draw every row, and the general route redoes those that use a rare feature."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from jax import Array
from jaxtyping import Float

from jax_sampling.ops.backends.pallas import platforms
from jax_sampling.ops.backends.pallas.kernel.task import (
    KERNEL_TRUNCATIONS,
    WIDEST,
    KernelResult,
    Summarized,
    Task,
)
from jax_sampling.ops.backends.pallas.logprobs import Reporter
from jax_sampling.ops.backends.xla.backend import XlaBackend
from jax_sampling.ops.backends.xla.hard_rows import redo_in_groups
from jax_sampling.ops.backends.xla.reader import Reader
from jax_sampling.ops.draw.batch import Batch
from jax_sampling.ops.draw.logprobs import Asked, LogprobsMode
from jax_sampling.ops.draw.outcome import Extras, Outcome
from jax_sampling.ops.draw.rejection import Proposals


class KernelBackend(XlaBackend):
    """Rejecting a draft takes the whole of two distributions, so steps that do are left to the base class."""

    max_width = WIDEST
    takes_split_vocab = False
    passes_check_vma = False  # The interpreter of the TPU's kernel does not.

    launch: ClassVar[Callable[..., KernelResult]]

    @classmethod
    def prepare(cls) -> None:
        platforms.load_pallas()

    def sample(
        self, batch: Batch, mode: LogprobsMode, asked: Asked | None, proposals: Proposals | None = None
    ) -> Outcome:
        """If the kernels do the whole step, their results are final, and XLA launches nothing else."""
        is_whole_step = (
            asked is None and proposals is None and not batch.can_have_rare_rows(KERNEL_TRUNCATIONS)
        )
        if is_whole_step and batch.state is not None:
            return self._run_kernels(batch, None, batch.rules.temperature).draw, None
        return super().sample(batch, mode, asked, proposals)

    def draw_from_kept(self, batch: Batch, extras: Extras) -> Outcome:
        if extras.proposals is not None:
            return super().draw_from_kept(batch, extras)
        asked, temperature = extras.asked, batch.rules.temperature
        draw, support, summary = self._run_kernels(batch, None if asked is None else "edited", temperature)
        logprobs = None
        if asked is not None:
            assert support is not None and summary is not None
            reporter = Reporter(Reader.of(batch.source, self.worker), summary, temperature, asked)
            logprobs = reporter.on_kept(draw.token_ids, support, batch.rules)
        return self._redo_rare_rows(batch, extras, (draw, logprobs))

    def draw_with_model_logprobs(
        self, batch: Batch, extras: Extras, temperature: Float[Array, " rows"], asked: Asked
    ) -> Outcome:
        if extras.proposals is not None:
            return super().draw_with_model_logprobs(batch, extras, temperature, asked)
        draw, _, summary = self._run_kernels(batch, "model", temperature)
        assert summary is not None
        draw, _ = self._redo_rare_rows(batch, extras, (draw, None))
        reporter = Reporter(self._model_reader(batch.source.logits), summary, temperature, asked)
        return draw, reporter.on_all(draw.token_ids)

    def _run_kernels(
        self, batch: Batch, summarized: Summarized, temperature: Float[Array, " rows"]
    ) -> KernelResult:
        task = Task(self.vocab, batch.source.slots.indices is not None, summarized)
        return type(self).launch(batch, temperature, task)

    def _redo_rare_rows(self, batch: Batch, extras: Extras, outcome: Outcome) -> Outcome:
        if not batch.can_have_rare_rows(KERNEL_TRUNCATIONS):
            return outcome
        rare = batch._replace(live=batch.live & batch.rare_rows(KERNEL_TRUNCATIONS))
        return redo_in_groups(self.worker, rare.live, partial(self.general_outcome, rare, extras), outcome)


class TpuBackend(KernelBackend):
    launch = staticmethod(platforms.launch_on_tpu)


class GpuBackend(KernelBackend):
    launch = staticmethod(platforms.launch_on_gpu)

    @classmethod
    def prepare(cls) -> None:
        if lack := platforms.lacked_by_jax():
            raise ValueError(f"backend 'pallas_gpu' needs {lack}; upgrade it, or use 'auto'")
        super().prepare()


class PallasBackend(KernelBackend):
    launch = staticmethod(platforms.launch_own)
