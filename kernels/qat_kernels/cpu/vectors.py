"""Writing vector code in Python.

A kernel is a Python function that runs once, when it is compiled, and each operation on a `Value`
then emits an LLVM instruction. So Python's own `if` and `for` choose and unroll code, as Triton's
constants do, while `when` and `loop` branch at run time. Vectors have 16 lanes on every machine:
LLVM makes them one AVX-512 register, two of AVX2 or four of NEON.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from llvmlite import ir

LANES = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

Element: TypeAlias = Any  # one of the types above
Operand: TypeAlias = "Value | int | float"

# Where the kernel that this thread is compiling has got to.
BUILDER: ContextVar[Any] = ContextVar("builder")


def bits_in(element: Element) -> int:
    return {F16: 16, F32: 32}.get(element) or element.width


def _operator(on_integers: str, on_floats: str = "", swap: bool = False) -> Callable[..., Value]:
    def apply(self: Value, other: Operand) -> Value:
        first, second = _alike(other, self) if swap else _alike(self, other)
        emit = getattr(BUILDER.get(), on_floats if first.is_float else on_integers)
        return Value(emit(first.raw, second.raw))

    return apply


def _comparison(symbol: str) -> Callable[..., Any]:
    def apply(self: Value, other: Operand) -> Value:
        builder, (first, second) = BUILDER.get(), _alike(self, other)
        floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value(
            (floats if first.is_float else builder.icmp_signed)(symbol, first.raw, second.raw)
        )

    return apply


class Value:
    """A scalar or a vector in a kernel. A number or a scalar that meets a vector is broadcast.

    Integers compare as signed, and `//`, `%` and `>>` take them as unsigned.
    """

    def __init__(self, raw: Any) -> None:
        self.raw, self.lanes = raw, getattr(raw.type, "count", None)
        self.element = raw.type.element if self.lanes else raw.type
        self.is_float = self.element in (F16, F32)

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", swap=True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __invert__(self) -> Value:
        return Value(BUILDER.get().not_(self.raw))

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs; use `when` or `where`")

    def to(self, element: Element) -> Value:
        """Each lane converted. An integer is widened with zeros, or cut to its low bits."""
        if element == self.element:
            return self
        wider = bits_in(element) > bits_in(self.element)
        if element in (F16, F32):
            name = ("fpext" if wider else "fptrunc") if self.is_float else "sitofp"
        else:
            name = "fptosi" if self.is_float else "zext" if wider else "trunc"
        return Value(getattr(BUILDER.get(), name)(self.raw, _type(element, self.lanes)))

    def view(self, element: Element) -> Value:
        """The same bits as another type, in as many lanes as they fill."""
        lanes = self.lanes and self.lanes * bits_in(self.element) // bits_in(element)
        return Value(BUILDER.get().bitcast(self.raw, _type(element, lanes)))

    def take(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """These lanes of this vector, where those of `other` follow its own."""
        second, order = self if other is None else other, constant(list(lanes), I32)
        return Value(BUILDER.get().shuffle_vector(self.raw, second.raw, order.raw))

    def lane(self, number: int) -> Value:
        return Value(BUILDER.get().extract_element(self.raw, I32(number)))

    def broadcast(self, lanes: int | None = LANES) -> Value:
        if self.lanes or not lanes:
            return self
        empty = ir.Constant(_type(self.element, lanes), None)
        return Value(BUILDER.get().insert_element(empty, self.raw, I32(0))).take([0] * lanes)


def constant(value: Any, element: Element, lanes: int | None = None) -> Value:
    """A number, in each of any `lanes`; or a list of numbers as a vector."""
    if isinstance(value, list) or lanes:
        values = value if isinstance(value, list) else [value] * (lanes or 0)
        items = [constant(each, element).raw for each in values]
        return Value(ir.Constant(_type(element, len(items)), items))
    if element in (F16, F32):
        return Value(element(float(value)))
    half = 1 << element.width - 1
    return Value(element((value + half) % (2 * half) - half))


def lane_numbers(element: Element = I32, lanes: int = LANES) -> Value:
    return constant(list(range(lanes)), element)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    first, second = (x.broadcast(condition.lanes) for x in _alike(chosen, otherwise))
    return Value(BUILDER.get().select(condition.raw, first.raw, second.raw))


def minimum(first: Operand, second: Operand) -> Value:
    """The lesser, or `second` if either is NaN. That is what one x86 instruction gives."""
    first, second = _alike(first, second)
    return where(first < second, first, second)


def maximum(first: Operand, second: Operand) -> Value:
    """The greater, or `second` if either is NaN."""
    first, second = _alike(first, second)
    return where(first > second, first, second)


def intrinsic(name: str, *values: Value, result: Element = None) -> Value:
    """The LLVM intrinsic `name`, whose `result` is by default of its first argument's type."""
    kind = values[0].raw.type
    return _call(f"llvm.{name}.{_suffix(kind)}", result or kind, *(x.raw for x in values))


