"""The products that layers compute, in float, each with its gradients.

A block of a cast runs along the dimension that the product sums. That differs between the
forward product and the two backward ones, so each product gives it for each role of a `Spec`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from qat._utils import compat
from qat_kernels.functional import check_dense

# The operands of the weight's gradient, which sums over the batch.
SUMS_BATCH = ("input_for_grad_weight", "grad_output_for_grad_weight")
# These and the weight in the input's gradient, which sums over the outputs.
_SUMS_ROWS = (*SUMS_BATCH, "weight_for_grad_input")
_WEIGHTS = ("weight", "weight_for_grad_input")


class Product(ABC):
    """A function that is linear in its weight and in each of its inputs."""

    @abstractmethod
    def forward(self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        """The output."""

    @abstractmethod
    def grad_input(
        self, index: int, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor
    ) -> Tensor:
        """The gradient of `inputs[index]`, which is there only for its shape."""

    @abstractmethod
    def grad_weight(self, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor) -> Tensor:
        """The gradient of `weight`, which is there only for its shape."""

    def grad_bias(self, grad_output: Tensor) -> Tensor:
        """The gradient of the bias."""
        return grad_output.sum(0)

    @abstractmethod
    def unfold(self, role: str, x: Tensor) -> tuple[Tensor, int]:
        """`x` arranged so that one dimension is what `role` sums, and that dimension."""

    def fold(self, role: str, unfolded: Tensor, like: Tensor) -> Tensor:
        """The inverse of `unfold`, for a tensor that was shaped `like`."""
        return unfolded


@dataclass(frozen=True)
class Matmul(Product):
    """input[..., m, k] with weight[..., n, k].

    Attributes:
        weight_is_transposed: The weight is a view of a [k, n] parameter.
    """

    weight_is_transposed: bool = False

    def forward(self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        (x,) = inputs
        return functional.linear(x, weight, bias) if weight.dim() == 2 else x @ weight.mT

    def grad_input(
        self, index: int, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor
    ) -> Tensor:
        return grad_output.matmul(weight)

    def grad_weight(self, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor) -> Tensor:
        (x,) = inputs
        # In the parameter's own layout, so that autograd need not copy it.
        if self.weight_is_transposed:
            return x.mT.matmul(grad_output).mT
        return grad_output.mT.matmul(x)

    def unfold(self, role: str, x: Tensor) -> tuple[Tensor, int]:
        return x, -2 if role in _SUMS_ROWS else -1


@dataclass(frozen=True)
class Bilinear(Product):
    """x1[b, i] and x2[b, j] with weight[o, i, j], one output at a time to bound the memory."""

    def forward(self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        x1, x2 = inputs
        return _bilinear(x1, x2, weight, bias)

    def grad_input(
        self, index: int, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor
    ) -> Tensor:
        x1, x2 = inputs
        if index == 0:
            return _bilinear(grad_output, x2, weight.permute(1, 0, 2), None)
        return _bilinear(grad_output, x1, weight.permute(2, 0, 1), None)

    def grad_weight(self, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor) -> Tensor:
        x1, x2 = inputs
        return compat.bilinear_weight_gradient(x1, x2, grad_output)

    def unfold(self, role: str, x: Tensor) -> tuple[Tensor, int]:
        return x, 0 if role in _SUMS_ROWS else -1


def _bilinear(x1: Tensor, x2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # `bilinear` returns a view, and autograd forbids changing a custom function's view in place.
    result = functional.bilinear(x1, x2, weight)
    return result.clone() if bias is None else result + bias


@dataclass(frozen=True)
class Convolution(Product):
    """input[batch, channels, ...] with weight[out channels, channels of a group, ...]."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    # The role that sums the weight's first dimension, which holds every group.
    _sums_first: ClassVar[str] = "weight_for_grad_input"

    def forward(self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        (x,) = inputs
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[x.dim() - 3]
        return convolve(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    # A rotation may have padded the channels, so each gradient's shape follows the other tensors.
    def grad_input(
        self, index: int, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor
    ) -> Tensor:
        (x,) = inputs
        x = grad_output.new_empty(1).expand(len(x), weight.shape[1] * self.groups, *x.shape[2:])
        return self._backward(grad_output, x, weight, [True, False, False])[0]

    def grad_weight(self, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor) -> Tensor:
        (x,) = inputs
        shape = grad_output.shape[1], x.shape[1] // self.groups, *weight.shape[2:]
        weight = grad_output.new_empty(1).expand(shape)
        return self._backward(grad_output, x, weight, [False, True, False])[1]

    def grad_bias(self, grad_output: Tensor) -> Tensor:
        return grad_output.sum([0, *range(2, grad_output.dim())])

    def unfold(self, role: str, x: Tensor) -> tuple[Tensor, int]:
        if role in SUMS_BATCH:
            return x.transpose(0, 1).flatten(1), 1
        if self.groups == 1:
            return x, int(role != self._sums_first)
        if role in _WEIGHTS:
            return x.unflatten(0, (self.groups, -1)) if role == self._sums_first else x, 1
        return x.unflatten(1, (self.groups, x.shape[1] // self.groups)), 2

    def fold(self, role: str, unfolded: Tensor, like: Tensor) -> Tensor:
        if role in SUMS_BATCH:
            return unfolded.unflatten(1, (len(like), *like.shape[2:])).transpose(0, 1)
        if self.groups == 1:
            return unfolded
        if role in _WEIGHTS:
            return unfolded.flatten(0, 1) if role == self._sums_first else unfolded
        return unfolded.flatten(1, 2)

    @property
    def _geometry(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, [0], self.groups

    def _backward(
        self, grad_output: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]
    ) -> tuple[Tensor, ...]:
        backward = torch.ops.aten.convolution_backward
        return backward(grad_output, x, weight, None, *self._geometry, wanted)


@dataclass(frozen=True)
class TransposedConvolution(Convolution):
    """input[batch, channels, ...] with weight[channels, out channels of a group, ...]."""

    output_padding: tuple[int, ...]
    _sums_first: ClassVar[str] = "weight"

    def forward(self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
        (x,) = inputs
        return torch.convolution(x, weight, bias, *self._geometry)

    def grad_input(
        self, index: int, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor
    ) -> Tensor:
        (x,) = inputs
        x = grad_output.new_empty(1).expand(x.shape[0], weight.shape[0], *x.shape[2:])
        return self._backward(grad_output, x, weight, [True, False, False])[0]

    def grad_weight(self, inputs: Sequence[Tensor], weight: Tensor, grad_output: Tensor) -> Tensor:
        (x,) = inputs
        shape = x.shape[1], grad_output.shape[1] // self.groups, *weight.shape[2:]
        weight = grad_output.new_empty(1).expand(shape)
        return self._backward(grad_output, x, weight, [False, True, False])[1]

    @property
    def _geometry(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, True, self.output_padding, self.groups


MATMUL = Matmul()
TRANSPOSED_MATMUL = Matmul(weight_is_transposed=True)
BILINEAR = Bilinear()


def matmul_for(weight: Tensor) -> Matmul:
    """The product that gives a matrix's gradient in the layout of that matrix."""
    return MATMUL if weight.stride(-1) == 1 else TRANSPOSED_MATMUL


def as_tokens(x: Tensor, width: int) -> Tensor:
    """`x` as a matrix with a row for each token. ValueError unless each has `width` features."""
    check_dense(x)
    shape = x.shape
    if not shape or shape[-1] != width:
        raise ValueError(f"expected {width} input features; got {tuple(shape)}")
    return x if len(shape) == 2 else x.reshape(math.prod(shape[:-1]), width)


def shaped_like(x: Tensor, result: Tensor) -> Tensor:
    """The `result` for `as_tokens(x)`, with the leading dimensions of `x`."""
    return result if x.dim() == 2 else result.view(*x.shape[:-1], result.shape[1])
