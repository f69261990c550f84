"""Runs a kernel's jaxpr in NumPy, with the threads of many CTAs in lockstep.

Lockstep execution alone would hide the faults of concurrency, so they are checked for, here and in `memory`.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, cast

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Bool, Int

from jax_sampling.ops.backends.pallas.gpu.simt.instructions import WARP_SIZE, Instruction
from jax_sampling.ops.backends.pallas.gpu.simt.memory import (
    OPERATORS,
    Access,
    ActiveThreads,
    KernelError,
    Memory,
    SharedMemory,
    Values,
)

MAX_LOOP_ITERATIONS = 10_000


def _divide(a: Values, b: Values) -> Values:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _select(which: Values, *cases: Values) -> Values:
    return (
        np.where(which, cases[1], cases[0]) if which.dtype == bool else np.choose(which, cases, mode="clip")
    )


def _convert(values: Values, dtype: np.dtype) -> Values:
    """Like a GPU, it saturates a float that is out of an integer type's range, and converts NaN to 0."""
    if values.dtype.kind == "f" and dtype.kind in "iu":
        values = np.nan_to_num(values.astype(np.float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def _count_leading_zeros(values: Values) -> Values:
    return (32 - np.frexp(values.astype(np.uint32).astype(np.float64))[1]).astype(values.dtype)


_ARITHMETIC: dict[str, Callable[..., Values]] = {
    **OPERATORS,
    **{name: getattr(np, name) for name in ("abs", "exp", "log")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "clz": _count_leading_zeros,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": lambda a, b: (a.astype(np.uint32) >> b.astype(np.uint32)).astype(a.dtype),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select_n": _select,
}


@dataclasses.dataclass
class CtaCounts:
    """What each CTA executed."""

    barriers: Int[np.ndarray, " ctas"]
    load_rounds: Int[np.ndarray, " ctas"]
    """Stretches of code with a global load. A barrier, a loop iteration or a grid dependency starts one."""

    global_bytes: Int[np.ndarray, " ctas"]
    """Loaded and stored. Adjacent threads that load one address count once."""


class Interpreter:
    """Executes some CTAs together. A branch runs in those that take it, under a mask of their threads."""

    def __init__(self, cta_count: int, thread_count: int) -> None:
        self.counts = CtaCounts(*np.zeros((3, cta_count), np.int32))
        self.all_threads = ActiveThreads(
            np.arange(cta_count).reshape(-1, 1, 1),
            np.ones((1, 1, 1), bool),
            np.arange(thread_count, dtype=np.int32).reshape(1, -1, WARP_SIZE),
        )
        self._is_loading, self._has_waited = np.zeros((2, cta_count), bool)

    def run_jaxpr(self, program: ClosedJaxpr, arguments: Sequence[Any], threads: ActiveThreads) -> list[Any]:
        jaxpr = program.jaxpr
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*program.consts, *arguments), strict=True))

        def get_value(atom: Var | Literal) -> Any:
            return (
                np.asarray(atom.val, cast(Any, atom.aval).dtype)
                if isinstance(atom, Literal)
                else values[atom]
            )

        for equation, dead_variables in zip(jaxpr.eqns, _find_dead_variables(jaxpr), strict=True):
            results = self._run_equation(equation, [get_value(each) for each in equation.invars], threads)
            values.update(zip(equation.outvars, results, strict=True))
            for variable in dead_variables:
                del values[variable]
        return [get_value(each) for each in jaxpr.outvars]

    def _run_equation(self, equation: JaxprEqn, operands: list[Any], threads: ActiveThreads) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _ARITHMETIC:
            _check_integer_operand(name, operands[-1], threads)
            return [_ARITHMETIC[name](*operands)]
        match name:
            case "convert_element_type":
                return [_convert(operands[0], params["new_dtype"])]
            case "bitcast_convert_type":
                return [operands[0].view(params["new_dtype"])]
            case "jit":
                return self.run_jaxpr(params["jaxpr"], operands, threads)
            case "cond":
                return self._run_branches(params["branches"], operands[0], operands[1:], threads)
            case "while":
                return self._run_loop(operands, threads, **params)
            case "inline_mgpu_p" | "inline_mgpu":
                return self._run_instruction(equation, operands, threads)
            case "new_ref":
                return operands
            case "griddepcontrol_wait":
                self._is_loading[threads.ctas] = False
                self._has_waited[threads.ctas] |= threads.mask.all()
                return []
        raise NotImplementedError(f"the GPU kernel interpreter has no rule for the primitive {name!r}")

    def _run_branches(
        self, branches: Sequence[ClosedJaxpr], index: Values, operands: list[Any], threads: ActiveThreads
    ) -> list[Any]:
        results = None
        for number, branch in enumerate(branches):
            results = self._run_masked(branch, operands, threads, index == number, results)
        assert results is not None
        return results

    def _run_loop(
        self,
        operands: list[Any],
        threads: ActiveThreads,
        *,
        cond_jaxpr: ClosedJaxpr,
        cond_nconsts: int,
        body_jaxpr: ClosedJaxpr,
        body_nconsts: int,
    ) -> list[Any]:
        constant_count = cond_nconsts + body_nconsts
        body_constants, carry = operands[cond_nconsts:constant_count], operands[constant_count:]
        for _ in range(MAX_LOOP_ITERATIONS):
            (continues,) = self.run_jaxpr(cond_jaxpr, operands[:cond_nconsts] + carry, threads)
            if not (has_thread := _reduce_ctas(np.any, threads.mask & continues, threads)).any():
                return carry
            self._is_loading[threads.ctas[has_thread]] = False
            carry = self._run_masked(body_jaxpr, body_constants + carry, threads, continues, carry) or []
        raise KernelError(f"a loop did not end within {MAX_LOOP_ITERATIONS} iterations")

    def _run_masked(
        self,
        program: ClosedJaxpr,
        operands: list[Any],
        threads: ActiveThreads,
        condition: Values,
        defaults: list[Values] | None,
    ) -> list[Values] | None:
        """Returns the results of `program` in the threads that meet `condition`, and `defaults` elsewhere."""
        mask = _collapse_equal_axes(threads.mask & condition)
        has_thread = _reduce_ctas(np.any, mask, threads)
        if not has_thread.any():
            return defaults

        def select_ctas(value: Any) -> Any:
            is_per_cta = isinstance(value, np.ndarray) and value.ndim and len(value) > 1
            return value[has_thread] if is_per_cta and not has_thread.all() else value

        def merge_result(value: Values, default: Values | None) -> Values:
            if not has_thread.all() and value.ndim and len(value) > 1:
                value = value[np.maximum(np.cumsum(has_thread) - 1, 0)]
            return value if default is None or mask.all() else np.where(mask, value, default)

        selected = ActiveThreads(select_ctas(threads.ctas), select_ctas(mask), threads.indices)
        results = self.run_jaxpr(program, [select_ctas(each) for each in operands], selected)
        return list(itertools.starmap(merge_result, itertools.zip_longest(results, defaults or ())))

    def _run_instruction(self, equation: JaxprEqn, operands: list[Any], threads: ActiveThreads) -> list[Any]:
        instruction: Instruction = equation.params["mgpu_fn"]
        match instruction.opcode, operands:
            case "thread_index", []:
                return [threads.indices]
            case "load", [memory, *indices]:
                access, length = Access(threads, indices), len(instruction.result_dtypes)
                addresses = self._compute_addresses(memory, access, length, is_load=True)
                return [access.unflatten(memory.load(access, addresses + each)) for each in range(length)]
            case "store", [memory, value, *indices]:
                access = Access(threads, indices, value)
                memory.store(access, self._compute_addresses(memory, access))
                return []
            case "atomic", [memory, value, *indices]:
                access, previous = Access(threads, indices, value), None
                addresses = self._compute_addresses(memory, access)
                if instruction.operator == "add" and type(equation.outvars[0]) is Var:  # The result is used.
                    previous = access.unflatten(memory.compute_previous_sums(access, addresses))
                memory.update_atomically(instruction.operator, access, addresses)
                return [previous]
            case "shuffle", [value, source_lane]:
                _check_whole_warps(threads)
                value, source_lane = np.broadcast_arrays(value, source_lane % WARP_SIZE, threads.indices)[:2]
                return [np.take_along_axis(value, source_lane, -1)]
            case "reduce_warp", [value]:
                _check_whole_warps(threads)
                value = np.broadcast_arrays(value, threads.indices)[0]
                reduce_lanes = OPERATORS[str(instruction.operator)].reduce
                return [_collapse_equal_axes(reduce_lanes(value, -1, value.dtype, keepdims=True))]
            case "barrier", []:
                self.run_barrier(instruction, threads)
                return []
            case "launch_next_kernel", []:
                return []
        raise NotImplementedError(f"the GPU kernel interpreter has no rule for {instruction.opcode!r}")

    def run_barrier(self, instruction: Instruction, threads: ActiveThreads) -> None:
        if not threads.mask.all():
            raise KernelError("divergent barrier: only some threads of a CTA reach it")
        self.counts.barriers[threads.ctas] += 1
        self._is_loading[threads.ctas] = False

    def _compute_addresses(
        self, memory: Memory, access: Access, length: int = 1, is_load: bool = False
    ) -> Values:
        """Also counts the accesses to global memory."""
        addresses = memory.compute_addresses(access, length)
        if memory.needs_wait and not self._has_waited[access.ctas].all():
            raise KernelError(f"race on {memory.name}: it is accessed before `wait_for_previous_kernel`")
        if not isinstance(memory, SharedMemory):
            is_distinct = (np.diff(addresses, prepend=-1) != 0) | (np.diff(access.ctas, prepend=-1) != 0)
            access_counts = np.bincount(access.ctas[is_distinct], minlength=len(self._is_loading))
            self.counts.global_bytes += access_counts * length * memory.data.itemsize
            if is_load:
                self.counts.load_rounds += (access_counts > 0) & ~self._is_loading
                self._is_loading |= access_counts > 0
        return addresses


