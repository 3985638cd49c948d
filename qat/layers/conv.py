"""Convolutions, with blocks along the input channels of each group."""

from typing import Any

from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import QuantLayer, WeightPart, refuse_rotation
from qat.ops.autograd import quantized_product
from qat.ops.products import Convolution, TransposedConvolution
from qat.spec import Spec

TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class _AnyConvolution(QuantLayer):
    """Any convolution, transposed or not."""

    @classmethod
    def usable_spec(cls, layer: Any, spec: Spec) -> Spec:
        why = "a convolution's weight gradient does not pair its positions one to one"
        refuse_rotation(spec, ("input_for_grad_weight",), why)
        return spec

    def _batched(self: Any, input: Tensor) -> Tensor:
        rank = self.weight.dim()
        x = input[None] if input.dim() == rank - 1 else input
        if x.dim() != rank or x.shape[1] != self.in_channels:
            raise ValueError(
                f"expected {self.in_channels} channels and {rank - 2} spatial dimensions; "
                f"got shape {tuple(input.shape)}"
            )
        return x

    def _convolve(self: Any, product: Convolution, x: Tensor, rank: int) -> Tensor:
        quantizers = self.quantizers.products["", 0]
        result = quantized_product(product, quantizers, self, (x,), self.weight, self.bias)
        result = quantizers.cast_output(result, self, dim=1)
        return result if result.dim() == rank else result[0]


class _QuantConv(_AnyConvolution):
    def weight_parts(self) -> list[WeightPart]:
        return [WeightPart(view=lambda weight: weight.movedim(1, -1))]

    def forward(self: Any, input: Tensor) -> Tensor:
        if not self.quantizing:
            return super().forward(input)
        x, padding = self._batched(input), self.padding
        if isinstance(padding, str) or self.padding_mode != "zeros":
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x = nn.functional.pad(x, compat.explicit_padding(self), mode)
            padding = (0,) * (x.dim() - 2)
        product = Convolution(self.stride, padding, self.dilation, self.groups)
        return self._convolve(product, x, input.dim())


class TransposedConvLayer(_AnyConvolution):
    """The quantized forward pass of a transposed convolution."""

    def weight_parts(self: Any) -> list[WeightPart]:
        groups = self.groups, -1
        return [WeightPart(view=lambda weight: weight.unflatten(0, groups).movedim(1, -1))]

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not self.quantizing:
            return super().forward(input, output_size)
        x, extra = self._batched(input), compat.output_padding(self, input, output_size)
        product = TransposedConvolution(
            self.stride, self.padding, self.dilation, self.groups, extra
        )
        return self._convolve(product, x, input.dim())


class QuantConv1d(_QuantConv, nn.Conv1d):
    """`nn.Conv1d` on cast operands, with blocks along the input channels of each group.

    Args:
        *args: The arguments of `nn.Conv1d`.
        spec: A `Spec`, a preset's name, or None for float.
        **kwargs: The keyword arguments of `nn.Conv1d`.

    Raises:
        ValueError: The spec rotates the operands of the weight's gradient.
    """


class QuantConv2d(_QuantConv, nn.Conv2d):
    """`nn.Conv2d` on cast operands, with blocks along the input channels of each group.

    Args:
        *args: The arguments of `nn.Conv2d`.
        spec: A `Spec`, a preset's name, or None for float.
        **kwargs: The keyword arguments of `nn.Conv2d`.

    Raises:
        ValueError: The spec rotates the operands of the weight's gradient.
    """


class QuantConv3d(_QuantConv, nn.Conv3d):
    """`nn.Conv3d` on cast operands, with blocks along the input channels of each group.

    Args:
        *args: The arguments of `nn.Conv3d`.
        spec: A `Spec`, a preset's name, or None for float.
        **kwargs: The keyword arguments of `nn.Conv3d`.

    Raises:
        ValueError: The spec rotates the operands of the weight's gradient.
    """


class QuantConvTranspose1d(TransposedConvLayer, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` on cast operands, with blocks along each group's input channels.

    Args:
        *args: The arguments of `nn.ConvTranspose1d`.
        spec: A `Spec`, a preset's name, or None for float.
        **kwargs: The keyword arguments of `nn.ConvTranspose1d`.

    Raises:
        ValueError: The spec rotates the operands of the weight's gradient.
    """


class QuantConvTranspose2d(TransposedConvLayer, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` on cast operands, with blocks along each group's input channels.

    Args:
        *args: The arguments of `nn.ConvTranspose2d`.
        spec: A `Spec`, a preset's name, or None for float.
        **kwargs: The keyword arguments of `nn.ConvTranspose2d`.

    Raises:
        ValueError: The spec rotates the operands of the weight's gradient.
    """


class QuantConvTranspose3d(TransposedConvLayer, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` on cast operands, with blocks along each group's input channels.

    Args:
        *args: The arguments of `nn.ConvTranspose3d`.
        spec: A `Spec`, a preset's name, or None for float.
        **kwargs: The keyword arguments of `nn.ConvTranspose3d`.

    Raises:
        ValueError: The spec rotates the operands of the weight's gradient.
    """
