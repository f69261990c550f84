"""One case from its inputs to its record. Whatever fails is recorded, and the rest goes on."""

import dataclasses
import functools
import traceback
from typing import Any

import jax

from jax_sampling.cli.check_device import programs, speed, verdicts
from jax_sampling.cli.check_device.cases import Case
from jax_sampling.cli.check_device.devices import Plan
from jax_sampling.cli.check_device.expectations import expect
from jax_sampling.cli.check_device.inputs import make_inputs


@dataclasses.dataclass(frozen=True)
class Run:
    device: jax.Device
    cpu: jax.Device
    plans: dict[str, Plan]
    rows: int
    width: int
    seconds: float
    _crashes: dict[tuple[object, ...], dict[str, Any]] = dataclasses.field(default_factory=dict)
    """A program that crashed is not tried again, since each try may cost a whole compilation."""

    def case(self, case: Case) -> dict[str, Any]:
        inputs = make_inputs(case, self.rows, self.width)
        expectations = expect(inputs)
        placed = functools.cache(functools.partial(programs.place, inputs))

        def check(backend: str, device: jax.Device, cpu_token_ids: Any) -> tuple[dict[str, Any], Any]:
            if (key := (backend, device, case.program)) not in self._crashes:
                try:
                    output = programs.outputs(backend, case, placed(device))
                    return verdicts.judge(inputs, expectations, output, cpu_token_ids), output.token_ids
                except Exception as error:
                    self._crashes[key] = _crash(error)
            return self._crashes[key], None

        on_cpu, cpu_token_ids = check("cpu", self.cpu, None)
        checks = {
            name: check(name, self.device, cpu_token_ids)[0]
            for name, plan in self.plans.items()
            if plan.checked
        }
        record = {
            "name": case.name,
            "dtype": case.dtype,
            "rows": len(inputs.logits),
            "on_cpu": on_cpu,
            "checks": checks,
        }
        # The speed of a wrong answer means nothing.
        timed = [
            name for name, own in checks.items() if self.plans[name].timed and own.get("mismatches") == 0
        ]
        if case.timed and self.seconds and timed:
            try:
                record["timings"] = speed.measure(
                    inputs, placed(self.device), timed, self.device, self.seconds
                )
            except Exception as error:
                record["timing_failure"] = _crash(error)
        return record


def _crash(error: Exception) -> dict[str, Any]:
    """The frames name modules, not files, since people pass the results on."""
    frames = traceback.walk_tb(error.__traceback__)
    return {
        "error": f"{type(error).__name__}: {error}",
        "frames": [f"{f.f_globals.get('__name__')}:{line} in {f.f_code.co_name}" for f, line in frames],
    }
