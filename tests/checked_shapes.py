"""Traces the device half with jaxtyping's run-time checks on. `test_shapes.py` runs it as a program, since
the checks must be in place before the package is imported."""

import dataclasses
import functools

import beartype
import jax
import jaxtyping
import numpy as np

ROWS, SIZE, WIDTH, DRAFTS, WORDS = 8, 9_001, 9_024, 2, 282


def checker(function):
    """JAX also builds the state's classes out of shapes and specs, so constructors are not checked."""
    if function.__name__ == "__init__":
        return function
    return beartype.beartype(function, conf=beartype.BeartypeConf(is_pep484_tower=True))  # An int is a float.


def on_both(function, *arguments, **keywords):
    """The accelerators' back end is traced only when a step is lowered for one."""
    jax.jit(function).trace(*arguments, **keywords).lower(lowering_platforms=("tpu",))


def trace_everything():
    import jax_sampling as js

    def shaped(*shape, dtype="float32"):
        return jax.ShapeDtypeStruct((ROWS, *shape), dtype)

    ids, sampler = functools.partial(shaped, dtype="int32"), js.Sampler(SIZE, logits_width=WIDTH)
    state = jax.eval_shape(lambda: sampler.init([js.SamplingParams(dry_multiplier=1)], num_rows=ROWS))
    logits, wide = shaped(WIDTH, dtype="bfloat16"), shaped(DRAFTS + 1, WIDTH)
    lean = js.Sampler(SIZE, logits_width=WIDTH, penalizers=[js.penalizers.CountPenalties()])
    lean_state = jax.eval_shape(lambda: lean.init([], num_rows=ROWS))
    processed = dataclasses.replace(lean, logprobs_mode="processed")

    sample, verify = (functools.partial(call, max_logprobs=3) for call in (sampler.sample, processed.verify))
    on_both(sample, state, logits, ids(WORDS), bias=shaped(WIDTH), temperature=shaped(), rows=ids())
    on_both(verify, lean_state, wide, ids(DRAFTS), shaped(DRAFTS, WIDTH), ids(DRAFTS + 1, WORDS))
    jax.eval_shape(sampler.update, state, ids(DRAFTS))
    jax.eval_shape(sampler.filter, state, ids())
    jax.eval_shape(functools.partial(js.sample, top_p=0.9, backend="pallas"), jax.random.key(0), logits)


def wrong_shape():
    from jax_sampling.ops.draw.rules import reaches_min_p

    jax.eval_shape(reaches_min_p, np.zeros((2, 3), np.float32), np.zeros(3, np.float32))


if __name__ == "__main__":
    packages = ["jax_sampling.ops", "jax_sampling.penalizers", "jax_sampling.sampler"]
    with jaxtyping.install_import_hook(packages, "__main__.checker"):
        trace_everything()
        try:
            wrong_shape()
        except jaxtyping.TypeCheckError:
            print("The shapes hold, and a wrong one is caught.")
