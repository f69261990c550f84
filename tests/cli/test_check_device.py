import json
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jax_sampling import SamplerOutput, SamplingParams, Status
from jax_sampling._util import device_timing
from jax_sampling._util import synthetic_logits as logits
from jax_sampling.cli import main
from jax_sampling.cli.check_device import (
    baselines,
    cases,
    devices,
    programs,
    reference,
    reference_draw,
    speed,
    verdicts,
)
from jax_sampling.cli.check_device.devices import Plan
from jax_sampling.cli.check_device.expectations import Expected, expect
from jax_sampling.cli.check_device.inputs import make_inputs
from jax_sampling.ops.backends.registry import BACKENDS
from jax_sampling.ops.draw.batch import Draw
from tests.cli.conftest import Outcome
from tests.ops.backends.pallas.setups import A100, CPU, H100, HAS_GPU_KERNELS, V5E
from tests.simulated_gpu import SimulatedStream

WIDTH = 1000
CASES = {(case.name, case.dtype): case for case in cases.CASES}
TOP_P, HARD = CASES["top_p alone", "float32"], CASES["hard rows", "float32"]


@pytest.fixture
def check(capsys, tmp_path, monkeypatch):
    """Runs the command on two cases that share a program, unless it is given others."""
    monkeypatch.chdir(tmp_path)

    def run(*flags, only=(TOP_P, HARD)):
        monkeypatch.setattr(cases, "CASES", only)
        return Outcome(main(["check-device", "--width", str(WIDTH), *flags]), *capsys.readouterr())

    return run


def results(path="check-device.json"):
    with open(path) as file:
        return json.load(file, parse_constant=pytest.fail)


def clean(draws):
    return {"draws": draws, "mismatches": 0, "decided_by_rounding": 0, "examples": []}


def test_a_right_back_end_passes_and_is_timed(check):
    outcome = check("--backend", "cpu", "--seconds", "0.01", "-o", "new/results.json")
    found = results("new/results.json")
    assert (outcome.status, found["passed"], found["platform"]) == (0, True, jax.default_backend())
    assert found["versions"]["jax"] == jax.__version__
    assert found["hardware"] in outcome.out
    rows = found["settings"]["rows"]
    top_p, hard = found["cases"]
    assert (top_p["checks"], hard["checks"]) == ({"cpu": clean(4 * rows)}, {"cpu": clean(4 * (rows - 1))})
    assert list(top_p["timings"]) == ["read", "empty_call", "sort", "cpu"]
    assert "timings" not in hard
    times = top_p["timings"]["cpu"]["microseconds"]
    assert 0 < times["lower_quartile"] <= times["median"] <= times["upper_quartile"]
    assert top_p["timings"]["sort"]["reads"]["median"] > 1
    assert top_p["timings"]["empty_call"]["queued"] > 1
    assert f"top_p alone float32 cpu {4 * rows} ok 0" in " ".join(outcome.out.split())


def test_a_gpu_is_timed_by_kernel_timestamps(check, monkeypatch):
    stream = SimulatedStream()
    measure_calls = device_timing.measure_calls

    def measure_simulated_calls(calls, profiler, seconds):
        launch_counts = {"read": 1, "empty_call": 2, "sort": 3, "cpu": 2}
        simulated = {
            name: [lambda name=name: [stream.launch(name, 32_000) for _ in range(launch_counts[name])]]
            for name in calls
        }
        return measure_calls(simulated, profiler, seconds)

    monkeypatch.setattr(speed, "PROFILED_PLATFORMS", (jax.default_backend(),))
    monkeypatch.setattr(device_timing, "create_jax_profiler", stream.create_profiler)
    monkeypatch.setattr(device_timing, "measure_calls", measure_simulated_calls)
    outcome = check("--backend", "cpu", "--seconds", "0.01", only=(TOP_P,))
    timing = results()["cases"][0]["timings"]["cpu"]
    assert (timing["clock"], timing["launches"], timing["limited_by_dispatch"]) == ("device", 2, False)
    assert timing["kernels"] == [{"name": "cpu", "launches": 2, "microseconds": 64}]
    assert "ok 0 65.0 65.0-65.0 2 65.0 1.0 98.0" in " ".join(outcome.out.split())


def test_the_hosts_clock_is_used_if_the_profiler_records_no_kernels(check, monkeypatch):
    monkeypatch.setattr(speed, "PROFILED_PLATFORMS", (jax.default_backend(),))
    monkeypatch.setattr(device_timing, "MATRIX_SHAPE", (8, 8))
    monkeypatch.setattr(device_timing, "read_kernels", lambda profile: [])
    outcome = check("--backend", "cpu", "--seconds", "0.01", only=(TOP_P,))
    assert (outcome.status, results()["cases"][0]["timings"]["cpu"]["clock"]) == (0, "host")
    assert "warning: timing with the host's clock: expected " in outcome.err
    assert "Launches" not in outcome.out


class Wrong(BACKENDS["accelerator"]):
    def draw(self, batch):
        token_ids = batch.source.logits.argmax(-1).astype(np.int32)
        return Draw(token_ids, 0 * token_ids)


