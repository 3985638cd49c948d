"""The `Conv1D` of GPT-2 and its relatives: a linear layer whose weight is [in, out]."""

from typing import Any

from torch import Tensor

from qat.layers.linear import LinearLayer


class TransposedLinearLayer(LinearLayer):
    """The quantized forward pass of `transformers.pytorch_utils.Conv1D`."""

    @property
    def input_width(self) -> Any:
        return self.nx

    def as_matrix(self, weight: Tensor) -> Tensor:
        return weight.T

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self.spec})"
