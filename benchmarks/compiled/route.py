"""The route through a program: how often each branch and each loop's body runs, on given inputs.

The traced program is rewritten in two ways that number its control flow alike. `marked` puts each number in a
named scope, which compilers keep in `op_name`. `recorder` starts each branch and body with a callback.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

# Transformations wrap the scope, as in vmap(site_4)/while.
_MARK = re.compile(r"\bsite_(\d+)\)*/(?:cond|while)$")


@dataclasses.dataclass
class Site:
    """One `cond`, `while` or `scan`, at one place in the tree of calls."""

    entries: Fraction
    """How often the program comes to it. Under `shard_map`, counts are the mean over the devices."""

    runs: list[Fraction]
    """Of each branch, or of the loop's body."""

    is_scan: bool = False


type Route = dict[int, Site]


def site_of(op_name: str) -> int | None:
    found = _MARK.search(op_name)
    return int(found[1]) if found else None


def marked(program: ClosedJaxpr, platform: str) -> Callable[..., Sequence[Any]]:
    """The same program over flat arguments, to be compiled for `platform`."""
    return jaxpr_as_fun(numbered(program, platform))


def numbered(program: ClosedJaxpr, platform: str, into_kernels: bool = False) -> ClosedJaxpr:
    return _Rewriter(platform, into_kernels).rewrite(program)


def recorder(program: ClosedJaxpr, platform: str, into_kernels: bool = False) -> Callable[..., Route]:
    """Runs the program here on flat arguments, and tells the route that it would take on `platform`."""
    ticks: list[tuple[int, int | None, int]] = []
    rewriter = _Rewriter(platform, into_kernels, ticks.append)
    run = jax.jit(jaxpr_as_fun(rewriter.rewrite(program)))

    def record(*arguments: Any) -> Route:
        ticks.clear()
        jax.block_until_ready(run(*arguments))
        jax.effects_barrier()
        route = copy.deepcopy(rewriter.sites)
        for site, arm, devices in ticks:
            if arm is None:
                route[site].entries += Fraction(1, devices)
            else:
                route[site].runs[arm] += Fraction(1, devices)
        return route

    return record


class _Rewriter:
    def __init__(
        self,
        platform: str,
        into_kernels: bool,
        tick: Callable[[tuple[int, int | None, int]], None] | None = None,
    ) -> None:
        self.platform, self.into_kernels, self.tick = platform, into_kernels, tick
        self.sites: Route = {}

    def rewrite(self, program: Any, devices: int = 1, head: Sequence[JaxprEqn] = ()) -> Any:
        """Takes and gives an open or a closed jaxpr. `head` goes before its equations."""
        if not head and not _has_control_flow(program, self.into_kernels):
            return program
        jaxpr = _open(program)
        equations = [*head, *(new for old in jaxpr.eqns for new in self._equation(old, devices))]
        jaxpr = jaxpr.replace(eqns=equations, effects={*jaxpr.effects, *_callback_effects(equations)})
        return jaxpr if _open(program) is program else program.replace(jaxpr=jaxpr)

    def _equation(self, equation: JaxprEqn, devices: int) -> list[JaxprEqn]:
        name, params = equation.primitive.name, equation.params
        if not _is_or_holds_control_flow(equation, self.into_kernels):
            return [equation]
        if platforms := params.get("branches_platforms"):
            # The recording runs on a CPU, but must go the way of the target.
            index = next(i for i, names in enumerate(platforms) if names is None or self.platform in names)
            return [
                _with(equation, branches=(self.rewrite(params["branches"][index], devices),) * len(platforms))
            ]
        # An unrolled scan has fewer turns than its body has runs, so the compiled text must tell its length.
        if name not in _ARMS or (name == "scan" and params["unroll"] != 1):
            if name == "shard_map":
                devices = params["mesh"].size
            inner = {key: self.rewrite(value, devices) for key, value in params.items() if _is_jaxpr(value)}
            return [_with(equation, **inner)]

        site, key = len(self.sites), _ARMS[name]
        arms = params[key] if name == "cond" else [params[key]]
        self.sites[site] = Site(Fraction(), [Fraction()] * len(arms), name == "scan")
        arms = [self.rewrite(arm, devices, self._ticks(site, i, devices)) for i, arm in enumerate(arms)]
        inner = {key: tuple(arms) if name == "cond" else arms[0]}
        if name == "while":
            inner["cond_jaxpr"] = self.rewrite(params["cond_jaxpr"], devices)
        source = equation.source_info
        source = source.replace(name_stack=source.name_stack.extend(f"site_{site}"))
        return [*self._ticks(site, None, devices), _with(equation, **inner).replace(source_info=source)]

    def _ticks(self, site: int, arm: int | None, devices: int) -> list[JaxprEqn]:
        if not (tick := self.tick):
            return []
        return jax.make_jaxpr(lambda: jax.debug.callback(lambda: tick((site, arm, devices))))().eqns


_ARMS = {"cond": "branches", "while": "body_jaxpr", "scan": "jaxpr"}
_KERNELS = ("pallas_call", "mpmd_map")


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def _open(program: Any) -> Jaxpr:
    return getattr(program, "jaxpr", program)


def inner_jaxprs(params: dict[str, Any]) -> Iterator[Jaxpr]:
    for value in params.values():
        yield from map(_open, filter(_is_jaxpr, value if isinstance(value, tuple) else [value]))


def arms_of(equation: JaxprEqn) -> list[Jaxpr]:
    """The branches, or the loop's body."""
    return list(inner_jaxprs({"arms": equation.params[_ARMS[equation.primitive.name]]}))


def _has_control_flow(program: Any, into_kernels: bool) -> bool:
    return any(_is_or_holds_control_flow(each, into_kernels) for each in _open(program).eqns)


def _is_or_holds_control_flow(equation: JaxprEqn, into_kernels: bool) -> bool:
    if equation.primitive.name in _KERNELS and not into_kernels:  # It is one instruction, whatever it holds.
        return False
    if equation.primitive.name in _ARMS and not equation.params.get("branches_platforms"):
        return True
    return any(_has_control_flow(each, into_kernels) for each in inner_jaxprs(equation.params))


def _callback_effects(holders: Any) -> set[Any]:
    """Unless every level above a callback declares its effect, JAX drops it as dead code."""
    return {effect for each in holders for effect in each.effects if "Debug" in type(effect).__name__}


def _with(equation: JaxprEqn, **changes: Any) -> JaxprEqn:
    params = {**equation.params, **changes}
    return equation.replace(
        params=params, effects={*equation.effects, *_callback_effects(inner_jaxprs(params))}
    )
