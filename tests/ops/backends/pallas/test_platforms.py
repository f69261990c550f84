"""Which kernels a device gets, and what its program holds. Nothing here is compiled."""

import re
from functools import partial

import jax
import numpy as np
import pytest

import jax_sampling as js
from benchmarks.compiled.kernels import acceptance
from benchmarks.compiled.route import inner_jaxprs
from jax_sampling.ops.backends.pallas import platforms
from tests.ops.backends.pallas.setups import (
    A100,
    CPU,
    H100,
    HAS_GPU_KERNELS,
    MI300,
    RTX_5090,
    V3,
    V5E,
    lean,
    needs_gpu_kernels,
    on_each_kernel,
)

pytestmark = pytest.mark.oldest

EOS_IDS = iter(range(1_000))
PLATFORM_CHOICE = "constant", "clamp", "case", "return"
TARGETS = {"tpu": "tpu_custom_call", "cuda": "mosaic_gpu_v2"}


@pytest.fixture
def traced(monkeypatch):
    """The step of a sampler that has only the kernels' features, with every array, as traced on a device."""

    def trace(backend, device, width=2_048):
        monkeypatch.setattr(platforms, "default_device", lambda: device)
        # A `Sampler` that equals an earlier one would not be traced again.
        sampler = lean(width, backend, eos_token_ids=[next(EOS_IDS)])
        shapes = [((8, sampler.logits_width), "bfloat16"), ((8, 16), "int32"), ((8,), "int32")]
        logits, bitmask, rows = (jax.ShapeDtypeStruct(*each) for each in shapes)
        state = jax.eval_shape(partial(sampler.init, [], num_rows=8))
        return jax.jit(sampler.sample).trace(state, logits, bitmask, bias=logits, rows=rows)

    return trace


def lowered(step, platform):
    return step.lower(lowering_platforms=(platform,)).as_text()


def count_kernels(step, platform):
    return len(re.findall(f"custom_call @{TARGETS[platform]}", lowered(step, platform)))


def equations(jaxpr):
    """Outside the kernels that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name not in ("pallas_call", "mpmd_map"):
            for inner in inner_jaxprs(equation.params):
                yield from equations(inner)


def control_flow(step):
    """The choice of a platform is gone once the step is compiled."""
    names = (
        each.primitive.name
        for each in equations(step.jaxpr.jaxpr)
        if not each.params.get("branches_platforms")
    )
    return [name for name in names if name in ("cond", "while", "scan")]


@on_each_kernel
def test_with_only_the_kernels_features_a_step_has_no_branch_or_loop(traced, backend):
    step, platform = traced(backend, CPU), "tpu" if backend == "pallas_tpu" else "cuda"
    assert count_kernels(step, platform) == {"tpu": 1, "cuda": 2}[platform]
    assert control_flow(step) == []


def test_a_rare_truncation_adds_a_branch():
    step = jax.jit(partial(js.sample, typical_p=0.9, backend="pallas")).trace(
        jax.random.key(0), np.zeros((8, 9))
    )
    assert "cond" in control_flow(step)


def test_the_tpus_kernel_tests_no_floats_for_inequality(traced):
    """On JAX 0.11.0, a TPU takes that for false at a NaN, though the interpreter does not."""
    step = traced("pallas_tpu", CPU)
    calls = [each for each in equations(step.jaxpr.jaxpr) if each.primitive.name == "pallas_call"]
    on_floats = {
        each.primitive.name
        for call in calls
        for each in equations(call.params["jaxpr"])
        if each.invars and getattr(each.invars[0].aval, "dtype", None) == np.float32
    }
    assert "eq" in on_floats and "ne" not in on_floats


@needs_gpu_kernels
@pytest.mark.parametrize("width", [2_048, 50_257])
def test_the_gpus_kernels_take_the_steps_own_arguments_and_give_its_results(traced, width):
    """So XLA launches nothing before or after them, and copies no row of any width."""
    text = traced("pallas_gpu", H100, width).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"stablehlo\.(\w+)", text)) <= {
        "custom_call",
        "optimization_barrier",
        *PLATFORM_CHOICE,
    }


@needs_gpu_kernels
def test_the_second_gpu_kernels_early_inputs_are_also_the_firsts(traced):
    """It loads them before it waits, so XLA must not be free to compute them between the two kernels."""
    calls = re.findall(r"custom_call @mosaic_gpu_v2\((.*?)\)", lowered(traced("pallas_gpu", H100), "cuda"))
    first, second = (each.split(", ") for each in calls)
    assert first == second[:-2]


def test_pallas_takes_the_tpus_kernel_on_a_tpu(traced):
    assert count_kernels(traced("pallas", V5E), "tpu") == 1


@needs_gpu_kernels
@pytest.mark.parametrize("device", [H100, RTX_5090])
def test_pallas_takes_the_gpus_kernels_from_hopper_on(traced, device):
    assert count_kernels(traced("pallas", device), "cuda") == 2


@pytest.mark.parametrize(
    ("device", "platform", "words"),
    [(A100, "cuda", "Hopper"), (MI300, "cuda", "NVIDIA"), (V3, "tpu", "v4 or later")]
    + [(H100, "cuda", "JAX 0.11.2 or later")] * (not HAS_GPU_KERNELS),
)
def test_pallas_warns_and_interprets_where_there_are_no_kernels(traced, device, platform, words):
    with pytest.warns(RuntimeWarning, match=f"interpreted here.*{words}"):
        assert count_kernels(traced("pallas", device), platform) == 0


def test_pallas_warns_beside_a_gpu_that_is_not_the_default_device(traced, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.warns(RuntimeWarning, match="even on the GPU.*name 'pallas_gpu'"):
        assert count_kernels(traced("pallas", CPU), "cuda") == 0


@pytest.mark.parametrize("device", [V3, H100])
def test_the_tpus_kernel_is_refused_by_name_on_other_chips(traced, device):
    with pytest.raises(ValueError, match=f"needs a TPU v4 or later, but this is {device.device_kind}"):
        traced("pallas_tpu", device)


@needs_gpu_kernels
@pytest.mark.parametrize("device", [A100, MI300, V5E])
def test_the_gpus_kernels_are_refused_by_name_on_other_chips(traced, device):
    with pytest.raises(ValueError, match=rf"9.0 \(Hopper\) or later, but this is {device.device_kind}"):
        traced("pallas_gpu", device)


@needs_gpu_kernels
def test_rows_too_wide_for_a_cards_shared_memory_are_refused(traced):
    with pytest.raises(ValueError, match="more than this card's 99 KiB"):
        traced("pallas_gpu", RTX_5090, 2**20)


def test_the_gpus_kernels_are_refused_on_an_old_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    with pytest.raises(ValueError, match=r"'pallas_gpu' needs JAX 0\.11\.2 or later"):
        js.Sampler(8, backend="pallas_gpu")


@on_each_kernel
def test_the_kernels_lower_with_64_bit_types(traced, backend):
    platform = "tpu" if backend == "pallas_tpu" else "cuda"
    with jax.enable_x64(True):
        assert count_kernels(traced(backend, CPU), platform) == {"tpu": 1, "cuda": 2}[platform]


@pytest.mark.parametrize("form", acceptance.FORMS)
def test_every_form_lowers_for_a_tpu_whatever_the_callers_precision(form):
    """This much of `make kernel-check` needs no libtpu."""
    with jax.default_matmul_precision("BF16_BF16_F32_X3"):
        assert count_kernels(acceptance.traced("v5e", form, jax.devices()[0]), "tpu") == 1
