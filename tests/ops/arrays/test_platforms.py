"""`by_platform` traces one branch, and the other only for a lowering or a transformation that needs it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_sampling as js
from jax_sampling.ops.arrays.platforms import by_platform

pytestmark = pytest.mark.oldest

VALUES = np.float32([0.5, 1, 2, 3])


@pytest.fixture(params=["cpu", "tpu"], ids="expecting a {}".format)
def expected(request, monkeypatch):
    """The tests run on a CPU, so with a TPU expected it is the late branch that runs."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    return request.param


def choice(traced):
    def on_cpu(values, power):
        traced.append("cpu")
        return {"wave": jnp.sin(values) ** power, "place": values.argmax()}

    def elsewhere(values, power):
        traced.append("tpu")
        return {"wave": jnp.cos(values) ** power, "place": values.argmin()}

    return lambda values: by_platform(on_cpu, elsewhere, values, jnp.float32(2))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_branch_is_traced_only_if_it_is_expected_or_lowered(expected, platform):
    traced = []
    text = jax.jit(choice(traced)).trace(VALUES).lower(lowering_platforms=(platform,)).as_text()
    assert traced == list(dict.fromkeys([expected, platform]))
    assert ("stablehlo.sine" in text, "stablehlo.cosine" in text) == (platform == "cpu", platform == "tpu")


def test_an_export_for_both_platforms_holds_both_branches(expected):
    exported = jax.export.export(jax.jit(choice([])), platforms=["cpu", "tpu"])(VALUES)
    assert "stablehlo.cosine" in exported.mlir_module()
    np.testing.assert_allclose(exported.call(VALUES)["wave"], np.sin(VALUES) ** 2, rtol=1e-6)


@pytest.mark.parametrize("run", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_values_batches_and_gradients_are_the_cpus(expected, run):
    step = run(choice([]))
    assert step(VALUES)["place"] == 3
    assert jax.vmap(step)(np.stack([VALUES, VALUES[::-1]]))["place"].tolist() == [3, 0]
    gradient = jax.grad(lambda values: step(values)["wave"].sum())(VALUES)
    np.testing.assert_allclose(gradient, np.sin(2 * VALUES), atol=1e-6)


def test_vmap_accepts_a_call_without_batched_operands(expected):
    scaled = jax.vmap(lambda scale: scale * choice([])(VALUES)["wave"])(np.float32([1, 2]))
    np.testing.assert_allclose(scaled, np.outer([1, 2], np.sin(VALUES) ** 2), rtol=1e-6)


def test_a_branch_can_use_the_axes_of_a_callers_mesh(expected):
    def on_device(values):
        return by_platform(lambda own: jax.lax.psum(own, "x"), lambda own: jax.lax.pmax(own, "x"), values)

    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    assert jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=P("x"), out_specs=P()))(VALUES) == 6.5


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_users_penalizer_keeps_its_closure_and_the_callers_precision_on_every_platform(platform):
    def step(logits, matrix):
        class Mixed(js.Penalizer):
            name, default = "mixed", 0.0

            def apply(self, value, state, logits, vocab):
                return logits @ matrix

        sampler = js.Sampler(4, penalizers=[Mixed()])
        state = sampler.init([js.SamplingParams(extra_args={"mixed": 1.0})])
        with jax.default_matmul_precision("highest"):
            return sampler.apply_penalties(state, logits)

    text = jax.jit(step).trace(VALUES[None], np.eye(4)).lower(lowering_platforms=(platform,)).as_text()
    (product,) = [line for line in text.splitlines() if "dot_general" in line]
    assert "HIGHEST" in product


def test_a_sampler_gives_the_same_tokens_from_its_late_branch(monkeypatch):
    logits = np.random.default_rng(0).normal(size=(3, 211)).astype(np.float32)
    params = [js.SamplingParams(seed=seed, repetition_penalty=2) for seed in range(3)]
    options = {"truncations": (), "penalizers": [js.penalizers.CountPenalties()]}
    late, plain = (js.Sampler(211, backend=backend, **options) for backend in ("auto", "accelerator"))
    state = plain.init(params, logits.argsort()[:, -20:])
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    np.testing.assert_array_equal(late.sample(state, logits).token_ids, plain.sample(state, logits).token_ids)
