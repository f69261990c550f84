"""Compiles the kernels in each of their forms. An interpreter takes much that a compiler refuses."""

from functools import partial
from typing import Any, NamedTuple

import jax

from benchmarks.compiled.chips import absent_devices
from benchmarks.compiled.report import print_head, print_line
from jax_sampling.ops.arrays.masks import num_words
from jax_sampling.ops.arrays.slots import Slots
from jax_sampling.ops.arrays.vocab import Vocab
from jax_sampling.ops.backends.pallas import platforms
from jax_sampling.ops.backends.pallas.kernel.task import KERNEL_TRUNCATIONS, Summarized, Task
from jax_sampling.ops.draw.batch import Batch, Source
from jax_sampling.ops.draw.counts import Counts
from jax_sampling.ops.draw.rules import Rules

LAUNCHES = {"v5e": platforms.launch_on_tpu, "v6e": platforms.launch_on_tpu, "h100": platforms.launch_on_gpu}


class Form(NamedTuple):
    rows: int
    width: int
    dtype: str
    has_everything: bool
    """A bitmask, a bias, counts in slots, and drafts."""

    summarizes: Summarized


FORMS = [
    Form(1, 100, "float32", False, None),
    Form(13, 50_257, "float16", True, "model"),
    Form(300, 2**20, "bfloat16", True, "edited"),
]


def check_acceptance(chips: list[str]) -> list[str]:
    """The kernels alone, since the rest of a step takes far longer to compile."""
    faults = []
    print_head("Chip", "Rows", "Width", "Type", "Masks and counts", "Summary", "Result")
    for chip in chips:
        if chip == "h100" and (lack := platforms.lacked_by_jax()):
            print_line(chip, *[""] * len(Form._fields), f"they need {lack}")
            continue
        for form in FORMS:
            try:
                traced(chip, form, absent_devices(chip)[0]).lower().compile()
                print_line(chip, *form, "accepted")
            except Exception as error:
                print_line(chip, *form, "refused")
                faults.append(f"{chip} refuses {form}: {type(error).__name__}: {error!s:.2000}")
    return faults


def traced(chip: str, form: Form, device: Any) -> jax.stages.Traced:
    task = Task(Vocab(form.width, form.width), form.has_everything, form.summarizes)

    def make_type(dtype: str, *columns: int) -> Any:
        sharding = jax.sharding.make_single_device_sharding(device)
        return jax.ShapeDtypeStruct((form.rows, *columns), dtype, sharding=sharding)

    logits, live = make_type(form.dtype, form.width), make_type("bool")
    source = Source(logits)
    if form.has_everything:
        bitmask = make_type("int32", num_words(form.width))
        counts = Counts(make_type("float32", 4), make_type("uint16", form.width), live)
        source = Source(logits, bitmask, logits, counts, Slots(make_type("int32")), make_type("int32", 2))
    batch = Batch(source, live, Rules(make_type("float32", 4), KERNEL_TRUNCATIONS), make_type("uint32", 2))
    return jax.jit(partial(LAUNCHES[chip], task=task)).trace(batch, make_type("float32"))
