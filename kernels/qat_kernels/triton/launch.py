"""From tensors to launches. Nothing here reads the device, so CUDA graphs can capture it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from qat_kernels.cast import Cast
from qat_kernels.lowering.call import Call, Packing
from qat_kernels.lowering.layout import Layout
from qat_kernels.lowering.plan import Plan, gain_unit, plan_for
from qat_kernels.triton.codes import unpack_tiles
from qat_kernels.triton.kernel import cast_tiles
from qat_kernels.triton.numbers import INTERPRETED
from qat_kernels.triton.rotation import rotate_tiles
from qat_kernels.triton.tiling import TILE, tiling_of

# A fused multiply-add would round once where the other back ends round twice.
OPTIONS = {"enable_fp_fusion": False}
# Measuring does not depend on the format, so every cast shares this plan's compiled kernel.
_MEASURING = plan_for(Cast("e4m3fn", "tensor"), torch.float32)


def cast(call: Call) -> None:
    x, out, layout, plan, seed, given, rows, grad, packing = call
    buffers = {"seed": seed, "tensor_amax": given, "rows": rows}
    if plan.scale == "e4m3fn" and given is None:
        buffers["tensor_amax"] = amax(x)
    if not tiling_of(layout).one_pass:
        table = buffers["amax_table"] = _block_amax(x, layout, rows)
        if plan.rule == "mse":
            buffers["gain_table"] = torch.zeros_like(table, dtype=torch.int64)
            _run_stage("gain", x, layout, plan, buffers)
    if packing is not None:
        buffers |= {"result": _as_words(packing), "scales": packing.scales}
        _run_stage("pack", x, layout, plan, buffers, packing.slot)
    else:
        buffers |= {"result": out, "grad": grad}
        _run_stage("cast" if grad is None else "clip", x, layout, plan, buffers)


def unpack(packing: Packing, out: Tensor, layout: Layout, plan: Plan) -> None:
    tiling = tiling_of(layout)
    down, along = tiling.programs(layout)
    buffers = out, _as_words(packing), packing.scales, packing.table
    constants = packing.slot, plan, tiling
    _launch(unpack_tiles, down * along, tiling.warps, *buffers, *_sizes(layout), along, *constants)


def amax(x: Tensor) -> Tensor:
    """The largest magnitude of a dense tensor."""
    return _block_amax(x, Layout.flat(x.numel())).view(torch.float32).reshape(())


def rotate(x: Tensor, out: Tensor, runs: int, size: int, inner: int, inverse: bool) -> None:
    """Write the rotation of `x`, dense as [runs, size, inner], to `out`."""
    columns = min(TILE // size, next_power_of_2(inner))
    tile_runs = TILE // (size * columns)
    programs = cdiv(runs, tile_runs) * cdiv(inner, columns)
    constants = tile_runs, size.bit_length() - 1, columns, inverse
    _launch(rotate_tiles, programs, 4, x, out, runs * size, inner, cdiv(inner, columns), *constants)


def _block_amax(x: Tensor, layout: Layout, rows: Tensor | None = None) -> Tensor:
    """The bits of each block's largest magnitude."""
    if layout.whole and rows is None:
        layout = Layout.flat(layout.numel)
    table = x.new_zeros(layout.batches * layout.bands * layout.blocks_per_band, dtype=torch.int32)
    _run_stage("amax", x, layout, _MEASURING, {"amax_table": table, "rows": rows})
    return table


def _run_stage(
    stage: str,
    x: Tensor,
    layout: Layout,
    plan: Plan,
    buffers: dict[str, Tensor | None],
    slot: int = 0,
) -> None:
    tiling = tiling_of(layout)
    down, along = tiling.programs(layout)
    names = "result", "grad", "rows", "seed", "tensor_amax", "amax_table", "gain_table", "scales"
    table_rows = 0 if buffers.get("rows") is None else len(x)
    numbers = *_sizes(layout), table_rows, down, along, gain_unit(layout.block_elements)
    arguments = *map(buffers.get, names), *numbers, slot, plan, tiling, stage
    _launch(cast_tiles, layout.batches * down * along, tiling.warps, x, *arguments)


def _sizes(layout: Layout) -> tuple[int, ...]:
    matrix = layout.lines, layout.width, layout.block_lines, layout.block_width
    return *matrix, layout.bands, layout.blocks_per_band


def _as_words(packing: Packing) -> Tensor:
    """The codes as the words that the kernels move. A slice of a buffer may need aligning."""
    word = {2: torch.int16, 4: torch.int32, 16: torch.int16, 32: torch.int32}.get(
        packing.slot, torch.uint8
    )
    codes = packing.codes.view(-1)
    return (codes.clone() if codes.storage_offset() % word.itemsize else codes).view(word)


def _launch(kernel: Any, programs: int, warps: int, x: Tensor, *arguments: object) -> None:
    if not (x.is_cuda or INTERPRETED):
        raise ValueError(
            f"backend='triton' takes GPU tensors, or CPU tensors when TRITON_INTERPRET=1 is set "
            f"before Triton is imported; got one on {x.device}"
        )
    # Triton launches on the current device; its interpreter has NumPy warn of every Inf.
    with torch.cuda.device(x.device) if x.is_cuda else np.errstate(all="ignore"):
        kernel[(programs,)](x, *arguments, num_warps=warps, **OPTIONS)
