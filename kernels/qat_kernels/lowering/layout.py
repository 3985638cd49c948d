"""How the fused kernels see a tensor: as dense matrices, cut into rectangular blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from qat_kernels.cast import Cast


class Layout(NamedTuple):
    """Dense memory as `batches` matrices of `lines` by `width`, with `width` contiguous.

    The cast's dimension runs along each line, or, if `across`, from one line to the next. With
    `whole`, all of the tensor is one block.

    With `stacked`, each matrix is a tensor of its own, called a slice. The memory of a stack may
    end `missing` elements early. They are read as zeros, and are not written.
    """

    batches: int
    lines: int
    width: int
    block_lines: int
    block_width: int
    across: bool
    whole: bool
    stacked: bool = False
    missing: int = 0

    @property
    def numel(self) -> int:
        return self.batches * self.lines * self.width

    @property
    def bands(self) -> int:
        """The rows of blocks in each matrix."""
        return -(-self.lines // self.block_lines)

    @property
    def blocks_per_band(self) -> int:
        return -(-self.width // self.block_width)

    @property
    def blocks(self) -> int:
        return self.batches * self.bands * self.blocks_per_band

    @property
    def block_elements(self) -> int:
        if self.whole:
            return self.lines * self.width * (1 if self.stacked else self.batches)
        return self.block_lines * self.block_width

    def stack(self, slices: int, missing: int = 0) -> Layout:
        """A stack of matrices that each have this layout."""
        return Layout(slices, *self[1:7], stacked=True, missing=missing)

    @staticmethod
    @lru_cache(maxsize=4096)
    def flat(numel: int) -> Layout:
        """One block that holds everything, for work that ignores position."""
        return Layout(1, 1, numel, 1, numel, across=False, whole=True)


def split_at(shape: Sequence[int], strides: Sequence[int], dim: int) -> tuple[int, int, int]:
    """The sizes of a dense tensor outside `dim`, along it, and inside it, in memory order."""
    numel, length = math.prod(shape), shape[dim]
    inner = strides[dim] if length > 1 else 1
    return numel // (length * inner), length, inner


@lru_cache(maxsize=4096)
def layout_of(
    shape: tuple[int, ...], strides: tuple[int, ...], dim: int, key: str, gathered: bool
) -> Layout:
    """The layout of a dense tensor, as `empty_output` allocates it, under the cast `key`."""
    cast = Cast.from_key(key)
    outer, length, inner = split_at(shape, strides, dim)
    rows, along = cast.block_shape(outer * inner, length)
    numel, whole = outer * length * inner, cast.block == "tensor"
    rotates_across = cast.hadamard is not None and inner > 1
    if not (cast.is_random or gathered or rotates_across):
        # Where nothing depends on a row's number, short rows are joined into one long line.
        if whole:
            return Layout.flat(numel)
        if rows == 1 and (along == 1 or (inner == 1 and length % along == 0)):
            return Layout(1, 1, numel, 1, along, across=False, whole=False)
    if inner == 1:
        return Layout(1, outer, length, rows, along, across=False, whole=whole)
    return Layout(outer, length, inner, along, min(rows, inner), across=True, whole=whole)


def empty_output(x: Tensor, dim: int, cast: Cast) -> Tensor:
    """A dense tensor for the result, with the strides of `x` wherever the kernels can use them."""
    tile_rows = cast.block[0] if isinstance(cast.block, tuple) else 1
    if x.dim() <= 2 or (tile_rows == 1 and not cast.is_random):
        return torch.empty_like(x)
    # Tiles and random bits follow the rows' logical order, which memory must then share.
    dense = torch.empty_like(x, device="meta").stride()
    others = [d for d in range(x.dim()) if d != dim]
    strides = [dense[d] for d in others if x.shape[d] > 1]
    in_order = all(strides[i] > strides[i + 1] for i in range(len(strides) - 1))
    inner = dense[dim] if x.shape[dim] > 1 else 1
    tiles_straddle = inner > 1 and inner % tile_rows != 0 and inner * x.shape[dim] < x.numel()
    if in_order and not tiles_straddle:
        return torch.empty_like(x)
    return torch.empty_permuted(x.shape, [*others, dim], dtype=x.dtype, device=x.device)


def empty_stack(x: Tensor) -> Tensor:
    """A dense stack for the result. Its matrices are transposed in memory if those of `x` are."""
    slices, rows, columns = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty(slices, columns, rows).mT
    return x.new_empty(slices, rows, columns)


def laid_out_as(out: Tensor, x: Tensor) -> bool:
    """Whether the elements of `x` lie in memory as those of `out` do."""
    return x.stride() == out.stride() or (x.is_contiguous() and out.is_contiguous())
