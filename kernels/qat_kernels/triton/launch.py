"""From tensors to launches. Nothing here reads the device, so CUDA graphs can capture it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from qat_kernels.call import Call
from qat_kernels.cast import Cast
from qat_kernels.layout import Layout
from qat_kernels.plan import Plan, gain_unit, plan_for
from qat_kernels.triton.kernel import cast_tiles
from qat_kernels.triton.numbers import INTERPRETED
from qat_kernels.triton.rotation import rotate_tiles
from qat_kernels.triton.tiling import TILE, tiling_of

# Measuring does not depend on the format, so every cast shares this plan's compiled kernel.
_MEASURING = plan_for(Cast("e4m3fn", "tensor"), torch.float32)


def cast(call: Call) -> None:
    x, out, layout, plan, seed, given, rows, grad = call
    buffers = {"seed": seed, "tensor_amax": given, "rows": rows}
    if plan.scale == "e4m3fn" and given is None:
        buffers["tensor_amax"] = amax(x)
    if not tiling_of(layout).one_pass:
        table = buffers["amax_table"] = _block_amax(x, layout, rows)
        if plan.rule == "mse":
            buffers["gain_table"] = torch.zeros_like(table, dtype=torch.int64)
            _run_stage("gain", x, layout, plan, **buffers)
    _run_stage(
        "cast" if grad is None else "clip", x, layout, plan, result=out, grad=grad, **buffers
    )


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
    _run_stage("amax", x, layout, _MEASURING, amax_table=table, rows=rows)
    return table


def _run_stage(stage: str, x: Tensor, layout: Layout, plan: Plan, **buffers: Tensor | None) -> None:
    tiling = tiling_of(layout)
    down = tiling.lines.programs(layout.lines, layout.block_lines)
    along = tiling.columns.programs(layout.width, layout.block_width)
    names = "result", "grad", "rows", "seed", "tensor_amax", "amax_table", "gain_table"
    _launch(
        cast_tiles,
        layout.batches * down * along,
        tiling.warps,
        x,
        *map(buffers.get, names),
        *(layout.lines, layout.width, layout.block_lines, layout.block_width),
        *(
            0 if buffers.get("rows") is None else len(x),
            layout.bands,
            layout.blocks_per_band,
            down,
            along,
        ),
        *(gain_unit(layout.block_elements), plan, tiling, stage),
    )


def _launch(kernel: Any, programs: int, warps: int, x: Tensor, *arguments: object) -> None:
    if not (x.is_cuda or INTERPRETED):
        raise ValueError(
            f"backend='triton' takes GPU tensors, or CPU tensors when TRITON_INTERPRET=1 is set "
            f"before Triton is imported; got one on {x.device}"
        )
    # Triton launches on the current device; its interpreter has NumPy warn of every Inf.
    with torch.cuda.device(x.device) if x.is_cuda else np.errstate(all="ignore"):
        # A fused multiply-add would round once where the other back ends round twice.
        kernel[(programs,)](x, *arguments, num_warps=warps, enable_fp_fusion=False)
