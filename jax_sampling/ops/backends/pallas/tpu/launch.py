"""The TPU's one kernel. It reads eight rows in chunks, and draws their tokens after the last."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float

from jax_sampling.ops.arrays.masks import keep, num_words
from jax_sampling.ops.arrays.vocab import BLOCK, Vocab, num_blocks
from jax_sampling.ops.backends.pallas.kernel.task import Drawn, Ref, Settings, Summary, Task, Wide
from jax_sampling.ops.backends.pallas.tpu.draw import draw
from jax_sampling.ops.backends.pallas.tpu.dtypes import loadable
from jax_sampling.ops.backends.pallas.tpu.layout import LANES, ROWS, SEGMENT
from jax_sampling.ops.backends.pallas.tpu.reading import PAIR, Reading
from jax_sampling.ops.backends.pallas.tpu.rows import Memory, TpuRows

CHUNK_BYTES = 2 * 2**20
"""Of all the arrays together, at most. One chunk is copied in while another is read."""

MOST_PAIRS = 16
"""In a chunk, whose loop is unrolled."""

COMPILERS_BYTES = 6 * 2**20


class _Grid(NamedTuple):
    groups: int
    chunks: int
    chunk_width: int

    @classmethod
    def of(cls, wide: Wide) -> "_Grid":
        num_rows, width = wide.logits.shape
        itemsize = sum(each.dtype.itemsize for each in jax.tree.leaves(wide._replace(bitmask=None)))
        chunks = pl.cdiv(width, min(CHUNK_BYTES // (ROWS * PAIR * itemsize), MOST_PAIRS) * PAIR)
        return cls(pl.cdiv(num_rows, ROWS), chunks, pl.cdiv(width, chunks * PAIR) * PAIR)

    @property
    def blocks(self) -> int:
        return self.chunks * self.chunk_width // BLOCK

    def in_chunks(self, wide: Wide) -> Wide:
        plain, words = (
            pl.BlockSpec((ROWS, width), lambda group, index, _: (group, index))
            for width in (self.chunk_width, num_words(self.chunk_width))
        )
        # A chunk that is the same as the last is not copied again, so unwanted counts are never read.
        if_wanted = pl.BlockSpec(
            plain.block_shape, lambda group, index, on: (group * on[group], index * on[group])
        )
        specs = zip(wide, Wide(plain, words, plain, if_wanted), strict=True)
        return Wide._make(None if array is None else spec for array, spec in specs)

    def by_group(self, whole: Any) -> pl.BlockSpec:
        return pl.BlockSpec(
            (whole.shape[0] // self.groups, whole.shape[1]), lambda group, index, _: (group, 0)
        )


@partial(jax.jit, static_argnames=("task", "interpret"))
def launch(wide: Wide, settings: Settings, task: Task, interpret: Any) -> tuple[Drawn, Summary | None]:
    """`interpret` is a flag, or the parameters of the interpreter that simulates a TPU's memories."""
    (num_rows, width), grid = wide.logits.shape, _Grid.of(wide)
    if wide.tables is not None and task.has_slots:  # A TPU cannot copy one row out of a tile of eight.
        wide = wide._replace(tables=wide.tables.at[settings.slot].get(mode="clip"))
    spare_rows = 0, grid.groups * ROWS - num_rows
    table = jnp.pad(settings.packed(), (spare_rows, (0, 0)))
    penalizes = jnp.pad(settings.slot >= 0, spare_rows).reshape(-1, ROWS).any(-1).astype(jnp.int32)

    def result(rows: int) -> Any:
        varying = jax.typeof(wide.logits).manual_axis_type
        return jax.ShapeDtypeStruct((grid.groups * rows, LANES), jnp.float32, manual_axis_type=varying)

    tiles = pl.cdiv(grid.blocks, SEGMENT) * LANES
    results = [result(ROWS), Summary(result(tiles), result(tiles)) if task.summarizes else None]
    scratch: Any = [Memory.for_blocks(grid.blocks), Summary(*[pltpu.VMEM((tiles, LANES), jnp.float32)] * 2)]
    drawn, summary = pl.pallas_call(
        partial(_kernel, task=task, vocab=Vocab(task.vocab.size, grid.blocks * BLOCK), unroll=not interpret),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(grid.groups, grid.chunks),
            in_specs=[grid.in_chunks(wide), grid.by_group(table)],
            out_specs=jax.tree.map(grid.by_group, results),
            scratch_shapes=scratch,
        ),
        out_shape=results,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=4 * ROWS * grid.blocks * BLOCK + 2 * CHUNK_BYTES + COMPILERS_BYTES,
        ),
        interpret=interpret,
        name="draw",
    )(penalizes, jax.tree.map(loadable, wide), table)

    def by_block(values: Float[Array, "tiles 128"]) -> Float[Array, "rows blocks"]:
        values = values.reshape(grid.groups, -1, ROWS).swapaxes(1, 2).reshape(grid.groups * ROWS, -1)
        return values[:num_rows, : num_blocks(width)]

    return Drawn(*drawn[:num_rows].T[: len(Drawn._fields)]), jax.tree.map(by_block, summary)


def _kernel(
    penalizes: Ref,
    chunk: Wide,
    table: Ref,
    drawn: Ref,
    wanted_summary: Summary | None,
    memory: Memory,
    own_summary: Summary,
    *,
    task: Task,
    vocab: Vocab,
    unroll: bool,
) -> None:
    group, index = pl.program_id(0), pl.program_id(1)
    summary = wanted_summary if wanted_summary and task.summarizes == "edited" else own_summary
    model_summary = wanted_summary if task.summarizes == "model" else None

    def read(chunk: Wide) -> None:
        Reading(_settings(table), vocab, memory, summary, model_summary).read(chunk, index, unroll)

    if chunk.tables is None:
        read(chunk)
    else:
        with jax.named_scope("with_counts"):
            pl.when(penalizes[group] > 0)(partial(read, chunk))
        with jax.named_scope("without_counts"):
            pl.when(penalizes[group] == 0)(partial(read, chunk._replace(tables=None)))
    with jax.named_scope("after_last_chunk"):
        pl.when(index == pl.num_programs(1) - 1)(
            partial(_draw, TpuRows(memory), summary, table, vocab, drawn)
        )


def _draw(rows: TpuRows, summary: Summary, table: Ref, vocab: Vocab, drawn: Ref) -> None:
    """Each result goes to a lane of its own."""
    is_block = rows.block_ids < num_blocks(vocab.width)

    def by_block(ref: Ref) -> Array:
        segments = jnp.split(ref[...], ref.shape[0] // LANES)
        return jnp.concatenate([each.T for each in segments]).reshape(is_block.shape)

    maxima, masses = map(by_block, summary)
    packed, *others = draw(
        rows, Summary(keep(maxima, is_block), jnp.where(is_block, masses, 0.0)), _settings(table)
    )
    for lane, values in enumerate(others, 1):
        packed = jnp.where(rows.lanes == lane, values, packed)
    drawn[...] = packed


def _settings(table: Ref) -> Settings:
    return Settings.unpacked(
        lambda at: jnp.broadcast_to(table[:, at : at + 1], (ROWS, LANES)), table.shape[1]
    )
