"""The products that layers compute, each with its gradients and the dimensions that they sum.

Tensors are numbered as the inputs, then the weight, then the gradient of the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Step: TypeAlias = Literal["forward", "grad_input", "grad_weight"]


@dataclass(frozen=True)
class Product:
    """A product that is linear in each operand. By default, a[..., m, k] with b[..., n, k]."""

    weight_is_transposed: bool = field(default=False, kw_only=True)

    def forward(self, operands: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        a, b = operands
        return functional.linear(a, b, bias) if b.dim() == 2 else a @ b.mT

    def gradient(self, index: int, operands: Sequence[Tensor], grad: Tensor) -> Tensor:
        """The gradient of operand `index`, which is there only for its shape."""
        a, b = operands
        if index == 0:
            return grad @ b
        # In the weight's own layout, so that autograd need not copy it.
        return (a.mT @ grad).mT if self.weight_is_transposed else grad.mT @ a

    def bias_gradient(self, grad: Tensor) -> Tensor:
        return grad.sum(0)

    def unfold(self, step: Step, index: int, x: Tensor) -> tuple[Tensor, int]:
        """Tensor `index` arranged so that one dimension is what `step` sums, and that dimension."""
        return x, -2 if step == "grad_weight" or (step, index) == ("grad_input", 1) else -1

    def fold(self, step: Step, index: int, unfolded: Tensor, like: Tensor) -> Tensor:
        """The inverse of `unfold`."""
        return unfolded


@dataclass(frozen=True)
class Bilinear(Product):
    """x1[b, i] with x2[b, j] and weight[o, i, j], one output at a time to bound the memory."""

    def forward(self, operands: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        x1, x2, weight = operands
        return _bilinear(x1, x2, weight, bias)

    def gradient(self, index: int, operands: Sequence[Tensor], grad: Tensor) -> Tensor:
        x1, x2, weight = operands
        if index == 0:
            return _bilinear(grad, x2, weight.permute(1, 0, 2), None)
        if index == 1:
            return _bilinear(grad, x1, weight.permute(2, 0, 1), None)
        # The operator behind `bilinear`, here summing over the batch.
        return torch.ops.aten._trilinear(x1, grad, x2, [1, 3], [2, 3], [1, 2], [0])

    def unfold(self, step: Step, index: int, x: Tensor) -> tuple[Tensor, int]:
        return x, 0 if step == "grad_weight" or (step, index) == ("grad_input", 2) else -1


def _bilinear(x1: Tensor, x2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # `bilinear` returns a view, and autograd forbids changing a custom function's view in place.
    result = functional.bilinear(x1, x2, weight)
    return result.clone() if bias is None else result + bias


@dataclass(frozen=True)
class Convolution(Product):
    """x[batch, channels, ...] with weight[out channels, channels of a group, ...]."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def forward(self, operands: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        x, weight = operands
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[x.dim() - 3]
        return convolve(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def gradient(self, index: int, operands: Sequence[Tensor], grad: Tensor) -> Tensor:
        x, weight = operands
        # A rotation may have padded the channels, so the shape follows the other two tensors.
        if index == 0:
            x = grad.new_empty(1).expand(len(x), weight.shape[1] * self.groups, *x.shape[2:])
        else:
            shape = grad.shape[1], x.shape[1] // self.groups, *weight.shape[2:]
            weight = grad.new_empty(1).expand(shape)
        geometry = self.stride, self.padding, self.dilation, False, [0], self.groups
        wanted = [index == 0, index == 1, False]
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, wanted)[index]

    def bias_gradient(self, grad: Tensor) -> Tensor:
        return grad.sum([0, *range(2, grad.dim())])

    def unfold(self, step: Step, index: int, x: Tensor) -> tuple[Tensor, int]:
        if step == "grad_weight":
            return x.transpose(0, 1).flatten(1), 1
        if index != 1:
            return x.unflatten(1, (self.groups, x.shape[1] // self.groups)), 2
        return (x if step == "forward" else x.unflatten(0, (self.groups, -1))), 1

    def fold(self, step: Step, index: int, unfolded: Tensor, like: Tensor) -> Tensor:
        if step == "grad_weight":
            return unfolded.unflatten(1, (len(like), *like.shape[2:])).transpose(0, 1)
        if index != 1:
            return unfolded.flatten(1, 2)
        return unfolded if step == "forward" else unfolded.flatten(0, 1)


MATMUL = Product()
TRANSPOSED_MATMUL = Product(weight_is_transposed=True)
BILINEAR = Bilinear()
