"""A stream of kernels with made-up timestamps, in place of a GPU and its profiler."""

from jax_sampling._util.device_timing import Kernel, Profiler

GAP_NS = 1000


class SimulatedStream:
    def __init__(self):
        self.kernels = []

    def launch(self, name, duration_ns, gap_ns=GAP_NS):
        start_ns = (self.kernels[-1].end_ns if self.kernels else 0) + gap_ns
        self.kernels.append(Kernel(name, start_ns, start_ns + duration_ns))

    def record_kernels(self, launch):
        self.kernels = []
        launch()
        return self.kernels[::-1]  # A profiler does not sort them.

    def create_profiler(self, device=None):
        return Profiler(
            launch_product=lambda: self.launch("product", 800_000),
            launch_marker=lambda: self.launch("marker", 1000),
            synchronize=lambda: None,
            record_kernels=self.record_kernels,
        )
