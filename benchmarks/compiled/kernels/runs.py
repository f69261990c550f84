"""How often each loop and branch in the TPU's kernel runs, from a run in the interpreter."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from benchmarks.compiled.route import Route, arms_of, inner_jaxprs, numbered, recorder


@dataclasses.dataclass
class Body:
    """A kernel, the body of a loop, or one arm of a branch."""

    kind: str
    """The primitive's name. A `scan` has a fixed length, and a `while` has not."""

    name: str
    runs: int
    inner: list["Body"] = dataclasses.field(default_factory=list)


def kernel_recorder(program: ClosedJaxpr) -> Callable[..., list[Body]]:
    """Runs the program here on flat arguments, and gives a body for each kernel in turn."""
    record, with_sites = (
        recorder(program, "cpu", into_kernels=True),
        numbered(program, "cpu", into_kernels=True),
    )
    return lambda *arguments: list(_kernels(with_sites.jaxpr, record(*arguments)))


def _kernels(jaxpr: Jaxpr, route: Route) -> Iterator[Body]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            grid, kernel = equation.params["grid_mapping"], equation.params["jaxpr"]
            body = Body("pallas_call", equation.params["name"], math.prod(grid.grid))
            _fill(body, kernel, route)
            yield body
        else:
            # Of the platforms' branches, the one that runs has taken the place of the others.
            inner = list(inner_jaxprs(equation.params))
            for each in inner[:1] if equation.params.get("branches_platforms") else inner:
                yield from _kernels(each, route)


def _fill(body: Body, jaxpr: Jaxpr, route: Route) -> None:
    for equation in _alive(jaxpr):
        if site := re.search(r"([^/]*)/?site_(\d+)$", str(equation.source_info.name_stack)):
            for arm, runs in zip(arms_of(equation), route[int(site[2])].runs, strict=True):
                if arm.eqns:
                    body.inner.append(Body(equation.primitive.name, site[1], int(runs)))
                    _fill(body.inner[-1], arm, route)
        else:
            for inner in inner_jaxprs(equation.params):
                _fill(body, inner, route)


def _alive(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Without the equations whose values are never used, which a compiler drops."""
    needed, alive = {id(each) for each in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        has_effect = equation.effects and equation.primitive.name != "get"
        if has_effect or needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            alive.append(equation)
    return alive[::-1]
