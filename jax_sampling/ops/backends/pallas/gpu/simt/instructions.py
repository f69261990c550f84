"""The GPU instructions that Pallas lacks: per-thread memory accesses, atomics, shuffles and barriers.

Every value in a kernel is a JAX scalar, which Mosaic GPU holds in one register of each thread. Arithmetic is
plain `jnp`, and control flow is `lax.cond` and `lax.while_loop`, on conditions that may differ by thread.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref, nvvm
from jaxtyping import Int32, Shaped

from jax_sampling.ops.backends.pallas.kernel.task import Ref

WARP_SIZE = 32
MAX_VECTOR_BYTES = 16

type Index = ArrayLike | tuple[ArrayLike, ...]
type Operator = Literal["add", "min", "max"]

_SCALAR = plgpu.Layout.WG_SPLAT(())

# JAX 0.12 rejects a kernel that may write to an input. JAX 0.11 has no flag to say that it does not.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """The function of an `inline_mgpu` equation. Mosaic GPU calls it; the interpreter reads its fields."""

    opcode: str
    emit: Callable[..., Sequence[ir.Value] | None]
    """Emits MLIR. It takes a memref for a `Ref`, and a scalar for each other operand."""

    result_dtypes: Sequence[Any] = ()
    operator: Operator | None = None

    def __call__(self, launch_context: Any, *operands: Any) -> list[mgpu.FragmentedArray]:
        values = (each if isinstance(each, ir.Value) else each.registers.item() for each in operands)
        return [
            mgpu.FragmentedArray.splat(value, (), is_signed=utils.is_signed(dtype))
            for value, dtype in zip(self.emit(*values) or (), self.result_dtypes, strict=True)
        ]

    def bind(self, *scalars: ArrayLike, ref: Ref | None = None) -> list[Shaped[Array, ""]]:
        """Adds the instruction to the kernel that is being traced."""
        refs = () if ref is None else (ref,)
        ref_type = _READ_ONLY if self.opcode == "load" else plgpu.RefType()
        return plgpu.inline_mgpu(
            arg_types=(ref_type,) * len(refs) + (_SCALAR,) * len(scalars),
            return_type=[plgpu.ShapeDtypeStruct((), dtype, _SCALAR) for dtype in self.result_dtypes],
        )(self)(*refs, *map(jnp.asarray, scalars))


def get_thread_index() -> Int32[Array, ""]:
    """Returns the index of this thread in its CTA."""

    def emit() -> list[ir.Value]:
        return [arith.index_cast(_get_int_type(32), gpu.thread_id(gpu.Dimension.x))]

    return Instruction("thread_index", emit, [jnp.int32]).bind()[0]


def load_vector(ref: Ref, index: Index, length: int) -> list[Shaped[Array, ""]]:
    """Loads `length` consecutive elements at once. The address must be a multiple of their total size."""
    dtype = jnp.dtype(jnp.uint8 if ref.dtype == bool else ref.dtype)

    def emit(array: ir.Value, *indices: ir.Value) -> list[ir.Value]:
        element_type = utils.dtype_to_ir_type(dtype)
        address = _emit_address(array, indices, element_type)
        if length == 1:
            return [llvm.load(element_type, address)]
        vector = llvm.load(
            ir.VectorType.get([length], element_type), address, alignment=length * dtype.itemsize
        )
        return [llvm.extractelement(vector, _emit_constant(offset)) for offset in range(length)]

    values = Instruction("load", emit, [dtype] * length).bind(*_to_tuple(index), ref=ref)
    return [each != 0 for each in values] if ref.dtype == bool else values


def load(ref: Ref, index: Index) -> Shaped[Array, ""]:
    return load_vector(ref, index, 1)[0]


def store(ref: Ref, index: Index, value: ArrayLike) -> None:
    def emit(array: ir.Value, value: ir.Value, *indices: ir.Value) -> None:
        llvm.store(value, _emit_address(array, indices, value.type))

    Instruction("store", emit).bind(jnp.asarray(value, ref.dtype), *_to_tuple(index), ref=ref)


def store_if(condition: Shaped[Array, ""], stores: Sequence[tuple[Ref, Index, ArrayLike]]) -> None:
    """Each of `stores` is the arguments of a `store`."""

    def store_all() -> None:
        for arguments in stores:
            store(*arguments)

    run_if(condition, store_all)


def update_atomically(operator: Operator, ref: Ref, index: Index, value: ArrayLike) -> Int32[Array, ""]:
    """Combines `value` into an int32 element of shared memory, and returns the element's previous value."""

    def emit(array: ir.Value, value: ir.Value, *indices: ir.Value) -> list[ir.Value]:
        address, kind = _emit_address(array, indices, value.type), getattr(llvm.AtomicBinOp, operator)
        return [llvm.atomicrmw(kind, address, value, llvm.AtomicOrdering.monotonic, syncscope="block")]

    return Instruction("atomic", emit, [jnp.int32], operator).bind(value, *_to_tuple(index), ref=ref)[0]


