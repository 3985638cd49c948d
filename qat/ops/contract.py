"""`contract`: any einsum of two operands, brought to the form of a batched matrix product."""

import math
from typing import Any

import torch
from torch import Tensor

from qat.ops.autograd import quantized_product
from qat.ops.equation import Equation, grouped_indices
from qat.ops.products import MATMUL
from qat.ops.quantizer import ProductQuantizers
from qat.spec import SpecLike, as_spec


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

    The indices that a and b share and sum over are flattened, in a's order, before blocks are
    cut. A function stores nothing, so a running or delayed amax is the current one here;
    `qat.layers.QuantContraction` stores one.

    Args:
        equation: An einsum of two operands, such as "mk,nk->mn".
        a: The first operand. It takes the spec's `input` cast.
        b: The second operand. It takes the spec's `weight` cast.
        d: A tensor that broadcasts to the result, or None.
        alpha: The factor of the product.
        beta: The factor of `d`.
        spec: A `Spec`, a preset's name, or None for no cast.

    Returns:
        The result, in a's dtype.

    Raises:
        ValueError: The equation is malformed, or the shapes do not fit it.
        TypeError: An operand is not a floating-point tensor.

    Example:
        >>> a, b = torch.tensor([[1.0, 2.4]]), torch.tensor([[6.0, 1.0]])
        >>> qat.contract("mk,nk->mn", a, b, spec=qat.Cast("e2m1"))  # 2.4 becomes 2
        tensor([[8.]])
    """
    quantizers = ProductQuantizers.stateless(as_spec(spec))
    return contract_with(quantizers, None, equation, a, b, d, alpha, beta)


def contract_with(
    quantizers: ProductQuantizers,
    layer: Any,
    equation: str,
    a: Tensor,
    b: Tensor,
    d: Tensor | None,
    alpha: float,
    beta: float,
) -> Tensor:
    """`contract` with the quantizers of `layer`, which is None for a function."""
    for name, x in (("a", a), ("b", b), ("d", a if d is None else d)):
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            got = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} must be a floating-point tensor; got {got}")
    indices = Equation.parse(equation, a.dim(), b.dim())
    (a, a_indices), (b, b_indices) = _diagonal(a, indices.a), _diagonal(b, indices.b)
    sizes = _sizes(equation, [*zip(a_indices + b_indices, (*a.shape, *b.shape), strict=True)])
    batch, rows, columns, summed = grouped_indices(a_indices, b_indices, indices.result)

    left = _as_matrices(a, a_indices, batch, rows, summed, sizes)
    right = _as_matrices(b, b_indices, batch, columns, summed, sizes)
    kept = batch + rows + columns
    unrounded = d is not None or alpha != 1 or len(kept) > len(indices.result)
    result = quantized_product(MATMUL, quantizers, layer, (left,), right, unrounded=unrounded)
    result = result.reshape([sizes[index] for index in kept])
    result = _in_order(result, kept, indices.result)
    if unrounded:
        result = _epilogue(result.to(torch.promote_types(result.dtype, a.dtype)), d, alpha, beta)
    return quantizers.cast_output(result.to(a.dtype), layer)


def _diagonal(x: Tensor, indices: str) -> tuple[Tensor, str]:
    """Take the diagonal of each index that an operand repeats."""
    for first, index in enumerate(indices):
        second = indices.find(index, first + 1)
        if second != -1:
            if x.shape[first] != x.shape[second]:
                raise ValueError(f"the repeated index {index!r} has two sizes in {tuple(x.shape)}")
            x = x.diagonal(0, first, second).movedim(-1, first)
            return _diagonal(x, indices[:second] + indices[second + 1 :])
    return x, indices


def _sizes(equation: str, extents: list[tuple[str, int]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for index, size in extents:
        if index not in sizes or sizes[index] == 1:
            sizes[index] = size
        elif size != 1 and size != sizes[index]:
            name = repr(index) if index.isascii() else "'...'"
            raise ValueError(f"in {equation!r}, {name} is {sizes[index]} long in a and {size} in b")
    return sizes


def _as_matrices(
    x: Tensor,
    indices: str,
    batch: list[str],
    free: list[str],
    summed: list[str],
    sizes: dict[str, int],
) -> Tensor:
    order = batch + free + summed
    x = x.permute([indices.index(index) for index in order]).expand(
        [sizes[index] for index in order]
    )
    flattened = [math.prod([sizes[index] for index in group]) for group in (free, summed)]
    return x.reshape([sizes[index] for index in batch] + flattened)


def _in_order(x: Tensor, indices: list[str], wanted: str) -> Tensor:
    """Permute to the wanted indices, summing those that only one operand had."""
    dropped = [index for index in indices if index not in wanted]
    x = x.permute([indices.index(index) for index in [*wanted, *dropped]])
    return x.sum(list(range(len(wanted), len(indices)))) if dropped else x


def _epilogue(product: Tensor, d: Tensor | None, alpha: float, beta: float) -> Tensor:
    if d is None:
        return alpha * product
    pairs = zip(d.shape[::-1], product.shape[::-1], strict=False)
    if d.dim() > product.dim() or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(f"d must broadcast to {tuple(product.shape)}; got {tuple(d.shape)}")
    return alpha * product + beta * d.to(torch.promote_types(d.dtype, product.dtype))