def _check_integer_operand(name: str, operand: Values, threads: ActiveThreads) -> None:
    if name.startswith("shift") and (threads.mask & ((operand < 0) | (operand > 31))).any():
        raise KernelError("undefined shift: the amount is outside [0, 31]")
    if name in ("div", "rem") and operand.dtype.kind != "f" and (threads.mask & (operand == 0)).any():
        raise KernelError("undefined integer division: the divisor is 0")


def _check_whole_warps(threads: ActiveThreads) -> None:
    if (threads.mask.any(-1) != threads.mask.all(-1)).any():
        raise KernelError("divergent shuffle or reduction: only some lanes of a warp reach it")


def _reduce_ctas(
    reduction: Callable[..., Any], mask: Values, threads: ActiveThreads
) -> Bool[np.ndarray, " ctas"]:
    return np.broadcast_to(reduction(mask, (1, 2)), len(threads.ctas))


def _collapse_equal_axes(values: Values) -> Values:
    """Shrinks the lane and warp axes to size 1 where possible, which makes later arithmetic cheaper."""

    def collapse_axis(values: Values, axis: int) -> Values:
        first = values.take([0], axis)
        return first if (values == first).all() else values

    return reduce(collapse_axis, (2, 1), values)


_dead_variables: weakref.WeakKeyDictionary[Jaxpr, list[set[Var]]] = weakref.WeakKeyDictionary()


def _find_dead_variables(jaxpr: Jaxpr) -> list[set[Var]]:
    """Returns, for each equation, the variables that it uses last. Freeing them keeps the rest in cache."""
    if jaxpr not in _dead_variables:
        live, dead = {each for each in jaxpr.outvars if isinstance(each, Var)}, []
        for equation in reversed(jaxpr.eqns):
            dead.append({each for each in equation.invars if isinstance(each, Var)} - live)
            live |= dead[-1]
        _dead_variables[jaxpr] = dead[::-1]
    return _dead_variables[jaxpr]
