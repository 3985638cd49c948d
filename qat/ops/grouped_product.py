"""Each expert's matrix product with its own tokens, as one grouped product."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from qat.ops.groups import Groups
from qat.ops.products import SUMS_BATCH, Product
from qat_kernels import Cast
from qat_kernels.ops.autograd import needs_grad
from qat_kernels.ops.library import needs_dispatcher, register

_ALIGNMENT = 16  # bytes
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class GroupedMatmul(Product):
    """input[tokens, k] with weight[experts, n, k]. Rows that go to no expert are left undefined.

    Casts see the tokens as a stack of pages. The operands of the weight's gradient stay on their
    pages, since a rotation spreads the tokens over the zeros.
    """

    def __init__(self, groups: Groups, casts: dict[str, Cast]) -> None:
        self.groups, self.casts = groups, casts

    def forward(self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        (x,) = inputs
        return grouped_matmul(x, weight.mT, self.groups.ends, bias)

    def grad_input(
        self, index: int, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor
    ) -> Tensor:
        return grouped_matmul(grad_output, weight, self.groups.ends)

    def grad_weight(self, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor) -> Tensor:
        pages = self.groups.pages(SUMS_BATCH[0])
        x, grad = [
            operand if role in self.casts else pages.spread(operand).flatten(0, 1)
            for role, operand in zip(SUMS_BATCH, (*inputs, grad_output), strict=True)
        ]
        # In the parameter's own layout, so that autograd need not copy it.
        if weight.stride(-1) != 1:
            return grouped_matmul(x.mT, grad, pages.ends).mT
        return grouped_matmul(grad.mT, x, pages.ends)

    def grad_bias(self, grad_output: Tensor) -> Tensor:
        # Unlike `index_add`, a product sums in fp32 and in a fixed order.
        ones = grad_output.new_ones(grad_output.shape[0], _ALIGNMENT // grad_output.element_size())
        return grouped_matmul(ones.mT, grad_output, self.groups.ends)[:, 0]

    def unfold(self, role: str, x: Tensor) -> tuple[Tensor, int]:
        if role.startswith("weight"):
            return x, -1 if role == "weight" else -2
        cast = self.casts[role]
        has_direction = cast.block not in (None, "tensor") or cast.hadamard is not None
        return self.groups.pages(role).spread(x), -2 if role in SUMS_BATCH and has_direction else -1

    def fold(self, role: str, unfolded: Tensor, like: Tensor) -> Tensor:
        if role.startswith("weight"):
            return unfolded
        if role in SUMS_BATCH:
            return unfolded.flatten(0, 1)
        return self.groups.pages(role).collect(unfolded)


def grouped_matmul(a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.grouped_mm` of a matrix `a`, for any dtype, strides and device.

    Args:
        a: [tokens, k] if `b` is a stack, and otherwise [m, tokens].
        b: [groups, k, n] or [tokens, n].
        ends: The token at which each group ends.
        bias: [groups, n], if `b` is a stack.

    Returns:
        [tokens, n] if `b` is a stack, and otherwise [groups, m, n].
    """
    is_recorded = needs_dispatcher(a) and not (needs_grad(a) or needs_grad(b))
    return (_operator if is_recorded else _multiply)(a, b, ends, bias)


def _multiply(a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
    # On the CPU torch loops too, and cannot add a bias before it rounds.
    if not (_torch_takes(a) and _torch_takes(b)) or (bias is not None and a.is_cpu):
        return _one_by_one(a, b, ends, bias)
    return _at_once(a, b, ends, bias)


def _at_once(a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
    result = functional.grouped_mm(a, b, offs=ends).contiguous()
    if bias is None:
        return result
    rows = torch.arange(len(a), dtype=ends.dtype, device=ends.device)
    return result.add_(bias[torch.searchsorted(ends[:-1], rows, right=True)])


def _one_by_one(a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
    edges = [0, *ends.tolist()]
    if b.dim() == 2:
        return torch.stack([a[:, start:end] @ b[start:end] for start, end in pairwise(edges)])
    results = [
        functional.linear(a[start:end], b[i].mT, None if bias is None else bias[i])
        for i, (start, end) in enumerate(pairwise(edges))
        if start < end
    ]
    return torch.cat([*results, a.new_zeros(len(a) - edges[-1], b.shape[2])])


def _torch_takes(x: Tensor) -> bool:
    """Whether `grouped_mm` takes this operand: it needs each row or each column to be aligned."""
    if x.dtype not in _DTYPES or x.numel() == 0:
        return False
    *batch, down, across = x.stride()
    if down == 1 and across >= x.shape[-2]:
        steps = [*batch, across]
    elif across == 1 and down >= x.shape[-1]:
        steps = [*batch, down]
    else:
        return False
    if any(step * x.element_size() % _ALIGNMENT for step in steps):
        return False
    if x.is_cuda:
        return x.data_ptr() % _ALIGNMENT == 0 and torch.cuda.get_device_capability(x.device)[0] >= 8
    return x.is_cpu


def _result(a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
    groups = ends.shape if b.dim() == 2 else ()
    return a.new_empty(*groups, a.shape[0], b.shape[-1])


_operator = register(
    "grouped_matmul(Tensor a, Tensor b, Tensor ends, Tensor? bias) -> Tensor",
    _multiply,
    _result,
    replayable=False,  # where there is no grouped kernel, `ends` is read
)
