"""From tensors to jobs: find the compiled kernel, and hand it the sizes and the addresses."""

import struct
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from qat_kernels.addresses import addresses
from qat_kernels.cpu import kernel, passes, runtime
from qat_kernels.cpu import wire as codecs
from qat_kernels.cpu.codes import Packed
from qat_kernels.cpu.tiling import Sizes, Tiling, rotating_tiling, tiling_of
from qat_kernels.lowering.call import Call, Packing, has_origin, needs_own_amax
from qat_kernels.lowering.layout import Layout
from qat_kernels.lowering.plan import BOOST, Plan, gain_unit
from qat_kernels.lowering.wire import WireCall, WirePlan

_NO_PACKING = (0,) * len(Packed._fields)


class _Launcher:
    """A kernel with its tiling. A call gives the fields of the job's other `parts`, as integers."""

    def __init__(self, tiling: Tiling, parts: tuple[Any, ...], *emit: Any) -> None:
        self._sizes = struct.pack(f"{len(Sizes._fields)}q", *tiling.sizes)
        self._tasks, self._grain, self._kernel = tiling.tasks, tiling.grain, _compiled(parts, *emit)
        self._pack = struct.Struct(f"{sum(len(part._fields) for part in parts)}q").pack

    def __call__(self, *fields: int) -> None:
        self._kernel.run(self._sizes + self._pack(*fields), self._tasks, self._grain)


def cast(call: Call) -> None:
    """Carry out `call`: one pass, after any that measure the whole tensor."""
    x, out, layout, plan, seed, tensor_amax, own_amax, rows, grad, packing = call
    if layout.missing:
        x, layout = _padded(x, layout)
    if own_amax is None and needs_own_amax(layout, plan, tensor_amax):
        measured = layout if layout.stacked or rows is not None else Layout.flat(layout.numel)
        own_amax = _measured(x, measured, rows)
    if plan.scale == "e4m3fn" and tensor_amax is None:
        tensor_amax = own_amax
    stages = ["pack" if packing is not None else "cast" if grad is None else "clip"]
    gain = None
    if layout.whole and plan.rule == "mse":
        stages, gain = ["gain", *stages], x.new_zeros(layout.batches, dtype=torch.int64)
    tensors = addresses(x, out, grad, rows, seed, tensor_amax, own_amax, gain)
    slot, packed = (0, _NO_PACKING) if packing is None else (packing.slot, _fields(packing))
    # Reading the amax here saves NVFP4 two of its 19 instructions for each vector.
    moderate = plan.scale == "e4m3fn" and not layout.stacked and _is_moderate(tensor_amax, plan)
    options = layout, plan, x.dtype, slot, rows is not None, tensor_amax is not None, moderate
    for stage in stages:
        launch, unit = _cast_launcher(stage, *options, has_origin(seed, layout), runtime.threads())
        launch(*tensors, unit, *packed)


def fuses_rotation(layout: Layout, size: int) -> bool:
    """Whether `cast` can rotate runs of `size` in the same pass."""
    return rotating_tiling(layout, layout.whole, size).holds_rotation


def unpack(packing: Packing, out: Tensor, layout: Layout, plan: Plan) -> None:
    """Write the values that `packing` holds to `out`."""
    result = out.new_empty(layout.numel) if layout.missing else out
    launch = _unpack_launcher(layout, plan, out.dtype, packing.slot, runtime.threads())
    launch(*addresses(None, result, None), *_fields(packing))
    if layout.missing:
        out.view(-1).copy_(result[: out.numel()])


def amax(x: Tensor) -> Tensor:
    """The largest magnitude of a dense tensor."""
    return _measured(x, Layout.flat(x.numel()))


def slice_amax(x: Tensor, layout: Layout, zeros: Tensor | None = None) -> Tensor:
    """The largest magnitude of each slice of a dense stack, in `zeros` if that is given."""
    return _measured(*(_padded(x, layout) if layout.missing else (x, layout)), zeros=zeros)


def rotated_amax(x: Tensor, runs: int, size: int, inner: int) -> Tensor:
    """The largest magnitude in the rotation of `x`, which is dense as [runs, size, inner]."""
    result = x.new_zeros((), dtype=torch.float32)
    launch = _rotation_launcher(runs, size, inner, passes.rotated_amax_task, x.dtype, size)
    launch(*addresses(x, result, None))
    return result


def rotate(x: Tensor, out: Tensor, runs: int, size: int, inner: int, inverse: bool) -> None:
    """Write the rotation of `x`, dense as [runs, size, inner], to `out`."""
    launch = _rotation_launcher(runs, size, inner, passes.rotate_task, x.dtype, size, inverse)
    launch(*addresses(x, out, None))