def shuffle(value: Shaped[Array, ""], source_lane: Int32[Array, ""]) -> Shaped[Array, ""]:
    """Returns the 32-bit `value` of another lane, modulo 32. All lanes of the warp must call it."""

    def emit(value: ir.Value, lane: ir.Value) -> list[ir.Value]:
        all_lanes, last_lane = _emit_constant(-1), _emit_constant(WARP_SIZE - 1)
        return [nvvm.shfl_sync(all_lanes, value, lane, last_lane, nvvm.ShflKind.idx)]

    return Instruction("shuffle", emit, [value.dtype]).bind(value, source_lane)[0]


def reduce_warp(operator: Operator, value: Int32[Array, ""]) -> Int32[Array, ""]:
    """Reduces `value` over the lanes of a warp, all of which must call it."""

    def emit(value: ir.Value) -> list[ir.Value]:
        return [utils.redux(value, _emit_constant(-1), getattr(utils.ReductionKind, operator.upper()))]

    return Instruction("reduce_warp", emit, [jnp.int32], operator).bind(value)[0]


def synchronize_threads() -> None:
    """A barrier, which all threads of the CTA must reach. It orders their accesses to shared memory."""

    def emit() -> None:
        gpu.barrier()

    Instruction("barrier", emit).bind()


def launch_next_kernel() -> None:
    """Lets the next kernel start, and run up to its `wait_for_previous_kernel`.

    Pallas's function for this would also let the calling kernel start before its own inputs are written.
    """

    def emit() -> None:
        llvm.inline_asm(None, [], "griddepcontrol.launch_dependents;", "", has_side_effects=True)

    Instruction("launch_next_kernel", emit).bind()


def wait_for_previous_kernel() -> None:
    """Blocks until the previous kernel has ended, and its stores are visible."""
    plgpu.griddepcontrol_wait()


def make_boolean(value: bool) -> Shaped[Array, ""]:
    """Mosaic GPU cannot lower a boolean constant, but folds a comparison of integer constants."""
    return jnp.int32(value) != 0


def run_if(condition: Shaped[Array, ""], body: Callable[[], None]) -> None:
    """Runs `body` in the threads whose `condition` holds."""
    lax.cond(condition, body, lambda: None)


def _to_tuple(index: Index) -> tuple[ArrayLike, ...]:
    return index if isinstance(index, tuple) else (index,)


def _get_int_type(bit_count: int) -> ir.Type:
    return ir.IntegerType.get_signless(bit_count)


def _emit_constant(value: int) -> ir.Value:
    return utils.c(value, _get_int_type(32))


def _emit_address(array: ir.Value, indices: Sequence[ir.Value], element_type: ir.Type) -> ir.Value:
    """Offsets have 64 bits. `memref_ptr` gets only the base, since it assumes 1-bit booleans."""
    base, offset, *_ = memref.extract_strided_metadata(array)
    offset_type = _get_int_type(64)
    offset = arith.index_cast(offset_type, offset)
    strides, _ = ir.MemRefType(array.type).get_strides_and_offset()
    for index, stride in zip(indices, strides, strict=True):
        offset = arith.addi(offset, arith.muli(arith.extui(offset_type, index), utils.c(stride, offset_type)))
    return utils.getelementptr(utils.memref_ptr(base), [offset], element_type)
