"""From tensors to jobs: describe the work in a struct, and hand it to the kernels."""

import ctypes
import math
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from qat_kernels.cast import Cast
from qat_kernels.cpu import job, runtime
from qat_kernels.cpu.codes import unpack_panels
from qat_kernels.cpu.kernel import cast_kernel
from qat_kernels.cpu.rotation import TILE, rotate_tiles
from qat_kernels.cpu.stacks import run_slices
from qat_kernels.lowering.call import Call, Packing, needs_own_amax
from qat_kernels.lowering.layout import Layout
from qat_kernels.lowering.plan import BOOST, Plan, gain_unit, plan_for

# Fewer elements than this are not worth waking another thread for.
_GRAIN = 32768
_DTYPES = {torch.float32: job.FP32, torch.bfloat16: job.BF16, torch.float16: job.FP16}
_SCALES = {
    "none": job.NO_SCALE,
    "fp32": job.FP32_SCALE,
    "e8m0": job.E8M0_SCALE,
    "e4m3fn": job.E4M3_SCALE,
}
_RULES = {"threshold": job.BY_THRESHOLD, "stochastic": job.BY_CHANCE, "mse": job.BY_ERROR}
_ROUNDINGS = {"nearest_even": job.NEAREST_EVEN, "stochastic": job.STOCHASTIC}
_ANY_PLAN = plan_for(Cast("e4m3fn"), torch.float32)
_LEAST_UNBOOSTED = int(np.float32(1 / BOOST).view(np.int32))
_Measured = ctypes.c_int64 * 2
_int32_at = ctypes.c_int32.from_address
_NO_PACKING = 0, 0, 0, 0

_UNPACK_KERNEL = runtime.Kernel(unpack_panels, job.CAST_JOB)
_ROTATION_KERNEL = runtime.Kernel(rotate_tiles, job.ROTATION_JOB)


def cast(call: Call) -> None:
    """Carry out `call`: one pass, after any that measure the whole tensor."""
    x, out, layout, plan, seed, given_amax, own_amax, rows, grad, packing = call
    if layout.stacked:
        return _cast_stack(call)
    measured = _Measured()  # the bits of the tensor's own amax, and the gain of "mse"
    address, row_numbers = ctypes.addressof(measured), 0 if rows is None else rows.data_ptr()
    if needs_own_amax(layout, plan, given_amax):
        if own_amax is None:
            _measure_amax(x, address, layout if row_numbers else None, row_numbers)
        else:
            measured[0] = _magnitude_bits(own_amax)
    if given_amax is not None:
        tensor_amax = _magnitude_bits(given_amax)
    else:
        tensor_amax = measured[0] if plan.scale == "e4m3fn" else -1

    fields = (
        x.data_ptr(),
        out.data_ptr(),
        0 if grad is None else grad.data_ptr(),
        row_numbers,
        0 if seed is None else seed.item(),
        tensor_amax,
        address,
        address + 8,
        *(_NO_PACKING if packing is None else _packing_fields(packing)),
    )
    stage = job.PACK if packing is not None else job.CAST if grad is None else job.CLIP
    kernel = _kernel_for(plan, stage, given_amax is not None, tensor_amax < _LEAST_UNBOOSTED)
    setup, tasks, grain = _setup(plan, x.dtype, layout, runtime.threads())
    if layout.whole and plan.rule == "mse":
        kernel.run(setup + job.pack_call(job.MEASURE_GAIN, *fields), tasks, grain)
    kernel.run(setup + job.pack_call(stage, *fields), tasks, grain)


