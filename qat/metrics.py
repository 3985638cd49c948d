"""What a cast does to a tensor, as torchmetrics."""

import torch
from torch import Tensor
from torchmetrics import Metric

from qat_kernels import Packed
from qat_kernels.reference.codes import split_bits

__all__ = ["SQNR", "ClippedShare", "FlipRate", "FlushedShare"]


class _Ratio(Metric):
    """One sum over another, each added up over updates and ranks."""

    full_state_update = False
    part: Tensor
    whole: Tensor

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        for name in ("part", "whole"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def _add(self, part: Tensor, whole: Tensor | int) -> None:
        self.part += part.to(self.device)
        self.whole += whole.to(self.device) if isinstance(whole, Tensor) else whole

    def compute(self) -> Tensor:
        return torch.where(self.whole == 0, 0, self.part / self.whole)


class SQNR(_Ratio):
    """The power of the signal over that of the quantization noise, in decibels.

    Args:
        **options: Those of `torchmetrics.Metric`.
    """

    higher_is_better = True

    def update(self, original: Tensor, cast: Tensor) -> None:
        """Add a tensor, `original`, with its `cast`."""
        original = original.detach().double()
        self._add((cast.detach() - original).square().sum(), original.square().sum())

    def compute(self) -> Tensor:
        return -10 * super().compute().log10()


class ClippedShare(_Ratio):
    """The share of elements that lay beyond the format's range once scaled, from their mask.

    Args:
        **options: Those of `torchmetrics.Metric`.
    """

    def update(self, clipped: Tensor) -> None:
        """Add a tensor's boolean mask of `clipped` elements."""
        self._add(clipped.count_nonzero(), clipped.numel())


class FlushedShare(_Ratio):
    """The share of the non-zero elements that became zero.

    Args:
        **options: Those of `torchmetrics.Metric`.
    """

    def update(self, original: Tensor, cast: Tensor) -> None:
        """Add a tensor, `original`, with its `cast`."""
        self._add(((original != 0) & (cast == 0)).sum(), original.count_nonzero())


class FlipRate(_Ratio):
    """The share of elements whose code differs between two packings of one weight.

    Args:
        **options: Those of `torchmetrics.Metric`.
    """

    def update(self, before: Packed, after: Packed) -> None:
        """Add a weight, as `qat.pack` gave it `before` and `after` a change."""
        if (before.cast, before.shape, before.dim) != (after.cast, after.shape, after.dim):
            raise ValueError(
                "before and after must be packings of one shape, with one cast and dim"
            )
        layout = before.cast.format.bits, before.shape[before.dim] if before.shape else 1
        changed = split_bits(before.codes ^ after.codes, *layout)
        self._add(changed.count_nonzero(), changed.numel())
