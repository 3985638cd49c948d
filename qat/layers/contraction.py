"""`qat.contract` as a module."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qat.layers.base import QuantLayer, WeightPart
from qat.ops.contract import contract, contract_with
from qat.ops.equation import matrix_order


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
        """As `nn.Linear` does, with the summed indices as the fan-in."""
        order, summed = matrix_order(self.equation, self.weight.dim())
        fan_in = math.prod(self.weight.shape[dim] for dim in order[len(order) - summed :])
        nn.init.uniform_(self.weight, -(max(fan_in, 1) ** -0.5), max(fan_in, 1) ** -0.5)

    def forward(self, a: Tensor, d: Tensor | None = None) -> Tensor:
        return contract(self.equation, a, self.weight, d, alpha=self.alpha, beta=self.beta)

    def extra_repr(self) -> str:
        shape = tuple(self.weight.shape)
        return f"{self.equation!r}, {shape}, alpha={self.alpha}, beta={self.beta}"


class QuantContraction(QuantLayer, Contraction):
    """`qat.contract` with b as a learned weight. Call it as `layer(a)` or `layer(a, d)`.

    Args:
        *args: The equation, and the shape of the weight.
        spec: A `Spec`, a preset's name, or None for float.
        **kwargs: `alpha` and `beta`, as in `qat.contract`; `device` and `dtype`.

    Example:
        >>> layer = qat.layers.QuantContraction("bik,kjl->bijl", (64, 8, 4), spec="mxfp4")
        >>> layer(torch.randn(2, 3, 64)).shape
        torch.Size([2, 3, 8, 4])
    """

    def weight_parts(self) -> list[WeightPart]:
        order, summed = matrix_order(self.equation, self.weight.dim())
        # With an ellipsis, a diagonal or a broadcast, what is cast depends on the other operand.
        fixed = (
            "..." not in self.equation.split(",")[1].split("->")[0]
            and len(order) == self.weight.dim()
        )
        part = WeightPart(view=lambda weight: weight.permute(order), summed=summed)
        return [part] if fixed and 1 not in self.weight.shape else []

    def forward(self, a: Tensor, d: Tensor | None = None) -> Tensor:
        if not self.quantizing:
            return super().forward(a, d)
        operands = a, self.weight, d, self.alpha, self.beta
        return contract_with(self.quantizers.products["", 0], self, self.equation, *operands)
