"""`contract`: any einsum of two operands, brought to the form of a batched matrix product."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qat.ops.autograd import quantized_product
from qat.ops.products import MATMUL
from qat.ops.quantizer import Caster
from qat.spec import Spec, SpecLike, as_spec
from qat.wire import Codec


class Equation(NamedTuple):
    """The modes of each tensor, one character each, with any ellipsis spelled out."""

    a: str
    b: str
    result: str

    @classmethod
    def parse(cls, text: str, a_rank: int, b_rank: int) -> "Equation":
        if not isinstance(text, str):
            raise TypeError(f"equation must be a string such as 'mk,nk->mn'; got {text!r}")
        inputs, arrow, result = text.replace(" ", "").partition("->")
        terms = inputs.split(",")
        letters = "".join([term.replace("...", "", 1) for term in (*terms, result)])
        if len(terms) != 2 or not all(c.isascii() and c.isalpha() for c in letters):
            raise ValueError(f"equation must have two operands, as in 'mk,nk->mn'; got {text!r}")

        spare = [_unnamed(text, *pair) for pair in zip(terms, (a_rank, b_rank), strict=True)]
        # An ellipsis takes characters that no equation can hold, aligned to the right.
        unnamed = "".join([chr(0x100 + i) for i in range(max(spare))])
        a, b = [
            t.replace("...", unnamed[len(unnamed) - n :]) for t, n in zip(terms, spare, strict=True)
        ]
        if not arrow:
            result = "..." + "".join(sorted([c for c in letters if letters.count(c) == 1]))
        result = result.replace("...", unnamed)
        for mode in result:
            if result.count(mode) > 1 or mode not in a + b:
                raise ValueError(
                    f"in {text!r}, {mode!r} must be in an operand, and once in the result"
                )
        return cls(a, b, result)


def contract(
    equation: str,
    a: Tensor,
    b: Tensor,
    d: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    spec: SpecLike = None,
) -> Tensor:
    """alpha * einsum(equation, Q(a), Q(b)) + beta * d, rounded once to a's dtype.

    `a` takes the spec's `input` cast and `b` its `weight` cast. The modes that they share and
    sum over are flattened, in a's order, before blocks are cut. A function stores nothing, so a
    running or delayed amax is the current one here; `QuantContraction` keeps one.
    """
    resolved = as_spec(spec)

    def caster(role: str, _: int) -> Caster:
        codec = resolved.output if role == "output" and isinstance(resolved.output, Codec) else None
        return Caster(resolved.cast_for(role), codec=codec)

    return contract_with(resolved, caster, equation, a, b, d, alpha, beta)


def contract_with(
    spec: Spec,
    caster: Callable[[str, int], Caster],
    equation: str,
    a: Tensor,
    b: Tensor,
    d: Tensor | None,
    alpha: float,
    beta: float,
) -> Tensor:
    for name, x in (("a", a), ("b", b), ("d", a if d is None else d)):
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            got = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} must be a floating-point tensor; got {got}")
    modes = Equation.parse(equation, a.dim(), b.dim())
    (a, a_modes), (b, b_modes) = _diagonal(a, modes.a), _diagonal(b, modes.b)
    sizes = _sizes(equation, [*zip(a_modes + b_modes, (*a.shape, *b.shape), strict=True)])
    batch, rows, columns, summed = _grouped(a_modes, b_modes, modes.result)

    matrices = [
        _as_matrices(a, a_modes, batch, rows, summed, sizes),
        _as_matrices(b, b_modes, batch, columns, summed, sizes),
    ]
    kept = batch + rows + columns
    unrounded = d is not None or alpha != 1 or len(kept) > len(modes.result)
    result = quantized_product(MATMUL, matrices, None, spec, caster, unrounded=unrounded)
    result = result.reshape([sizes[mode] for mode in kept])
    result = _in_order(result, kept, modes.result)
    if unrounded:
        result = _epilogue(result.to(torch.promote_types(result.dtype, a.dtype)), d, alpha, beta)
    return caster("output", 0).apply(result.to(a.dtype))


def _unnamed(text: str, term: str, rank: int) -> int:
    """How many dimensions the term's ellipsis stands for."""
    named = len(term.replace("...", ""))
    if rank < named or (rank > named and "..." not in term):
        raise ValueError(f"in {text!r}, {term!r} does not fit an operand of {rank} dimensions")
    return rank - named


def _diagonal(x: Tensor, modes: str) -> tuple[Tensor, str]:
    """Take the diagonal of each mode that an operand repeats."""
    for first, mode in enumerate(modes):
        second = modes.find(mode, first + 1)
        if second != -1:
            if x.shape[first] != x.shape[second]:
                raise ValueError(f"the repeated mode {mode!r} has two sizes in {tuple(x.shape)}")
            x = x.diagonal(0, first, second).movedim(-1, first)
            return _diagonal(x, modes[:second] + modes[second + 1 :])
    return x, modes


def _sizes(equation: str, extents: list[tuple[str, int]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for mode, size in extents:
        if mode not in sizes or sizes[mode] == 1:
            sizes[mode] = size
        elif size != 1 and size != sizes[mode]:
            name = repr(mode) if mode.isascii() else "'...'"
            raise ValueError(f"in {equation!r}, {name} is {sizes[mode]} long in a and {size} in b")
    return sizes


def _as_matrices(
    x: Tensor,
    modes: str,
    batch: list[str],
    free: list[str],
    summed: list[str],
    sizes: dict[str, int],
) -> Tensor:
    order = batch + free + summed
    x = x.permute([modes.index(mode) for mode in order]).expand([sizes[mode] for mode in order])
    flattened = [math.prod([sizes[mode] for mode in group]) for group in (free, summed)]
    return x.reshape([sizes[mode] for mode in batch] + flattened)


def _in_order(x: Tensor, modes: list[str], wanted: str) -> Tensor:
    """Permute to the wanted modes, summing those that only one operand had."""
    dropped = [mode for mode in modes if mode not in wanted]
    x = x.permute([modes.index(mode) for mode in [*wanted, *dropped]])
    return x.sum(list(range(len(wanted), len(modes)))) if dropped else x


def _epilogue(product: Tensor, d: Tensor | None, alpha: float, beta: float) -> Tensor:
    if d is None:
        return alpha * product
    pairs = zip(d.shape[::-1], product.shape[::-1], strict=False)
    if d.dim() > product.dim() or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(f"d must broadcast to {tuple(product.shape)}; got {tuple(d.shape)}")
    return alpha * product + beta * d.to(torch.promote_types(d.dtype, product.dtype))


def matrix_order(equation: str, b_rank: int) -> tuple[list[int], int]:
    """The dimensions of b in the order in which it is cast, and how many of the last are summed."""
    a_rank = len(str(equation).replace(" ", "").replace("...", "").partition(",")[0])
    modes = Equation.parse(equation, a_rank, b_rank)
    batch, _, columns, summed = _grouped(modes.a, modes.b, modes.result)
    return [modes.b.index(mode) for mode in dict.fromkeys(batch + columns + summed)], len(
        set(summed)
    )


def _grouped(a: str, b: str, result: str) -> tuple[list[str], ...]:
    """The batch modes, those of a alone, those of b alone, and the summed ones."""
    return (
        [mode for mode in a if mode in b and mode in result],
        [mode for mode in a if mode not in b],
        [mode for mode in b if mode not in a],
        [mode for mode in a if mode in b and mode not in result],
    )