def unpack(packing: Packing, out: Tensor, layout: Layout, plan: Plan) -> None:
    """Write the values that `packing` holds to `out`."""
    if layout.missing:
        padded = out.new_empty(layout.numel)
        unpack(packing, padded, layout._replace(missing=0), plan)
        out.view(-1).copy_(padded[: out.numel()])
        return
    fields = 0, out.data_ptr(), 0, 0, 0, -1, 0, 0, *_packing_fields(packing)
    if layout.stacked:
        setup, tasks, grain = _setup(plan, out.dtype, layout.slice, runtime.threads())
        steps = {"result": out.nbytes // layout.batches, **_packing_steps(packing)}
        first = setup + job.pack_call(job.UNPACK, *fields)
        run_slices(_UNPACK_KERNEL, first, layout.batches, tasks, grain, steps)
        return
    setup, tasks, grain = _setup(plan, out.dtype, layout, runtime.threads())
    _UNPACK_KERNEL.run(setup + job.pack_call(job.UNPACK, *fields), tasks, grain)


def amax(x: Tensor) -> Tensor:
    """The largest magnitude of a dense tensor."""
    result = x.new_zeros((), dtype=torch.float32)
    _measure_amax(x, result.data_ptr())
    return result


def slice_amax(x: Tensor, layout: Layout, zeros: Tensor | None = None) -> Tensor:
    """The largest magnitude of each slice of a dense stack, in `zeros` if that is given."""
    x, slices = _padded(x, layout), layout.batches
    result = x.new_zeros(slices, dtype=torch.float32) if zeros is None else zeros
    fields = x.data_ptr(), 0, 0, 0, 0, -1, result.data_ptr(), 0, *_NO_PACKING
    flat = Layout.flat(layout.numel // slices)
    setup, tasks, grain = _setup(_ANY_PLAN, x.dtype, flat, runtime.threads())
    first = setup + job.pack_call(job.MEASURE_AMAX, *fields)
    steps = {"source": x.nbytes // slices, "measured_amax": 4}
    run_slices(_cast_kernel(True), first, slices, tasks, grain, steps)
    return result


def fuses_rotation(layout: Layout, size: int) -> bool:
    """Whether `cast` can rotate runs of `size` in the same pass."""
    return False


def rotated_amax(x: Tensor, runs: int, size: int, inner: int) -> Tensor:
    """The largest magnitude in the rotation of `x`, which is dense as [runs, size, inner]."""
    out = x.new_empty(x.numel())
    rotate(x, out, runs, size, inner, False)
    return amax(out)


def rotate(x: Tensor, out: Tensor, runs: int, size: int, inner: int, inverse: bool) -> None:
    """Write the rotation of `x`, dense as [runs, size, inner], to `out`."""
    fields = _DTYPES[x.dtype], x.data_ptr(), out.data_ptr(), runs, size, inner, inverse, size**-0.5
    columns = TILE // size
    tasks = -(-runs // columns) if inner == 1 else runs * -(-inner // columns)
    _ROTATION_KERNEL.run(np.array(fields, job.ROTATION_JOB).tobytes(), tasks, _GRAIN // TILE)


def _cast_stack(call: Call) -> None:
    x, out, layout, plan, seed, given_amax, own_amax, _, grad, packing = call
    x, slices, layout = _padded(x, layout), layout.batches, layout._replace(missing=0)
    measured, gains = np.zeros(slices, np.int32), np.zeros(slices, np.int64)
    if needs_own_amax(layout, plan, given_amax):
        measured = _magnitudes(slice_amax(x, layout) if own_amax is None else own_amax)
    tensor_amax = measured if plan.scale == "e4m3fn" else None
    if given_amax is not None:
        tensor_amax = _magnitudes(given_amax)

    fields = (
        *(x.data_ptr(), out.data_ptr(), 0 if grad is None else grad.data_ptr(), 0, 0, -1),
        *(measured.ctypes.data, gains.ctypes.data),
        *(_NO_PACKING if packing is None else _packing_fields(packing)),
    )
    steps = dict.fromkeys(("source", "result", "grad"), x.nbytes // slices)
    steps |= {"measured_amax": 4, "measured_gain": 8}
    steps |= {} if packing is None else _packing_steps(packing)
    seeds = 0 if seed is None else seed.data_ptr()
    amax_address = 0 if tensor_amax is None else tensor_amax.ctypes.data
    stage = job.PACK if packing is not None else job.CAST if grad is None else job.CLIP
    tiny = tensor_amax is None or bool(tensor_amax.min() < _LEAST_UNBOOSTED)
    kernel = _kernel_for(plan, stage, given_amax is not None, tiny)
    setup, tasks, grain = _setup(plan, x.dtype, layout.slice, runtime.threads())
    for step in (job.MEASURE_GAIN, stage) if layout.whole and plan.rule == "mse" else (stage,):
        first = setup + job.pack_call(step, *fields)
        run_slices(kernel, first, slices, tasks, grain, steps, seeds, amax_address)


def _padded(x: Tensor, layout: Layout) -> Tensor:
    return torch.constant_pad_nd(x.view(-1), (0, layout.missing)) if layout.missing else x


def _magnitudes(amax: Tensor) -> np.ndarray:
    return amax.detach().numpy().view(np.int32) & 0x7FFFFFFF


def _packing_steps(packing: Packing) -> dict[str, int]:
    codes, scales = packing.codes.stride(0), packing.scales.stride(0)
    return {"codes": codes, "scales": scales, "packed_amax": 0 if packing.amax is None else scales}


def _packing_fields(packing: Packing) -> tuple[int, ...]:
    codes, slot, scales, amax = packing
    return codes.data_ptr(), slot, scales.data_ptr(), 0 if amax is None else amax.data_ptr()


def _magnitude_bits(amax: Tensor) -> int:
    return _int32_at(amax.data_ptr()).value & 0x7FFFFFFF


def _measure_amax(x: Tensor, address: int, layout: Layout | None = None, rows: int = 0) -> None:
    fields = x.data_ptr(), 0, 0, rows, 0, -1, address, 0, *_NO_PACKING
    layout = layout or Layout.flat(x.numel())
    setup, tasks, grain = _setup(_ANY_PLAN, x.dtype, layout, runtime.threads())
    _cast_kernel(True).run(setup + job.pack_call(job.MEASURE_AMAX, *fields), tasks, grain)


@cache
def _cast_kernel(fast_path: bool, by_error: bool = False, packs: bool = False) -> runtime.Kernel:
    return runtime.Kernel(cast_kernel(fast_path, by_error, packs), job.CAST_JOB)


@lru_cache(maxsize=4096)
def _kernel_for(plan: Plan, stage: int, amax_is_given: bool, amax_is_tiny: bool) -> runtime.Kernel:
    """The fast path serves scaled casts that round to nearest even and saturate."""
    default_rounding = (plan.rounding, plan.rule) == ("nearest_even", "threshold")
    saturates = plan.overflow == "saturate" or (plan.scale == "fp32" and not amax_is_given)
    narrow = plan.grid.emax < 64 and plan.scale != "none"
    boosted = plan.scale == "e4m3fn" and amax_is_tiny
    if stage == job.CAST and default_rounding and saturates and narrow and not boosted:
        return _cast_kernel(True)
    return _cast_kernel(False, plan.rule == "mse", stage == job.PACK)


@lru_cache(maxsize=4096)
def _setup(plan: Plan, dtype: torch.dtype, layout: Layout, threads: int) -> tuple[bytes, int, int]:
    """The job's fixed part, the number of panels, and how many make a thread's least share."""
    shape, tasks = _shape_fields(layout, plan.scale == "none", threads)
    fields = np.array(_plan_fields(plan, dtype) + shape, job.CAST_SETUP)
    return fields.tobytes(), tasks, -(-_GRAIN * tasks // layout.numel)


def _plan_fields(plan: Plan, dtype: torch.dtype) -> tuple[float, ...]:
    grid = plan.grid
    # An integer is a format whose values all lie in or below its one binade.
    floor = grid.emax if grid.is_integer else grid.low
    past_positive, past_negative = plan.away_thresholds
    fields = {
        "dtype": _DTYPES[dtype],
        "scale": _SCALES[plan.scale],
        "rule": _RULES[plan.rule],
        "rounding": _ROUNDINGS.get(plan.rounding, job.DIRECTED),
        "threshold": plan.threshold_bits,
        "low": (grid.low + 127) << 23,
        "high": (grid.high + 127) << 23,
        "lowering": 2.0**-grid.headroom,
        "floor": (floor + 127) << 23,
        "places": (23 - grid.precision - floor + grid.low) << 23,
        "zero": -0.0 if grid.signed_zero else 0.0,
        "overflow": {"saturate": grid.largest, "inf": math.inf, "nan": math.nan}[plan.overflow],
        "limit": plan.limit,
        "past_positive": past_positive,
        "past_negative": past_negative,
        "target": plan.target,
        "second_target": plan.second_target,
    }
    return tuple(
        fields[name] if name in fields else getattr(grid, name) for name, _ in job.PLAN_FIELDS
    )


def _shape_fields(layout: Layout, unscaled: bool, threads: int) -> tuple[tuple[float, ...], int]:
    """The job's shape fields, and the number of panels."""
    block_lines, block_width = layout.block_lines, layout.block_width
    if layout.whole or unscaled:
        # One scale serves all, so panels are cut for speed: eight lines share their random numbers.
        block_lines = min(8, layout.lines)
        block_width = panel_width = job.PIECE * (1 if block_lines > 1 else 8)
    else:
        bands = layout.batches * layout.bands
        # Tall blocks make few bands; narrower panels then keep every thread busy.
        share = (
            64 * max(1, layout.width * bands // (64 * threads)) if block_lines > 32 else job.PIECE
        )
        panel_width = block_width * max(1, min(job.PIECE, share) // block_width)
    bands, panels_per_band = -(-layout.lines // block_lines), -(-layout.width // panel_width)
    fields = (
        *(layout.lines, layout.width, block_lines, block_width, bands, panel_width),
        *(
            panels_per_band,
            layout.blocks_per_band,
            layout.across,
            layout.whole,
            gain_unit(layout.block_elements),
        ),
    )
    return fields, layout.batches * bands * panels_per_band
