"""Rounding to the values of a format."""

import torch
from torch import Tensor

from qat_kernels.lowering.plan import Grid


def significand_and_exponent(magnitude: Tensor) -> tuple[Tensor, Tensor]:
    """The s in [1, 2) and the integer e for which a non-zero magnitude is s * 2^e."""
    fraction, exponent = torch.frexp(magnitude)
    return 2 * fraction, exponent - 1


def power_of_two(exponent: Tensor) -> Tensor:
    """2^exponent in fp32, exactly. As a product of two halves, it reaches the subnormals."""
    first = exponent // 2
    halves = [((half + 127) << 23).view(torch.float32) for half in (first, exponent - first)]
    return halves[0] * halves[1]


def round_to_grid(value: Tensor, grid: Grid, mode: str, noise: Tensor | None = None) -> Tensor:
    """Round to the grid, continued past its largest value so that overflow can be judged."""
    magnitude = value.abs()
    _, exponent = significand_and_exponent(magnitude)
    step = power_of_two(exponent.clamp(grid.low, grid.high) - grid.precision)
    steps = magnitude / step
    below = steps.floor()
    excess = steps - below

    match mode:
        case "nearest_even":
            away = (excess > 0.5) | ((excess == 0.5) & (below % 2 == 1))
        case "nearest_away":
            away = excess >= 0.5
        case "toward_zero":
            away = torch.zeros_like(excess, dtype=torch.bool)
        case "up":
            away = (excess > 0) & (value > 0)
        case "down":
            away = (excess > 0) & (value < 0)
        case _:
            assert noise is not None
            away = excess > noise

    rounded = ((below + away) * step).copysign(value)
    return rounded if grid.signed_zero else torch.where(rounded == 0, 0.0, rounded)


def settle_overflow(rounded: Tensor, grid: Grid, overflow: str) -> Tensor:
    """Replace what lies past the largest value."""
    substitute = {"saturate": grid.largest, "inf": torch.inf, "nan": torch.nan}[overflow]
    return torch.where(rounded.abs() > grid.largest, rounded.sign() * substitute, rounded)