class Broken(BACKENDS["accelerator"]):
    def draw(self, batch):
        raise RuntimeError("the kernel\ndid not compile")


def test_wrong_and_broken_back_ends_are_named_and_the_rest_go_on(check, monkeypatch):
    monkeypatch.delitem(BACKENDS, "accelerator")
    monkeypatch.setitem(BACKENDS, "broken", Broken)
    monkeypatch.setitem(BACKENDS, "wrong", Wrong)
    monkeypatch.setitem(devices.MEANT_FOR, "cpu", (jax.default_backend(),))
    outcome, found = check("--seconds", "0"), results()
    assert (outcome.status, found["passed"]) == (1, False)
    broken, wrong = (line for line in outcome.err.splitlines() if line.startswith("error"))
    first = "failed 2 of 2 cases, first top_p alone (float32):"
    assert broken == f"error: back end 'broken' {first} RuntimeError: the kernel did not compile"
    assert wrong.startswith(f"error: back end 'wrong' {first} draw 0, row ")
    assert all(word in outcome.out for word in ("CRASHED", "WRONG", "FAILED"))
    for case in found["cases"]:
        assert case["checks"]["cpu"]["mismatches"] == 0 < case["checks"]["wrong"]["mismatches"]
        assert case["checks"]["broken"]["frames"][-1].endswith(" in draw")
        assert "timings" not in case


@pytest.mark.slow
@pytest.mark.optimized
def test_every_case(check):
    outcome = check("--seconds", "0", only=tuple(CASES.values()))
    assert outcome.status == 0, outcome.err
    assert [case["checks"]["accelerator"]["mismatches"] for case in results()["cases"]] == [0] * 24
    assert len({case.program for case in CASES.values()}) == 7


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--rows", "0"], 2, "--rows"),
        (["--width", "10"], 2, "--width"),
        (["--seconds", "-1"], 2, "--seconds"),
        (["--seconds", "nan"], 2, "--seconds"),
        (["--backend", "palas"], 2, "did you mean 'pallas'"),
        (["-o", "."], 1, "Is a directory"),
        (["-o", "notes.txt/results.json"], 1, "notes.txt"),
        (["-o", "notes.txt"], 2, "is not from check-device"),
    ],
)
def test_a_mistake_gets_one_line_before_any_work(check, tmp_path, flags, status, words):
    (tmp_path / "notes.txt").write_text("mine")
    outcome = check(*flags)
    (line,) = outcome.err.splitlines()
    assert (outcome.status, outcome.out, words in line) == (status, "", True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "mine"}


def test_earlier_results_are_replaced(check):
    assert [check("--rows", rows, only=()).status for rows in "35"] == [0, 0]
    assert results()["settings"] == {"rows": 5, "width": WIDTH, "seconds": 2}


def test_a_hidden_cpu_is_explained(check, monkeypatch):
    config = SimpleNamespace(values={"jax_platforms": "cuda"})
    monkeypatch.setattr(devices, "jax", SimpleNamespace(config=config))
    outcome = check()
    assert outcome.status == 1
    assert outcome.err.endswith("unset it, or set JAX_PLATFORMS=cuda,cpu\n")


def test_a_back_end_for_another_platform_is_skipped_and_an_interpreter_is_never_timed():
    def chosen(device, *named):
        return {name: plan[:2] for name, plan in devices.plan_backends(named, device, WIDTH).items()}

    both, neither = (True, True), (False, False)
    assert chosen(CPU) == {"cpu": both, "accelerator": both, "pallas": neither}
    assert chosen(V5E) == {"cpu": neither, "accelerator": both, "pallas": both}
    assert chosen(A100) == {"cpu": neither, "accelerator": both, "pallas": neither}
    assert chosen(H100)["pallas"] == (both if HAS_GPU_KERNELS else neither)
    assert chosen(H100, "cpu", "auto") == {"cpu": both, "auto": both}
    interpreted = Plan(True, False, "it is only interpreted on a CPU")
    assert devices.plan_backends(["pallas"], CPU, WIDTH) == {"pallas": interpreted}
    assert "width of at most" in devices.plan_backends([], V5E, 2**20 + 1)["pallas"].reason
    with pytest.raises(ValueError, match="needs a width of at most"):
        devices.plan_backends(["pallas"], V5E, 2**20 + 1)
    with pytest.raises(ValueError, match="'pallas_tpu' needs a TPU v4 or later, but this is NVIDIA H100"):
        devices.plan_backends(["pallas_tpu"], H100, WIDTH)


def test_every_argument_is_committed_to_the_device_that_was_asked_for():
    device = jax.devices("cpu")[1]
    arrays = jax.tree.leaves(programs.place(make_inputs(TOP_P, 16, WIDTH), device))
    assert {(array.committed, *array.devices()) for array in arrays} == {(True, device)}


