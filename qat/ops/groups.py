"""Tokens that are sorted by their expert, and where each expert's are. All stays on the device."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from qat.ops.products import SUMS_BATCH
from qat.spec import Spec
from qat_kernels import Cast


class Pages(NamedTuple):
    """The tokens as a stack of matrices with `size` rows, none of which holds two experts' tokens.

    Zeros fill each expert's last page, which changes no scale and adds nothing to a sum.

    Attributes:
        size: The rows of a page.
        experts: Each page's expert.
        ends: The row at which each expert's pages end, as int32.
        places: Each token's row. None if pages have one row, and so no zeros.
    """

    size: int
    experts: Tensor
    ends: Tensor
    places: Tensor | None

    def spread(self, x: Tensor) -> Tensor:
        """A matrix of tokens as a stack of pages."""
        if self.places is None:
            return x[:, None]
        rows = x.new_zeros(self.experts.shape[0] * self.size, x.shape[1])
        return rows.index_copy_(0, self.places, x).unflatten(0, (-1, self.size))

    def collect(self, stack: Tensor) -> Tensor:
        """The inverse of `spread`."""
        rows = stack.flatten(0, 1)
        return rows if self.places is None else rows.index_select(0, self.places)


class Groups:
    """Which rows of a matrix of tokens belong to which expert.

    Args:
        experts: Each row's expert, in order. Rows that go to none come last, and have `count`.
        count: How many experts there are.
        sizes: The rows of a page in each role, from `page_sizes`.

    Attributes:
        ends: The row at which each expert's tokens end, as int32.
    """

    def __init__(self, experts: Tensor, count: int, sizes: dict[str, int]) -> None:
        self.count, self._sizes = count, sizes
        numbers = torch.arange(count + 1, dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        self.ends = ends[:-1]
        needed = self._sizes.values() if torch.is_grad_enabled() else [self._sizes["input"]]
        self._pages = {size: _pages(experts.long(), ends, size) for size in sorted(set(needed))}

    def pages(self, role: str) -> Pages:
        """The pages on which the tokens are cast in `role`."""
        return self._pages[self._sizes[role]]

    def lengths(self) -> Tensor:
        """How many tokens each expert has."""
        return _lengths(self.ends)


def page_sizes(spec: Spec) -> dict[str, int] | None:
    """The rows of a page for each role of the tokens, so that no block spans two pages.

    None if the experts cannot be cast at once to the bits that each gets by itself.
    """
    if spec.output is not None or not all(_can_group(*pair) for pair in spec.casts.items()):
        return None
    sizes = {role: _page_size(spec, role) for role in ("input", "grad_output")}
    return sizes | dict.fromkeys(SUMS_BATCH, _page_size(spec, *SUMS_BATCH))


def _can_group(role: str, cast: Cast) -> bool:
    if cast.amax == "delayed":
        return False
    if role.startswith("weight"):
        return True
    # A page is given its expert's amax, and knows nothing else of the other pages.
    if cast.block == "tensor":
        return cast.scale_rounding != "mse" and cast.scale != "e4m3fn"
    if cast.block == "row":
        return role not in SUMS_BATCH
    # "mse" adds up errors in a unit that follows the size of a block, which zeros would change.
    return cast.scale_rounding != "mse" or math.lcm(*_spans(role, cast)) == 1


def _page_size(spec: Spec, *roles: str) -> int:
    casts = [(role, spec.cast_for(role)) for role in roles]
    return math.lcm(*[span for role, cast in casts if cast for span in _spans(role, cast)])


def _spans(role: str, cast: Cast) -> Iterable[int]:
    """How many tokens a block of the cast spans, and how many its rotation does."""
    block = cast.block
    across, along = block if isinstance(block, tuple) else (1, block)
    if role not in SUMS_BATCH:
        return [across]
    return [along if isinstance(along, int) else 1, cast.hadamard or 1]


def _pages(experts: Tensor, ends: Tensor, size: int) -> Pages:
    if size == 1:
        return Pages(1, experts, ends[:-1], None)
    tokens, groups, lengths = experts.shape[0], ends.shape[0], _lengths(ends)
    zeros = -lengths % size
    zeros_up_to = zeros.cumsum(0, dtype=torch.int32)
    places = torch.arange(tokens, device=experts.device) + (zeros_up_to - zeros)[experts]
    # The most pages that any routing can need, as the host does not know this one.
    pages = (tokens + groups * (size - 1)) // size
    starts = torch.arange(pages, dtype=torch.int32, device=experts.device) * size
    ends = (ends + zeros_up_to)[:-1]
    return Pages(size, torch.searchsorted(ends, starts, right=True), ends, places)


def _lengths(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))
