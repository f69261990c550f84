"""Spans and launch counts from kernel timestamps."""

import functools
import os

import jax
import pytest

from jax_sampling._util import device_timing
from jax_sampling._util.device_timing import MIN_ROUNDS, Kernel, ProfilerError, measure_calls, split_calls
from tests.simulated_gpu import SimulatedStream


def test_spans_include_gaps_and_follow_each_calls_launch_count():
    stream = SimulatedStream()

    def launch_loop(iteration_count):
        for _ in range(iteration_count):
            stream.launch("body", 2000)
        stream.launch("after_host_wait", 1000, gap_ns=30_000)

    calls = {
        "loop": [functools.partial(launch_loop, count) for count in (1, 3)],
        "single": [lambda: stream.launch("product", 5000)],
    }
    timings = measure_calls(calls, stream.create_profiler())
    assert timings["single"].spans.tolist() == [5] * MIN_ROUNDS
    assert timings["loop"].spans.tolist() == [33, 39] * (MIN_ROUNDS // 2)
    assert timings["loop"].summarize() == {
        "microseconds": {"median": 36, "lower_quartile": 33, "upper_quartile": 39},
        "launches": 3,
        "kernels": [
            {"name": "body", "launches": 2, "microseconds": 4},
            {"name": "after_host_wait", "launches": 1, "microseconds": 1},
        ],
    }


def test_rounds_continue_until_the_deadline():
    stream = SimulatedStream()
    timings = measure_calls({"call": [lambda: stream.launch("kernel", 1)]}, stream.create_profiler(), 0.1)
    assert len(timings["call"].spans) > MIN_ROUNDS


def test_overlapping_kernels_span_from_the_markers_end_to_the_latest_end():
    kernels = [("marker", 0, 4000), ("long", 1000, 9000), ("short", 5000, 6000), ("marker", 9500, 9900)]
    calls = split_calls(map(Kernel._make, kernels), 1)
    assert device_timing.DeviceTiming(calls).spans.tolist() == [5]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "expected 2 marker kernels, but the profiler recorded 0 among 0"),
        (["kernel", "marker"], "recorded 1 among 2"),
        (["marker", "marker"], "no kernel for call 0 of 1"),
    ],
)
def test_an_incomplete_trace_raises(names, message):
    with pytest.raises(ProfilerError, match=message):
        split_calls([Kernel(name, index, index + 1) for index, name in enumerate(names)], 1)


def test_only_the_events_of_gpu_streams_are_read():
    def format_plane(plane_name, line_name):
        return f"""planes {{
            name: "{plane_name}"
            lines {{ name: "{line_name}" timestamp_ns: 100
                     events {{ metadata_id: 1 offset_ps: 2000 duration_ps: 3000 }} }}
            event_metadata {{ key: 1 value {{ id: 1 name: "fusion" }} }}
        }}"""

    planes = [
        ("/device:GPU:0", "Stream #13(Compute)"),
        ("/device:GPU:1", "XLA Ops"),
        ("/host:CPU", "Stream #1"),
    ]
    profile = jax.profiler.ProfileData.from_text_proto("".join(format_plane(*names) for names in planes))
    assert device_timing.read_kernels(profile) == [Kernel("fusion", 102, 105)]


def test_the_jax_profiler_raises_without_gpu_kernels(monkeypatch):
    monkeypatch.setattr(device_timing, "MATRIX_SHAPE", (8, 8))
    profiler = device_timing.create_jax_profiler(jax.devices("cpu")[0])
    with pytest.raises(ProfilerError, match="recorded 0 among 0"):
        measure_calls({"call": [profiler.launch_product]}, profiler)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--other", "--other --xla_enable_command_buffers_during_profiling=true"),
        ("--xla_enable_command_buffers_during_profiling=false",) * 2,
    ],
)
def test_graph_profiling_keeps_the_users_flags(monkeypatch, flags, expected):
    monkeypatch.setenv("XLA_FLAGS", flags)
    device_timing.enable_graph_profiling()
    assert os.environ["XLA_FLAGS"] == expected
