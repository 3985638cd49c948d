"""An error bound for contractions, for use in tests."""

import torch
from torch import Tensor

__all__ = ["assert_contraction_close", "contraction_error_bound"]


def contraction_error_bound(
    equation: str,
    a: Tensor,
    b: Tensor,
    d: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    compute_dtype: torch.dtype | None = None,
) -> Tensor:
    """How far each element of `qat.contract`, with no casts, may lie from the exact result.

    Like Composable Kernel's threshold, it counts the additions in the accumulator and the
    conversion to the compute type. Unlike it, it scales with the operands, so it holds for any
    data that does not overflow. To test a cast, pass operands that `fake_quant` has cast.

    Args:
        equation: As in `qat.contract`.
        a: The first operand.
        b: The second operand.
        d: The tensor that is added, or None.
        alpha: The factor of the product.
        beta: The factor of `d`.
        compute_dtype: The spec's `compute_dtype`. By default, a's dtype.

    Returns:
        The bound on each element's absolute error, in fp64.
    """
    compute = compute_dtype or a.dtype
    accumulator = torch.finfo(torch.promote_types(compute, torch.float32))
    size_a, size_b = a.double().abs(), b.double().abs()
    exact = torch.einsum(equation, size_a, size_b)
    converted = torch.einsum(
        equation, _grown(size_a, a.dtype, compute), _grown(size_b, b.dtype, compute)
    )
    terms = torch.einsum(equation, torch.ones_like(size_a), torch.ones_like(size_b))
    summing = terms * accumulator.eps * (converted + accumulator.smallest_normal)
    error = abs(alpha) * (converted - exact + summing)

    total = abs(alpha) * exact + error + (0 if d is None else abs(beta) * d.double().abs())
    result = torch.finfo(a.dtype)
    # The epilogue rounds alpha, beta, two products and a sum; then the result is rounded.
    return error + 2 * accumulator.eps * total + result.eps / 2 * (total + result.smallest_normal)


def assert_contraction_close(
    actual: Tensor,
    equation: str,
    a: Tensor,
    b: Tensor,
    d: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    compute_dtype: torch.dtype | None = None,
) -> None:
    """Check a contraction's result against one that is worked out in fp64.

    Args:
        actual: The result to check.
        equation: As in `qat.contract`.
        a: The first operand.
        b: The second operand.
        d: The tensor that is added, or None.
        alpha: The factor of the product.
        beta: The factor of `d`.
        compute_dtype: The spec's `compute_dtype`. By default, a's dtype.

    Raises:
        AssertionError: An element lies outside `contraction_error_bound`, or the shape is wrong.
    """
    expected = alpha * torch.einsum(equation, a.double(), b.double())
    expected = expected if d is None else expected + beta * d.double()
    if actual.shape != expected.shape:
        raise AssertionError(f"expected shape {tuple(expected.shape)}; got {tuple(actual.shape)}")
    bound = contraction_error_bound(
        equation, a, b, d, alpha=alpha, beta=beta, compute_dtype=compute_dtype
    )
    error = (actual.double() - expected).abs()
    outside = ~(error <= bound)
    if outside.any():
        excess = (error / bound).nan_to_num(torch.inf)
        raise AssertionError(
            f"{int(outside.sum())} of {outside.numel()} elements are outside the error bound, "
            f"the worst by a factor of {float(excess[outside].max()):.3g}"
        )


def _grown(size: Tensor, dtype: torch.dtype, compute: torch.dtype) -> Tensor:
    """The most that a magnitude can grow when it is converted."""
    if torch.promote_types(dtype, compute) == compute:
        return size
    info = torch.finfo(compute)
    return size + info.eps / 2 * size.clamp(min=info.smallest_normal)
