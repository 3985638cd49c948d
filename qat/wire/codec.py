"""What every wire format offers: its checks, its size, and a round trip to train against."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from qat_kernels.checks import known_keys, one_of
from qat_kernels.compat import in_forward_mode
from qat_kernels.functional import check_dense, checked_seed, default_backend
from qat_kernels.lowering.wire import WireFormat
from qat_kernels.ops import wire as ops
from qat_kernels.ops.autograd import with_tangent_of

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_KINDS: dict[str, type["Codec"]] = {}


@dataclass(frozen=True)
class Codec(ABC):
    """A wire format with its layout arguments. Rows run along the last dimension."""

    name: ClassVar[str]
    container: ClassVar[torch.dtype] = torch.uint8
    # The format as operators take it. Each instance has its own.
    _fields: ClassVar[tuple[str, int, str]]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _KINDS[cls.name] = cls

    def encode(self, x: Tensor, seed: Tensor | None = None) -> Tensor:
        """The encoded rows, with the leading shape of `x`. A stochastic codec takes a `seed`."""
        _check_values(x)
        seed = self._seed(x) if seed is None else checked_seed(x, seed)
        data = ops.encode(x.detach(), *self._fields, seed, default_backend(x))
        return _viewed(data, self.container)

    def decode(self, data: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values in `data`, worked out in fp32 and rounded once to `dtype`."""
        return self._decode(data, dtype, saturate=False)

    def restore(self, data: Tensor, length: int, dtype: torch.dtype, check: bool = True) -> Tensor:
        """Decode `data` to the `length` and the `dtype` that were encoded. Finite stays finite.

        The FP8 formats check their buffer, which waits for the device. With `check=False` they
        trust it to be what one call of `encode` wrote.
        """
        return self._decode(data, dtype, True, None if check else length)[..., :length]

    def round_trip(self, x: Tensor, backward: "Codec | None" = None) -> Tensor:
        """`x` as the receiver sees it. The gradient passes straight, or through `backward`."""
        return _RoundTrip.apply(x, self, backward)

    __call__ = round_trip

    def nbytes(self, shape: Sequence[int]) -> int:
        """The size of a tensor of this shape, once encoded."""
        return math.prod(shape[:-1]) * self.encoded_width(shape[-1]) * self.container.itemsize

    def encoded_width(self, length: int) -> int:
        """The length of an encoded row of `length` values."""
        return self._wire_format().row_bytes(length) // self.container.itemsize

    @property
    def is_random(self) -> bool:
        """Whether encoding needs a seed."""
        return False

    def to_dict(self) -> dict[str, Any]:
        """The codec as plain values, as a spec file holds it."""
        return {
            "codec": self.name,
            **{field.name: getattr(self, field.name) for field in fields(self)},
        }

    @staticmethod
    def from_dict(values: Any) -> "Codec":
        """The codec that the mapping `values` names under `codec`, with its other keys."""
        named = next(value for key, value in values.items() if str(key).strip().lower() == "codec")
        kind = _KINDS[one_of("codec", named, _KINDS)]
        given = known_keys("a codec", values, ["codec", *(field.name for field in fields(kind))])
        return kind(**{name: value for name, value in given.items() if name != "codec"})

    def __post_init__(self) -> None:
        object.__setattr__(self, "_fields", tuple(self._wire_format()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Codec.from_dict, (self.to_dict(),)

    @abstractmethod
    def _wire_format(self) -> WireFormat: ...

    @abstractmethod
    def _checked_length(self, data: Tensor) -> tuple[int, Tensor | None]:
        """The values in a row, and a mask of those to keep if there is padding among them."""

    def _decode(
        self, data: Tensor, dtype: torch.dtype, saturate: bool, length: int | None = None
    ) -> Tensor:
        if not isinstance(data, Tensor) or data.dtype != self.container:
            got = getattr(data, "dtype", type(data).__name__)
            raise TypeError(f"the buffer must be a tensor of {self.container}; got {got}")
        if data.dim() == 0:
            raise ValueError("the buffer must have at least one dimension")
        if dtype not in _DTYPES:
            raise ValueError(
                f"dtype must be torch.float32, torch.float16 or torch.bfloat16; got {dtype!r}"
            )
        length, kept = self._checked_length(data) if length is None else (length, None)
        backend = default_backend(data.new_empty(0, dtype=dtype))
        data = _viewed(data.detach(), torch.uint8)
        values = ops.decode(data, *self._fields, length, dtype, saturate, backend)
        return values if kept is None else values[..., kept]

    def _seed(self, x: Tensor) -> Tensor | None:
        return torch.randint(2**63 - 1, (), device=x.device) if self.is_random else None

    def _received(self, x: Tensor) -> Tensor:
        _check_values(x)
        values = ops.round_trip(x.detach(), *self._fields, self._seed(x), default_backend(x))
        return with_tangent_of(x, values) if in_forward_mode() else values

    def _count(self, data: Tensor, size: int, what: str) -> int:
        if data.shape[-1] % size:
            raise ValueError(
                f"a row of {data.shape[-1]} bytes is not a whole number of {size}-byte {what}: "
                f"the buffer is cut short, or was not written by {self}"
            )
        return data.shape[-1] // size


def _check_values(x: Tensor) -> None:
    check_dense(x)
    if x.dtype not in _DTYPES:
        raise TypeError(f"x must have dtype float32, float16 or bfloat16; got {x.dtype}")
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension")


def _viewed(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The same rows of bytes as another dtype. `view` alone is particular about strides."""
    if data.dtype == dtype:
        return data
    shape = *data.shape[:-1], data.shape[-1] * data.itemsize // dtype.itemsize
    if data.numel() == 0:
        return data.new_empty(shape, dtype=dtype)
    return data.contiguous().as_strided((data.numel(),), (1,)).view(dtype).view(shape)


class _RoundTrip(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, codec: Codec, backward: Codec | None) -> Tensor:
        ctx.backward_codec = backward
        return codec._received(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        codec = ctx.backward_codec
        return grad if codec is None else codec._received(grad), None, None
