"""`CompactTensor`: a frozen weight that has its values in full only while an operator runs."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.ops.contents import Codes, Contents, Place
from qat_kernels.functional import DTYPES

aten = torch.ops.aten


class Memory:
    """What a compact tensor shares with its views.

    Attributes:
        contents: The values, until they are widened.
        wide: After that, a plain tensor in whose memory they lie.
        codes: The contents if they are packed, which outlast widening until an operator writes.
    """

    def __init__(self, contents: Contents | None, wide: Tensor | None = None) -> None:
        self.contents, self.wide = contents, wide
        self.codes = contents if isinstance(contents, Codes) else None


class CompactTensor(compat.WrapperTensor):
    """Acts as a plain tensor of its dtype, bit for bit, and holds 16-bit values or packed codes.

    Each operator is given the values, which are then dropped. Views, copies, and moves to another
    device or dtype stay compact, so autograd saves no wide tensor either. Changing a value, or
    taking the address of one, widens the tensor and its views for good.
    """

    memory: Memory

    def __new__(
        cls, memory: Memory, place: Place, dtype: torch.dtype, device: torch.device
    ) -> Self:
        x = cls.without_memory(*place, dtype, device)
        x.memory = memory
        return x

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        held = "widened" if self.memory.contents is None else f"{self.memory.contents.nbytes} bytes"
        return f"CompactTensor({tuple(self.shape)}, {self.dtype}, {self.device}, {held})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        memo[id(self)] = copied = self._as_parameter_if_one(self.detach().clone())
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        # As a plain tensor, so that `torch.load` needs no class of ours.
        return self._as_parameter_if_one(expanded(self.detach())).__reduce_ex__(protocol)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, x: Tensor) -> None:
        # `Module.to` assigns to `data`, and torch's setter would not carry `memory` over.
        if not isinstance(x, CompactTensor):
            x = CompactTensor(Memory(None, x.detach()), Place.of(x), x.dtype, x.device)
        Tensor.data.__set__(self, x)  # type: ignore[attr-defined]
        self.memory = x.memory

    def data_ptr(self) -> int:
        return _widened(self).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return _widened(self).untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return _widened(self).numpy(force=force)

    def tolist(self) -> Any:
        return expanded(self).tolist()

    def _as_parameter_if_one(self, x: Tensor) -> Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(x, self.requires_grad) if is_parameter else x

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        shortcut = _view if func.is_view else _SHORTCUTS.get(func)
        result = NotImplemented
        if shortcut is not None and isinstance(args[0], cls):
            result = shortcut(func, *args, **kwargs)
        if result is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
            raise RuntimeError(f"a compact tensor cannot take {func}; assign to its data instead")
        if func.namespace == "c10d":
            return _collective(func, args, kwargs)
        compat.tree_map_only(cls, _to_write, compat.written(func, args, kwargs))
        plain, named = compat.tree_map_only(cls, _values, (args, kwargs))
        result = func(*plain, **named)
        return args[0] if plain and result is plain[0] else result


def compact_like(x: Tensor, contents: Contents, device: torch.device) -> CompactTensor:
    """A tensor with the shape, strides and dtype of `x`, and these contents, on `device`."""
    place = Place(tuple(x.shape), x.stride(), 0)
    return CompactTensor(Memory(contents.to(device, x.dtype)), place, x.dtype, device)


def contents_of(x: Tensor) -> Contents | None:
    """What `x` holds in place of its values; None if it holds those."""
    return x.memory.contents if isinstance(x, CompactTensor) else None


def codes_of(x: Tensor) -> Codes | None:
    """Any codes that `x` stands for, even if it has been widened to be read, as in saving."""
    return x.memory.codes if isinstance(x, CompactTensor) else None


def expanded(x: Tensor) -> Tensor:
    """The values of `x` as a plain tensor, which is only to be read."""
    return _values(x) if isinstance(x, CompactTensor) else x


def _values(x: CompactTensor) -> Tensor:
    contents, wide = x.memory.contents, x.memory.wide
    if wide is not None:
        return Place.of(x).within(wide)
    if contents is None or not x.numel():
        return torch.empty(x.shape, dtype=x.dtype, device=x.device)
    return contents.read(Place.of(x), x.dtype)


def _widened(x: CompactTensor) -> Tensor:
    """The values of `x`, in memory that it keeps from now on."""
    if (contents := x.memory.contents) is not None:
        with torch.inference_mode(x.is_inference()):
            x.memory.wide = contents.read(Place((contents.count,), (1,), 0), x.dtype).clone()
        x.memory.contents = None
    return _values(x)


def _to_write(x: CompactTensor) -> None:
    _widened(x)
    x.memory.codes = None


def _collective(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A collective may write to any argument later, so it runs on copies and is waited for."""
    copies: list[tuple[Tensor, Tensor]] = []

    def copy_of(x: CompactTensor) -> Tensor:
        copies.append((x, _values(x).clone()))
        return copies[-1][1]

    plain, named = compat.tree_map_only(CompactTensor, copy_of, (args, kwargs))
    result = func(*plain, **named)
    if (work := result[-1] if isinstance(result, tuple) else result) is not None:
        work.wait()
    for x, values in copies:
        x.copy_(values)
    return result


