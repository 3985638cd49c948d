"""From tensors to launches. Nothing here reads the device, so CUDA graphs can capture it."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qat_kernels import addresses
from qat_kernels.cast import Cast
from qat_kernels.lowering.call import AmaxUpdate, Call, Packing, has_origin
from qat_kernels.lowering.layout import Layout
from qat_kernels.lowering.plan import Plan, gain_unit, plan_for
from qat_kernels.triton.codes import unpack_tiles
from qat_kernels.triton.kernel import cast_tiles
from qat_kernels.triton.numbers import INTERPRETED
from qat_kernels.triton.stored_amax import update_row
from qat_kernels.triton.tiling import as_tiled, holds_runs, tiling_of

# A fused multiply-add would round once where the other back ends round twice.
OPTIONS = {"enable_fp_fusion": False}
_NO_PACKING = 0, 0, 0, True


class Launcher:
    """A kernel with all of its arguments fixed but the tensors, which come first.

    Triton works out which compiled kernel a call needs each time, and that takes longer than a
    small kernel runs. Here only the tensors can change the answer, so it is kept.
    """

    def __init__(self, kernel: Any, programs: int, warps: int, *numbers: object) -> None:
        self.kernel, self.programs, self.warps, self.numbers = kernel, programs, warps, numbers
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, *tensors: Any) -> None:
        device = tensors[0].get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):  # Triton launches on the current device
                return self(*tensors)
        # Triton specialises a kernel on each pointer's type, and on its 16-byte alignment.
        with addresses.lock:
            key = device, *[None if x is None else (x.dtype, x.data_ptr() % 16) for x in tensors]
            if (run := self._compiled.get(key)) is not None:
                return run(*tensors, *self.numbers)

        if not (tensors[0].is_cuda or INTERPRETED):
            raise ValueError(
                "backend='triton' takes GPU tensors, or CPU tensors when TRITON_INTERPRET=1 is "
                f"set before Triton is imported; got one on {tensors[0].device}"
            )
        grid = self.programs, 1, 1
        with np.errstate(all="ignore"):  # the interpreter has NumPy warn of every Inf
            compiled = self.kernel[grid](*tensors, *self.numbers, num_warps=self.warps, **OPTIONS)
        if compiled is not None:  # the interpreter compiles nothing
            self._compiled[key] = compiled[grid]


def cast(call: Call) -> None:
    """Carry out `call`: one launch, after any passes that measure its larger blocks."""
    x, out, layout, plan, seed, tensor_amax, own_amax, rows, grad, packing = call
    table_rows = 0 if rows is None else len(x)
    if plan.scale == "e4m3fn" and tensor_amax is None:
        tensor_amax = own_amax = _own_amax(x, layout) if own_amax is None else own_amax
    amax_table = gain_table = None
    if not tiling_of(layout, plan.hadamard).one_pass:
        known = layout.whole and own_amax is not None
        amax_table = own_amax if known else _block_amax(x, layout, rows, plan.hadamard)
        if plan.rule == "mse":
            gain_table = x.new_zeros(layout.blocks, dtype=torch.int64)
            measure_gain = _stage("gain", layout, plan, table_rows)
            measure_gain(x, None, None, rows, seed, tensor_amax, amax_table, gain_table, None, None)
    if packing is None:
        scales = kept = None
        stage = "cast" if grad is None else "clip"
        launch = _stage(stage, layout, plan, table_rows, _NO_PACKING, has_origin(seed, layout))
    else:
        out, _, scales, kept = packing
        launch = _stage("pack", layout, plan, table_rows, _packing_numbers(packing, layout, plan))
    launch(x, out, grad, rows, seed, tensor_amax, amax_table, gain_table, scales, kept)


def unpack(packing: Packing, out: Tensor, layout: Layout, plan: Plan) -> None:
    """Write the values that `packing` holds to `out`."""
    launch = _unpack_launcher(layout, plan, _packing_numbers(packing, layout, plan))
    launch(out, packing.codes, packing.scales, packing.amax)


def amax(x: Tensor) -> Tensor:
    """The largest magnitude of a dense tensor."""
    result = x.new_zeros((), dtype=torch.float32)
    _tensor_amax_stage(x.numel())(x, None, None, None, None, None, result, None, None, None)
    return result


def slice_amax(x: Tensor, layout: Layout, zeros: Tensor | None = None) -> Tensor:
    """The largest magnitude of each slice of a dense stack, in `zeros` if that is given."""
    flat = Layout.flat(layout.lines * layout.width).stack(layout.batches, layout.missing)
    allocate = x.new_empty if tiling_of(flat).one_pass else x.new_zeros
    result = allocate(layout.batches, dtype=torch.float32) if zeros is None else zeros
    _stage("amax", flat, _formatless(0), 0)(
        x, None, None, None, None, None, result, None, None, None
    )
    return result


def update_amax(update: AmaxUpdate) -> Tensor:
    """Carry out `update`, and return the amax that was stored before it."""
    current, stored, row, length, rule, pass_id, replay = update
    result = torch.empty_like(current)
    _update_launcher(row, length, rule)(current, stored, result, pass_id, replay)
    return result


def fuses_rotation(layout: Layout, size: int) -> bool:
    """Whether `cast` can rotate runs of `size` in the same pass."""
    return holds_runs(layout, size)


def rotated_amax(x: Tensor, runs: int, size: int, inner: int) -> Tensor:
    """The largest magnitude in the rotation of `x`, which is dense as [runs, size, inner]."""
    result = x.new_zeros((), dtype=torch.float32)
    measure = _rotation_stage("amax", runs, size, inner)
    measure(x, None, None, None, None, None, result, None, None, None)
    return result


def rotate(x: Tensor, out: Tensor, runs: int, size: int, inner: int, inverse: bool) -> None:
    """Write the rotation of `x`, dense as [runs, size, inner], to `out`."""
    launch = _rotation_stage("unrotate" if inverse else "rotate", runs, size, inner)
    launch(x, out, None, None, None, None, None, None, None, None)


def _own_amax(x: Tensor, layout: Layout) -> Tensor:
    return slice_amax(x, layout) if layout.stacked else amax(x)


def _block_amax(x: Tensor, layout: Layout, rows: Tensor | None, run: int) -> Tensor:
    """Each block's largest magnitude, after any rotation of size `run`."""
    if layout.whole and rows is None:
        return _own_amax(x, layout)
    table = x.new_zeros(layout.blocks, dtype=torch.float32)
    measure = _stage("amax", layout, _formatless(run), 0 if rows is None else len(x))
    measure(x, None, None, rows, None, None, table, None, None, None)
    return table


