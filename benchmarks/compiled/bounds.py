"""The counts that must not rise. The short form measures these cases and no others.

Each new chip, program or type costs a compilation, and so does a bitmask. Further workloads cost little.
"""

from benchmarks.compiled.kernels.measure import KernelCase, KernelFigures
from benchmarks.compiled.measure import Case, Figures

# Each machine records the logits anew, so where the route depends on them there is room for a longer one.
BOUNDS = {
    Case("v5e", "sample", "greedy"): Figures(moved=1.1, temporary=1.2),
    Case("v5e", "sample", "temperature"): Figures(moved=2.1),
    Case("v5e", "sample", "top_k"): Figures(moved=1.2, on_chip=2.5),
    Case("v5e", "sample", "penalties_unmasked"): Figures(moved=2.2),
    Case("v5e", "sample", "top_p"): Figures(moved=5, on_chip=16),
    Case("v5e", "sample", "top_k_100"): Figures(moved=1.4),
    Case("v5e", "sample", "noise_top_p"): Figures(moved=11),
    Case("h100", "sample", "greedy"): Figures(moved=1.1, temporary=2.3),
    Case("h100", "sample", "temperature"): Figures(moved=2.2),
    Case("h100", "sample", "top_k"): Figures(moved=1.7, launches=30, waits=1),
    Case("h100", "sample", "penalties"): Figures(moved=2.9),
    Case("h100", "sample", "top_p"): Figures(moved=10, launches=110, waits=12),
    Case("h100", "sample", "top_k_100"): Figures(moved=3.1),
    Case("h100", "sample", "noise_top_p"): Figures(moved=29),
    Case("h100", "logprobs", "top_k"): Figures(moved=3),
    Case("h100", "verify", "top_k"): Figures(moved=1.7),
    Case("h100", "split", "top_k"): Figures(moved=3.2, collectives=0.05),
    Case("h100", "split", "top_p"): Figures(moved=15, collectives=0.05),
}


KERNEL_BOUNDS = {
    KernelCase("v5e", "sample", "top_k", 8): KernelFigures(bundles=16_000),
    KernelCase("v5e", "sample", "top_k", 32): KernelFigures(bundles=60_000),
    KernelCase("v5e", "sample", "greedy", 128): KernelFigures(moved=1.05, temporary=0.05, bundles=160_000),
    KernelCase("v5e", "sample", "temperature", 128): KernelFigures(moved=1.05, bundles=160_000),
    KernelCase("v5e", "sample", "top_k", 128): KernelFigures(moved=1.05, bundles=240_000),
    KernelCase("v5e", "sample", "top_p", 128): KernelFigures(moved=1.05, bundles=330_000),
    KernelCase("v5e", "sample", "top_k_100", 128): KernelFigures(moved=1.05, bundles=300_000),
    KernelCase("v5e", "sample", "penalties", 128): KernelFigures(moved=2.1),
    KernelCase("h100", "sample", "greedy", 32): KernelFigures(
        moved=1.1, temporary=0.05, launches=2, waits=0, barriers=2, load_rounds=3, spilled_bytes=0
    ),
    KernelCase("h100", "sample", "temperature", 32): KernelFigures(moved=1.1, barriers=2, load_rounds=3),
    KernelCase("h100", "sample", "top_k", 32): KernelFigures(moved=1.2, barriers=19, load_rounds=4),
    KernelCase("h100", "sample", "penalties", 32): KernelFigures(
        moved=2.3, launches=2, barriers=19, load_rounds=4, spilled_bytes=0
    ),
    KernelCase("h100", "sample", "top_p", 32): KernelFigures(moved=1.3, barriers=15, load_rounds=13),
    KernelCase("h100", "sample", "top_k_100", 32): KernelFigures(moved=1.3, barriers=19, load_rounds=5),
    KernelCase("h100", "sample", "noise_top_p", 32): KernelFigures(moved=4.5, barriers=15, load_rounds=121),
}


def faults(case: Case | KernelCase, figures: Figures | KernelFigures) -> list[str]:
    bounds = {**BOUNDS, **KERNEL_BOUNDS}.get(case, type(figures)())
    return [
        f"{' '.join(map(str, case))}: {name} is {value:.6g}, above its bound of {bound:g}"
        for name, value, bound in zip(figures._fields, figures, bounds, strict=True)
        if bound is not None and value > bound
    ]