def wire(call: WireCall) -> None:
    """Carry out `call`, in one pass."""
    stage, source, result, plan, rows, length, (count, group, size), seed = call
    dtype = result.dtype if stage == "decode" else source.dtype
    padding = count * group - length
    if plan.kind == "bf16":
        layout = Layout.flat(rows * length)
    else:  # rows with no padding are one long line
        lines, width = (rows, length) if padding else (1, rows * length)
        layout = Layout(1, lines, width, 1, group, across=False, whole=False)
    # FBGEMM's pad words count from one further off where several rows fill their buckets exactly.
    numbers = count, size, padding, rows > 1 and padding == 0
    _wire_launcher(stage, layout, plan, dtype)(*addresses(source, result, seed), *numbers)


def _measured(
    x: Tensor, layout: Layout, rows: Tensor | None = None, zeros: Tensor | None = None
) -> Tensor:
    if zeros is None:
        zeros = x.new_zeros(layout.batches if layout.stacked else (), dtype=torch.float32)
    launch = _amax_launcher(layout, x.dtype, rows is not None)
    launch(*addresses(x, zeros, rows))
    return zeros


def _is_moderate(amax: Any, plan: Plan) -> bool:
    """Under an e4m3fn scale, no result is larger than amax * largest / target."""
    return bool(1 / BOOST <= amax.item() <= plan.limit / 2 * plan.target / plan.grid.largest)


def _padded(x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
    return torch.constant_pad_nd(x.view(-1), (0, layout.missing)), layout._replace(missing=0)


def _fields(packing: Packing) -> tuple[int, ...]:
    """The fields of `Packed`."""
    codes, _, scales, amax = packing
    return *addresses(codes, scales, amax), codes.stride(0), scales.stride(0)


@cache
def _compiled(parts: tuple[Any, ...], emit: Callable[..., None], *constants: Any) -> runtime.Kernel:
    return runtime.Kernel(partial(emit, *constants), Sizes, *parts)


@lru_cache(maxsize=4096)
def _cast_launcher(
    stage: str,
    layout: Layout,
    plan: Plan,
    dtype: torch.dtype,
    slot: int,
    gathered: bool,
    has_tensor_amax: bool,
    moderate: bool,
    placed: bool,
    threads: int,
) -> tuple[_Launcher, int]:
    one_scale = layout.whole or plan.scale == "none"
    if plan.hadamard:
        tiling = rotating_tiling(layout, one_scale, plan.hadamard)
    else:
        tiling = tiling_of(layout, one_scale, threads)
    options = slot, gathered, has_tensor_amax, moderate, placed
    variant = kernel.Variant(stage, plan, dtype, tiling.shape, *options)
    (unit,) = struct.unpack("i", struct.pack("f", gain_unit(layout.block_elements)))
    return _Launcher(tiling, (kernel.Arguments, Packed), kernel.cast_task, variant), unit


@lru_cache(maxsize=4096)
def _unpack_launcher(
    layout: Layout, plan: Plan, dtype: torch.dtype, slot: int, threads: int
) -> _Launcher:
    tiling = tiling_of(layout, layout.whole or plan.scale == "none", threads)
    constants = dtype, plan, slot, tiling.shape
    return _Launcher(tiling, (passes.Arguments, Packed), passes.unpack_task, *constants)


@lru_cache(maxsize=4096)
def _amax_launcher(layout: Layout, dtype: torch.dtype, gathered: bool) -> _Launcher:
    constants = dtype, gathered, layout.stacked
    return _Launcher(tiling_of(layout, True), (passes.Arguments,), passes.amax_task, *constants)


@lru_cache(maxsize=4096)
def _rotation_launcher(runs: int, size: int, inner: int, *emit: Any) -> _Launcher:
    layout = Layout.flat(runs * size)
    if inner > 1:
        layout = Layout(1, runs * size, inner, size, 1, across=True, whole=True)
    tiling = rotating_tiling(layout, True, size)
    return _Launcher(tiling, (passes.Arguments,), *emit, tiling.shape)


@lru_cache(maxsize=4096)
def _wire_launcher(stage: str, layout: Layout, plan: WirePlan, dtype: torch.dtype) -> _Launcher:
    tiling = tiling_of(layout, layout.whole)
    emit = codecs.bf16_task if plan.kind == "bf16" else codecs.grouped_task
    variant = codecs.Variant(stage, plan, dtype, tiling.shape)
    return _Launcher(tiling, (codecs.Arguments,), emit, variant)
