"""What Numba lacks: bit casts, raw pointers, stack buffers, short vectors and atomics.

Kernels use pointers rather than arrays, whose negative-index checks stop LLVM from vectorising.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def bits_of(_: Any, value: Any) -> Any:
    """The bits of an fp32, as an int32."""
    return types.int32(types.float32), _bitcast


@intrinsic
def float_of(_: Any, bits: Any) -> Any:
    """The fp32 with the low 32 bits of an integer."""
    return types.float32(types.int32), _bitcast


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """An address as a pointer to `element`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(element.dtype)(types.int64, element), generate


@intrinsic
def advance(_: Any, start: Any, count: Any) -> Any:
    """The pointer `count` elements after `start`."""
    return start(start, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def reinterpret(_: Any, start: Any, element: Any) -> Any:
    """The same address as a pointer to `element`."""
    return types.CPointer(element.dtype)(start, element), _bitcast


@intrinsic(prefer_literal=True)
def stack(_: Any, count: Any, element: Any) -> Any:
    """A buffer of a constant `count` of `element`, which lives until the caller returns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            buffer = builder.alloca(context.get_value_type(element.dtype), count.literal_value)
        buffer.align = 64
        return buffer

    return types.CPointer(element.dtype)(count, element), generate


@intrinsic(prefer_literal=True)
def vector_amax(_: Any, start: Any, count: Any) -> Any:
    """The largest magnitude, as bits, of a constant `count`. LLVM vectorises short loops badly."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(32), count.literal_value)
        name = f"llvm.vector.reduce.smax.v{vector.count}i32"
        reduce = builder.module.declare_intrinsic(
            name, fnty=ir.FunctionType(vector.element, [vector])
        )
        values = builder.load(builder.bitcast(args[0], ir.PointerType(vector)), align=4)
        return builder.call(reduce, [builder.and_(values, vector([0x7FFFFFFF] * vector.count))])

    return types.int32(start, count), generate


@intrinsic(prefer_literal=True)
def vector_fill(_: Any, start: Any, count: Any, value: Any) -> Any:
    """Store `value` a constant `count` of times."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = ir.VectorType(ir.IntType(32), count.literal_value)
        vector = ir.VectorType(args[2].type, lanes.count)
        first = builder.insert_element(vector(None), args[2], lanes.element(0))
        repeated = builder.shuffle_vector(first, first, lanes(None))
        builder.store(repeated, builder.bitcast(args[0], ir.PointerType(vector)), align=4)

    return types.void(start, count, start.dtype), generate


@intrinsic
def call_kernel(_: Any, address: Any, begin: Any, end: Any, job: Any) -> Any:
    """Call the compiled kernel at an address, with a pointer to its job."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kernel = ir.FunctionType(ir.VoidType(), [argument.type for argument in args[1:]])
        builder.call(builder.inttoptr(args[0], ir.PointerType(kernel)), args[1:])

    return types.void(types.int64, types.int64, types.int64, job), generate


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_: Any, cell: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, args[0], args[1], "monotonic")

        return cell.dtype(cell, cell.dtype), generate

    return update


atomic_max = _atomic("max")
atomic_add = _atomic("add")