@lru_cache(maxsize=4096)
def _stage(
    stage: str,
    layout: Layout,
    plan: Plan,
    table_rows: int,
    packing: tuple[int, ...] = _NO_PACKING,
    placed: bool = False,
) -> Launcher:
    tiling = tiling_of(layout, plan.hadamard, plan.rounding == "stochastic")
    layout = as_tiled(layout)
    down, along = tiling.programs(layout)
    sizes = *_sizes(layout), table_rows, down, along, gain_unit(layout.block_elements)
    numbers = *sizes, _short_numel(layout), *packing, plan, tiling, stage, placed
    return Launcher(cast_tiles, layout.batches * down * along, tiling.warps, *numbers)


@lru_cache(maxsize=4096)
def _tensor_amax_stage(numel: int) -> Launcher:
    return _stage("amax", Layout.flat(numel), _formatless(0), 0)


@lru_cache(maxsize=4096)
def _unpack_launcher(layout: Layout, plan: Plan, packing: tuple[int, ...]) -> Launcher:
    tiling, layout = tiling_of(layout), as_tiled(layout)
    down, along = tiling.programs(layout)
    numbers = *_sizes(layout), down, along, _short_numel(layout), *packing, plan, tiling
    return Launcher(unpack_tiles, layout.batches * down * along, tiling.warps, *numbers)


@lru_cache(maxsize=4096)
def _update_launcher(row: int, length: int, rule: str) -> Launcher:
    return Launcher(update_row, 1, 1 if length == 1 else 4, row, length, rule)


@lru_cache(maxsize=4096)
def _rotation_stage(stage: str, runs: int, size: int, inner: int) -> Launcher:
    lines = runs * size
    across = Layout(1, lines, inner, lines, inner, across=True, whole=True)
    return _stage(stage, Layout.flat(lines) if inner == 1 else across, _formatless(size), 0)


@cache
def _formatless(run: int) -> Plan:
    """Measuring and rotating ignore the format, so all casts share this plan's compiled kernels."""
    return plan_for(Cast("e4m3fn", "tensor", hadamard=run or None), torch.float32)


def _sizes(layout: Layout) -> tuple[int, ...]:
    matrix = layout.lines, layout.width, layout.block_lines, layout.block_width
    return *matrix, layout.bands, layout.blocks_per_band


def _short_numel(layout: Layout) -> int:
    """Zero where the kernel does not read it, since Triton compiles anew for some values."""
    return layout.numel - layout.missing if layout.missing else 0


def _packing_numbers(packing: Packing, layout: Layout, plan: Plan) -> tuple[int, ...]:
    """The strides of a stack's codes and scales, the slot, and whether whole words can be moved."""
    codes, slot, scales, _ = packing
    strides = (codes.stride(0), scales.stride(0)) if layout.batches > 1 else (0, 0)
    word = {2: 2, 4: 4, 16: 2, 32: 4}.get(slot, 1)
    aligned = (
        (codes.data_ptr() | strides[0]) % word == 0
        and (scales.data_ptr() | strides[1]) % (plan.scale_bytes or 1) == 0
        and (slot >= 8 or layout.width % 8 == 0)
    )
    return *strides, slot, aligned
