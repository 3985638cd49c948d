"""What a `CompactTensor` holds in place of its values: 16-bit floats, or packed codes.

Each stands for a flat run of memory, and never changes, so that copies of a model can share it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from qat_kernels import Cast, Packed, fake_quant


class Place(NamedTuple):
    """Where a tensor lies in its memory: the arguments of `as_strided`."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(tuple(x.shape), x.stride(), int(x.storage_offset()))

    @property
    def end(self) -> int:
        """One past its last element."""
        steps = zip(self.size, self.stride, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in steps)

    def within(self, x: Tensor, start: int = 0) -> Tensor:
        """This place in the memory of `x`, which begins at the element `start`."""
        return x.as_strided(self.size, self.stride, self.offset - start)


class Contents(Protocol):
    """Values that can be read exactly in the dtype of any tensor that holds them."""

    @property
    def count(self) -> int:
        """How many there are."""

    @property
    def nbytes(self) -> int:
        """The memory that they take."""

    def read(self, place: Place, dtype: torch.dtype) -> Tensor:
        """Those at `place`. The result is not to be written to."""

    def rows(self, place: Place, indices: Tensor) -> Tensor | None:
        """These rows of the matrix at `place`; None if that takes reading all of it."""

    def to(self, device: torch.device, dtype: torch.dtype) -> "Contents":
        """The values on `device`, after rounding to `dtype`."""


@dataclass(frozen=True, eq=False)
class Floats:
    """Values in a dtype of their own. `values` fills its memory."""

    values: Tensor

    @property
    def count(self) -> int:
        return self.values.numel()

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def read(self, place: Place, dtype: torch.dtype) -> Tensor:
        return place.within(self.values).to(dtype)

    def rows(self, place: Place, indices: Tensor) -> Tensor:
        return place.within(self.values).index_select(0, indices)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Floats":
        own = self.values.dtype
        values = self.values.to(device, own if holds(dtype, own) else dtype)
        return self if values is self.values else Floats(values)


@dataclass(frozen=True, eq=False)
class Codes:
    """Packed matrices, which between them fill the memory.

    Attributes:
        parts: Each one, with the place that its values fill row by row.
        roundings: The dtypes that the values have been rounded to since.
    """

    parts: tuple[tuple[Place, Packed], ...]
    roundings: tuple[torch.dtype, ...] = ()

    @property
    def count(self) -> int:
        return max(place.end for place, _ in self.parts)

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for _, packed in self.parts)

    def read(self, place: Place, dtype: torch.dtype) -> Tensor:
        first, last = place.offset, place.end
        parts = [(at, packed) for at, packed in self.parts if at.offset < last and first < at.end]
        start, end = min(at.offset for at, _ in parts), max(at.end for at, _ in parts)
        memory = None
        for at, packed in parts:
            values = self._values(packed).to(dtype).reshape(at.size)
            if len(parts) == 1 and values.stride() == at.stride:
                return place.within(values, start)
            memory = values.new_empty(end - start) if memory is None else memory
            at.within(memory, start).copy_(values)
        assert memory is not None
        return place.within(memory, start)

    def rows(self, place: Place, indices: Tensor) -> Tensor | None:
        at, packed = self.parts[0]
        block = packed.cast.block
        if at != place or block in (None, "tensor") or isinstance(block, tuple):
            return None
        # Torch cannot index every dtype of scales, but it can their bytes.
        scales = packed.scales.view(torch.uint8).index_select(0, indices).view(packed.scales.dtype)
        codes, shape = packed.codes.index_select(0, indices), (len(indices), place.size[1])
        return self._values(replace(packed, codes=codes, scales=scales, shape=shape))

    def to(self, device: torch.device, dtype: torch.dtype) -> "Codes":
        parts, roundings = self.parts, self.roundings
        if parts[0][1].codes.device != device:
            parts = tuple((place, packed.to(device)) for place, packed in parts)
        if not holds(dtype, roundings[-1] if roundings else parts[0][1].dtype):
            roundings += (dtype,)
        return Codes(parts, roundings)

    def share_grid_with(self, cast: Cast | None) -> bool:
        """Whether `cast` would round a small change of these values away."""
        own = self.parts[0][1].cast
        same = ("format", "block", "scale", "hadamard")
        return cast is not None and all(getattr(cast, x) == getattr(own, x) for x in same)

    def round_stochastically(self, x: Tensor) -> None:
        """Put `x`, which is laid out as they are, on their grid, with the same draws each time."""
        for number, (place, packed) in enumerate(self.parts):
            cast, part = packed.cast.replace(rounding="stochastic"), place.within(x)
            rounded = fake_quant(part.reshape(packed.shape), cast, seed=number, amax=packed.amax)
            part.copy_(rounded.reshape(place.size))

    def _values(self, packed: Packed) -> Tensor:
        values = packed.unpack()
        for dtype in self.roundings:
            values = values.to(dtype)
        return values


def holds(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether `dtype` has every value of `other`."""
    return torch.promote_types(dtype, other) == dtype


def in_16_bits(x: Tensor) -> Floats | None:
    """A copy of `x` in a 16-bit dtype that changes no value, or None if there is none."""
    for dtype in (x.dtype,) if x.itemsize == 2 else (torch.bfloat16, torch.float16):
        # A copy even so: `x` may be mapped from a file, or a view of more.
        values = x.detach().to(dtype, copy=True)
        if dtype == x.dtype or torch.equal(values.to(x.dtype), x):
            return Floats(values)
    return None
