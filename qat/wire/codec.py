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
from qat_kernels.functional import check_dense
from qat_kernels.ops.autograd import with_tangent_of
from qat_kernels.ops.library import register

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_KINDS: dict[str, type["Codec"]] = {}
_BY_KEY: dict[str, "Codec"] = {}


@dataclass(frozen=True)
class Codec(ABC):
    """A wire format with its layout arguments. Rows run along the last dimension."""

    name: ClassVar[str]
    container: ClassVar[torch.dtype] = torch.uint8

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _KINDS[cls.name] = cls

    def encode(self, x: Tensor, seed: Tensor | None = None) -> Tensor:
        """The encoded rows, with the leading shape of `x`. A stochastic codec takes a `seed`."""
        check_dense(x)
        if x.dtype not in _DTYPES:
            raise TypeError(f"x must have dtype float32, float16 or bfloat16; got {x.dtype}")
        rows, width = _as_rows(x.detach(), "x"), self.encoded_width(x.shape[-1] if x.dim() else 1)
        if x.numel() == 0:
            return x.new_zeros(*x.shape[:-1], width, dtype=self.container)
        return self._encode(rows, self._seed(x) if seed is None else seed).view(
            *x.shape[:-1], width
        )

    def decode(self, data: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values in `data`, worked out in fp32 and rounded once to `dtype`."""
        if not isinstance(data, Tensor) or data.dtype != self.container:
            got = getattr(data, "dtype", type(data).__name__)
            raise TypeError(f"the buffer must be a tensor of {self.container}; got {got}")
        if dtype not in _DTYPES:
            raise ValueError(
                f"dtype must be torch.float32, torch.float16 or torch.bfloat16; got {dtype!r}"
            )
        values = self._decode(_as_rows(data, "the buffer"))
        return values.to(dtype).reshape(*data.shape[:-1], values.shape[1])

    def restore(self, data: Tensor, length: int, dtype: torch.dtype) -> Tensor:
        """Decode `data` to the `length` and the `dtype` that were encoded. Finite stays finite."""
        values = self.decode(data)[..., :length]
        if dtype != torch.float32:
            largest = torch.finfo(dtype).max
            values = torch.where(values.isinf(), values, values.clamp(-largest, largest))
        return values.to(dtype)

    def round_trip(self, x: Tensor, backward: "Codec | None" = None) -> Tensor:
        """`x` as the receiver sees it. The gradient passes straight, or through `backward`."""
        return _RoundTrip.apply(x, self, backward)

    __call__ = round_trip

    def nbytes(self, shape: Sequence[int]) -> int:
        """The size of a tensor of this shape, once encoded."""
        return math.prod(shape[:-1]) * self.encoded_width(shape[-1]) * self.container.itemsize

    @abstractmethod
    def encoded_width(self, length: int) -> int:
        """The length of an encoded row of `length` values."""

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
        # Operators take strings, so each codec is filed under one.
        object.__setattr__(self, "_key", repr(self))
        _BY_KEY[repr(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Codec.from_dict, (self.to_dict(),)

    @abstractmethod
    def _encode(self, rows: Tensor, seed: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _decode(self, rows: Tensor) -> Tensor: ...

    def _seed(self, x: Tensor) -> Tensor | None:
        return torch.randint(2**63 - 1, (), device=x.device) if self.is_random else None

    def _received(self, x: Tensor) -> Tensor:
        values = _round_trip(x.detach(), self._key, self._seed(x))  # type: ignore[attr-defined]
        return with_tangent_of(x, values) if in_forward_mode() else values

    def _split(self, rows: Tensor, size: int, what: str) -> Tensor:
        if rows.shape[1] % size:
            raise ValueError(
                f"a row of {rows.shape[1]} bytes is not a whole number of {size}-byte {what}: "
                f"the buffer is cut short, or was not written by {self}"
            )
        return rows.unflatten(1, (rows.shape[1] // size, size))


def padded_groups(rows: Tensor, size: int) -> Tensor:
    """fp32 [rows, groups, size], with zeros to fill the last group."""
    return torch.nn.functional.pad(rows.float(), (0, -rows.shape[1] % size)).unflatten(
        1, (-1, size)
    )


def _as_rows(x: Tensor, name: str) -> Tensor:
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _there_and_back(x: Tensor, key: str, seed: Tensor | None) -> Tensor:
    codec = _BY_KEY[key]
    return x.new_empty(x.shape).copy_(codec.restore(codec.encode(x, seed), x.shape[-1], x.dtype))


_round_trip = register(
    "round_trip(Tensor x, str codec, Tensor? seed) -> Tensor",
    _there_and_back,
    lambda x, *_: x.new_empty(x.shape),
)


class _RoundTrip(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, codec: Codec, backward: Codec | None) -> Tensor:
        ctx.backward_codec = backward
        return codec._received(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        codec = ctx.backward_codec
        return grad if codec is None else codec._received(grad), None, None
