"""`qat.contract` as a module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qat.einsum import contract, contract_with, summed_size
from qat.layers.base import QuantLayer


class Contraction(nn.Module):
    """alpha * einsum(equation, a, weight) + beta * d, in float. `qat.restore` gives this back."""

    def __init__(
        self,
        equation: str,
        weight_shape: Sequence[int],
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.equation, self.alpha, self.beta = equation, alpha, beta
        self.weight = nn.Parameter(torch.empty(tuple(weight_shape), device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `nn.Linear` does, with the summed modes as the fan-in."""
        fan_in = summed_size(self.equation, self.weight.shape)
        nn.init.uniform_(self.weight, -(max(fan_in, 1) ** -0.5), max(fan_in, 1) ** -0.5)

    def forward(self, a: Tensor, d: Tensor | None = None) -> Tensor:
        return contract(self.equation, a, self.weight, d, alpha=self.alpha, beta=self.beta)

    def extra_repr(self) -> str:
        shape = tuple(self.weight.shape)
        return f"{self.equation!r}, {shape}, alpha={self.alpha}, beta={self.beta}"


class QuantContraction(QuantLayer, Contraction):
    """`qat.contract` with b as a learned weight of `weight_shape`.

    `QuantContraction("bik,kjl->bijl", (64, 8, 4), alpha=0.5, spec="mxfp4")` is called as
    `layer(a)` or `layer(a, d)`.
    """

    def forward(self, a: Tensor, d: Tensor | None = None) -> Tensor:
        if not self.quantizing:
            return super().forward(a, d)
        operands = a, self.weight, d, self.alpha, self.beta
        return contract_with(self.spec, self.casters(), self.equation, *operands)