def x86_bf16(values: Value) -> Value:
    """AVX-512's rounding to bf16, which takes subnormals for zero."""
    return _call("llvm.x86.avx512bf16.cvtneps2bf16.512", _type(I16, LANES), values.raw)


class Pointer:
    """An address and the type that lies there. Indices count elements; nothing need be aligned."""

    def __init__(self, address: Any, element: Element) -> None:
        if isinstance(address, Value):
            address = BUILDER.get().inttoptr(address.raw, ir.PointerType())
        self.raw, self.element = address, element

    def __add__(self, index: Value | int) -> Pointer:
        steps = index if isinstance(index, Value) else constant(index, I64)
        moved = BUILDER.get().gep(self.raw, [steps.raw], source_etype=self.element)
        return Pointer(moved, self.element)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load(lanes=None)

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        (self + index).store(value if isinstance(value, Value) else constant(value, self.element))

    def view(self, element: Element) -> Pointer:
        return Pointer(self.raw, element)

    def load(self, count: Value | None = None, lanes: int | None = LANES) -> Value:
        """A vector. With a `count`, only so many lanes are read, and the rest are zero."""
        kind = _type(self.element, lanes)
        if count is None:
            return Value(BUILDER.get().load(self.raw, align=1, typ=kind))
        arguments = self.raw, I32(1), _mask(count, kind.count), ir.Constant(kind, None)
        return _call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, *arguments)

    def store(self, value: Value, count: Value | None = None) -> None:
        """Write `value`, or only its first `count` lanes."""
        # LLVM 22 writes too many bytes for a narrowed vector if it knows that the count is one.
        assert count is None or not isinstance(count.raw, ir.Constant)
        assert value.element == self.element
        if count is None:
            BUILDER.get().store(value.raw, self.raw, align=1)
            return
        arguments = value.raw, self.raw, I32(1), _mask(count, value.raw.type.count)
        _call(f"llvm.masked.store.{_suffix(value.raw.type)}.p0", ir.VoidType(), *arguments)

    def atomic(self, operation: str, value: Value) -> None:
        BUILDER.get().atomic_rmw(operation, self.raw, value.raw, "monotonic")

    def prefetch(self) -> None:
        """Start to bring this address into the cache. It need not be valid."""
        _call("llvm.prefetch.p0", ir.VoidType(), self.raw, I32(0), I32(2), I32(1))


def buffer(element: Element, count: int) -> Pointer:
    """Room on the stack, which is not cleared."""
    builder = BUILDER.get()
    with builder.goto_entry_block():
        room = builder.alloca(element, count)
    room.align, room.type = 64, ir.PointerType()  # untyped, so that it can hold vectors
    return Pointer(room, element)


class Variable:
    """A value that a loop or a branch changes."""

    def __init__(self, first: Value) -> None:
        builder = BUILDER.get()
        with builder.goto_entry_block():
            self._cell = builder.alloca(first.raw.type)
        self.set(first)

    def get(self) -> Value:
        return Value(BUILDER.get().load(self._cell))

    def set(self, value: Value) -> None:
        BUILDER.get().store(value.raw, self._cell)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with BUILDER.get().if_then(condition.raw):
        yield


def loop(start: Value | int, stop: Value, step: Value | int = 1) -> Iterator[Value]:
    """`range` at run time. The body of the `for` runs once, to emit the loop's code."""
    builder, counter = BUILDER.get(), Variable(_alike(start, stop)[0])
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = counter.get()
    builder.cbranch((index < stop).raw, body, after)
    builder.position_at_end(body)
    yield index
    counter.set(index + step)
    builder.branch(test)
    builder.position_at_end(after)


def vectors(
    start: Value | int, stop: Value, ragged: bool, lanes: int = LANES
) -> Iterator[tuple[Value, Value | None]]:
    """Where each vector of a range starts, with None, or the count of a last one that is short.

    The body runs twice if the range may be `ragged`, to emit the code of that last vector.
    """
    end = stop - (stop - start) % lanes if ragged else stop
    for index in loop(start, end, lanes):
        yield index, None
    if ragged:
        with when(end < stop):
            yield end, stop - end


def _type(element: Element, lanes: int | None) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _alike(first: Operand, second: Operand) -> tuple[Value, Value]:
    if not isinstance(first, Value):
        assert isinstance(second, Value)
        return constant(first, second.element, second.lanes), second
    if not isinstance(second, Value):
        return first, constant(second, first.element, first.lanes)
    return first.broadcast(second.lanes), second.broadcast(first.lanes)


def _mask(count: Value, lanes: int) -> Any:
    return (lane_numbers(I32, lanes) < count.to(I32)).raw


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def _call(name: str, result: Any, *arguments: Any) -> Value:
    builder = BUILDER.get()
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [x.type for x in arguments]), name
    )
    return Value(builder.call(function, arguments))