def test_nothing_of_a_model_or_a_grammar_is_loaded(tmp_path):
    program = """
import sys
from jax_sampling.cli import main
assert main(["check-device", "--help"]) == 0 and "jax" not in sys.modules
from jax_sampling.cli.check_device import cases
cases.CASES = ()
assert main(["check-device", "-o", sys.argv[1]]) == 0
print(*sys.modules)
"""
    command = [sys.executable, "-c", program, str(tmp_path / "results.json")]
    modules = set(subprocess.check_output(command, text=True).splitlines()[-1].split())
    assert "jax_sampling.cli.check_device.speed" in modules
    heavy = {"llguidance", "flax", "huggingface_hub", "tokenizers", "jax_sampling_models", "scipy"}
    assert not modules & {*heavy, "tests", "benchmarks"}


# The verdicts, on outputs that are made up.


def right_output(inputs, expectations):
    """With the lowest token that the reference allows."""
    shape = (len(inputs.seeds), *inputs.logits.shape[:2])
    output = SamplerOutput(
        np.full(shape, -1),
        np.full(shape, Status.EMPTY.value),
        np.full(shape, -np.inf),
        np.zeros(shape, int),
        np.full((*shape, 5), -1),
        np.full((*shape, 5), -np.inf),
    )
    for place, expected in expectations.items():
        token_id = min(expected.tokens)
        values = token_id, Status[expected.status], *expected.tokens[token_id][0]
        for array, value in zip(jax.tree.leaves(output), values, strict=True):
            array[place] = value
    return output


JUDGED = ("token_ids", "status", "logprobs", "ranks", "top_token_ids", "top_logprobs")


def test_the_programs_return_no_field_that_is_not_judged():
    returned = set()
    for case in (CASES["hard rows, logprobs", "bfloat16"], CASES["verify", "bfloat16"]):
        arguments, *_ = programs.place(make_inputs(case, 1, 256), jax.devices("cpu")[0])
        output = jax.eval_shape(programs.program("cpu", case, 256), *arguments)
        returned |= {name for name, value in vars(output).items() if value is not None}
    assert returned == set(JUDGED)


@pytest.mark.parametrize("field", JUDGED)
def test_one_wrong_value_in_any_field_is_a_mismatch(field):
    inputs = make_inputs(CASES["hard rows, logprobs", "bfloat16"], 1, 256)
    expectations = expect(inputs)
    assert {expected.status for expected in expectations.values()} == {"OK", "NON_FINITE", "NO_TOKEN"}
    output = right_output(inputs, expectations)
    cpu_token_ids = output.token_ids.copy()
    assert verdicts.judge(inputs, expectations, output, cpu_token_ids) == clean(60)
    getattr(output, field)[2, 10] += 0.002 if "logprobs" in field else 1
    verdict = verdicts.judge(inputs, expectations, output, cpu_token_ids)
    assert (verdict["mismatches"], verdict["decided_by_rounding"]) == (1, 0)
    assert verdict["examples"][0].startswith("draw 2, row 10, position 0: ")


def test_a_difference_from_the_cpu_that_rounding_decides_is_counted_apart():
    inputs = make_inputs(TOP_P, 1, 256)
    expectations = {(draw, 0, 0): Expected("OK", {3: [], 4: []}) for draw in range(4)}
    token_ids = np.reshape([3, 4, 4, 5], (4, 1, 1))
    verdict = verdicts.judge(inputs, expectations, SamplerOutput(token_ids, 0 * token_ids), 0 * token_ids + 3)
    assert verdict == {
        "draws": 4,
        "mismatches": 1,
        "decided_by_rounding": 2,
        "examples": ["draw 3, row 0, position 0: token 5, but the reference draws 3 or 4"],
    }


@pytest.mark.parametrize(("top_p", "allowed"), [(0.49, {(0,)}), (0.5, {(0,), (0, 1)}), (0.51, {(0,), (1,)})])
def test_the_reference_allows_two_tokens_only_at_a_boundary(top_p, allowed):
    row, edited = reference.Row(SamplingParams(top_p=top_p), vocab_size=3), np.log([0.5, 0.3, 0.2])
    bounds = reference_draw.kept_bounds(row.params, edited)
    seeds = np.arange(40, dtype=np.uint32).reshape(20, 2)
    assert {tuple(sorted(reference_draw.possible_tokens(row, edited, bounds, s))) for s in seeds} == allowed


def test_one_row_in_sixteen_has_a_wide_nucleus():
    rng = np.random.default_rng(0)
    rows = (source(rng, 32_000) for source, _ in TOP_P.kinds)
    *narrow, widest = sorted(reference.top_p(row.astype(np.float64) / 0.8, 0.95).sum() for row in rows)
    assert (len(narrow), max(narrow) < 64, widest > 256) == (15, True, True)
    assert len(np.unique(logits.tied(rng, 1000))) == 5


def test_the_sampler_that_sorts_does_the_work():
    rows = np.tile(np.log(np.float32([0.1, 0.4, 0.2, 0.3])), (300, 1))
    top_k, top_p = np.repeat([[0], [3], [0]], 100, 0), np.repeat([[1], [1], [0.6]], 100, 0)
    drawn = baselines.sort_and_draw(rows, np.zeros(2, np.uint32), np.ones((300, 1)), top_k, top_p)
    assert [set(own) for own in np.reshape(drawn, (3, 100)).tolist()] == [{0, 1, 2, 3}, {1, 2, 3}, {1, 3}]