def _view(func: Any, x: CompactTensor, *args: Any, **kwargs: Any) -> Any:
    # In inference mode, `to` and `reshape` come here whole, and they may copy.
    result = NotImplemented if func is aten.detach.default else func.decompose(x, *args, **kwargs)
    if result is not NotImplemented:
        return result
    if func is aten.view.dtype:
        return func(_widened(x), *args, **kwargs)

    def view_at(stand_in: Tensor) -> CompactTensor:
        return CompactTensor(x.memory, Place.of(stand_in), x.dtype, x.device)

    with torch.inference_mode(x.is_inference()):  # a view shares its base's version counter
        if func is aten.detach.default:
            return view_at(x)
        place = Place.of(x)
        views = func(place.within(torch.empty(max(place.end, 0), device="meta")), *args, **kwargs)
        return view_at(views) if isinstance(views, Tensor) else list(map(view_at, views))


def _copy(func: Any, x: CompactTensor, **options: Any) -> Any:
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    keeps_layout = options.get("memory_format") in (None, torch.preserve_format)
    is_usual = keeps_layout and dtype in DTYPES and not options.get("pin_memory")
    if not (is_usual and device.type != "meta" and _is_whole(x)):
        return NotImplemented
    assert x.memory.contents is not None
    device = torch.empty(0, device=device).device  # "cuda" gets its index
    return CompactTensor(Memory(x.memory.contents.to(device, dtype)), Place.of(x), dtype, device)


def _assign(func: Any, x: CompactTensor, source: Tensor, *_: Any, **__: Any) -> Any:
    """Resuming and DDP's first broadcast both write the values that are there already."""
    if x.memory.contents is None or source.shape != x.shape or source.is_meta:
        return NotImplemented
    if contents_of(source) is x.memory.contents and Place.of(source) == Place.of(x):
        return x
    values = expanded(source).to(x.device, x.dtype)
    return x if torch.equal(values, _values(x)) else NotImplemented


def _point_at(func: Any, x: CompactTensor, source: Tensor) -> Any:
    """A parametrization points its original at itself, and PEFT adds one in each pass."""
    is_own = isinstance(source, CompactTensor) and source.memory is x.memory
    if not (is_own and Place.of(source) == Place.of(x)):
        x.data = source
    return x


def _look_up(func: Any, table: CompactTensor, indices: Tensor, *_: Any, **__: Any) -> Any:
    if (contents := table.memory.contents) is None:
        return NotImplemented
    if (rows := contents.rows(Place.of(table), indices.reshape(-1))) is None:
        return NotImplemented
    return rows.to(table.dtype).view(*indices.shape, table.shape[1])


def _is_whole(x: CompactTensor) -> bool:
    """Whether it is compact, and is all of its contents."""
    contents, place = x.memory.contents, Place.of(x)
    return contents is not None and x.numel() == contents.count == place.end - place.offset


# Each returns NotImplemented where the operator is to run on the values after all.
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    compat.CONVERT: _copy,
    aten.clone.default: _copy,
    aten.copy_.default: _assign,
    aten.set_.source_Tensor: _point_at,
    aten.embedding.default: _look_up,
}
