"""The casts as torch operators, so that `torch.compile` and the profiler can see them.

The operators trust their arguments and have no gradients; `qat_kernels.functional` adds both.
"""

from functools import lru_cache, partial

import torch
from torch import Tensor

from qat_kernels import compat, reference
from qat_kernels.cast import Cast
from qat_kernels.lowering.call import Call, needs_own_amax
from qat_kernels.lowering.layout import (
    Layout,
    empty_output,
    empty_stack,
    laid_out_as,
    layout_of,
    split_at,
)
from qat_kernels.lowering.plan import FP32_MAX, Plan, plan_for
from qat_kernels.ops.library import backend_module, register


def run_cast(
    grad: Tensor | None,
    x: Tensor,
    key: str,
    dim: int,
    seed: Tensor | None,
    amax: Tensor | None,
    own_amax: Tensor | None,
    rows: Tensor | None,
    backend: str,
    stacked: bool = False,
) -> Tensor:
    """The cast of `x`, or of its `rows`; or, with `grad`, that gradient zeroed where x clips.

    A cast that has a rotation applies it to `x` first. With `stacked`, each `x[i]` is cast as a
    tensor of its own.
    """
    if stacked and _slices_differ(x, key, dim, rows):
        return _cast_stack(grad, x, Cast.from_key(key), dim, seed, amax, own_amax, backend)
    if stacked:
        seed = amax = own_amax = None
    if grad is None and rows is None and backend != "reference":
        # The common case, in which a small tensor's time is all spent here and not in the kernel.
        lowered = _lower_dense(x.shape, x.stride(), x.dtype, key, dim, backend)
        if lowered is not None:
            (layout, plan), out = lowered, torch.empty_like(x)
            if plan.hadamard and own_amax is None and needs_own_amax(layout, plan, amax):
                own_amax = run_amax(x, plan.hadamard, dim, backend)
            backend_module(backend).cast(Call(x, out, layout, plan, seed, amax, own_amax))
            return out

    cast = Cast.from_key(key)
    if cast.hadamard is not None:
        x, key = _rotate(x, cast.hadamard, dim, False, backend), cast.replace(hadamard=None).key
        return run_cast(grad, x, key, dim, seed, amax, own_amax, rows, backend)
    out = _output(x, key, dim, seed, amax, own_amax, rows, backend)
    _check_gradient(grad, out)
    if out.numel() == 0:
        return out
    if rows is not None:
        _check_rows(rows, x)
    if backend == "reference":
        if rows is not None and amax is None:
            amax = own_amax  # the whole table's, and not that of the rows taken
        arguments = x if rows is None else x[rows], cast, dim, seed, amax, rows
        if grad is None:
            return out.copy_(reference.fake_quant(*arguments))
        return out.copy_(reference.clip_gradient(grad, *arguments))

    if grad is not None:
        grad = _with_strides_of(out, grad)
    if rows is not None:
        x, rows = x.contiguous(), rows.contiguous()
    elif not laid_out_as(out, x):
        x = (out if grad is None else torch.empty_like(out)).copy_(x)
    layout = layout_of(out.shape, out.stride(), dim, key, rows is not None)
    plan = plan_for(cast, x.dtype)
    backend_module(backend).cast(Call(x, out, layout, plan, seed, amax, own_amax, rows, grad))
    return out


def _slices_differ(x: Tensor, key: str, dim: int, rows: Tensor | None) -> bool:
    """Whether the cast of a stack differs from that of one tensor of its shape."""
    if x.dim() != 3 or dim == 0 or rows is not None:
        raise ValueError(
            "a stack has 3 dimensions, is cast along one of the last two, and takes no rows; "
            f"got shape {tuple(x.shape)} and dim={dim}"
        )
    cast = Cast.from_key(key)
    return cast.is_random or cast.has_tensor_scale or isinstance(cast.block, tuple)


def _cast_stack(
    grad: Tensor | None,
    x: Tensor,
    cast: Cast,
    dim: int,
    seed: Tensor | None,
    amax: Tensor | None,
    own_amax: Tensor | None,
    backend: str,
) -> Tensor:
    out = empty_stack(x)
    _check_gradient(grad, out)
    seed, amax, own_amax = slice_states(x, len(x), seed, amax, own_amax)
    if cast.hadamard is not None:
        x, cast = _rotate(x, cast.hadamard, dim, False, backend), cast.replace(hadamard=None)
    if out.numel() == 0:
        return out
    if backend == "reference":
        for i in range(len(x)):
            state = entry(seed, i), entry(amax, i), None, None
            out[i] = run_cast(entry(grad, i), x[i], cast.key, dim - 1, *state, backend)
        return out

    if grad is not None:
        grad = _with_strides_of(out, grad)
    if not laid_out_as(out, x):
        x = (out if grad is None else torch.empty_like(out)).copy_(x)
    layout = layout_of(out.shape[1:], out.stride()[1:], dim - 1, cast.key, False).stack(len(x))
    plan = plan_for(cast, x.dtype)
    backend_module(backend).cast(Call(x, out, layout, plan, seed, amax, own_amax, None, grad))
    return out


def slice_states(
    x: Tensor, slices: int, seed: Tensor | None, amax: Tensor | None, own_amax: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """A stack's seed and each amax as the kernels read them. A scalar serves every slice."""

    def vector(name: str, given: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        if given is None:
            return None
        if given.shape not in ((), (slices,)) or (given.dtype, given.device) != (dtype, x.device):
            raise ValueError(
                f"{name} must be one {dtype} on {x.device}, or one for each of {slices} slices; "
                f"got {given.dtype} of shape {tuple(given.shape)} on {given.device}"
            )
        return (given if given.dim() else given.expand(slices)).contiguous()

    return (
        vector("seed", seed, torch.int64),
        vector("amax", amax, torch.float32),
        vector("own_amax", own_amax, torch.float32),
    )


def entry(given: Tensor | None, index: int) -> Tensor | None:
    """What belongs to one slice of a stack, if anything was given."""
    return None if given is None else given[index]


def _check_gradient(grad: Tensor | None, out: Tensor) -> None:
    wanted = out.shape, out.dtype, out.device
    if grad is not None and (grad.shape, grad.dtype, grad.device) != wanted:
        raise ValueError("grad must have the shape, dtype and device of the cast")


@lru_cache(maxsize=4096)
def _lower_dense(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    key: str,
    dim: int,
    backend: str,
) -> tuple[Layout, Plan] | None:
    """The launch of a tensor that one kernel can cast where it lies; None for any other."""
    cast = Cast.from_key(key)
    x = torch.empty_strided(shape, strides, device="meta")
    if x.numel() == 0 or empty_output(x, dim, cast).stride() != strides:
        return None
    layout, size = layout_of(shape, strides, dim, key, False), cast.hadamard
    if size and (shape[dim] % size or not backend_module(backend).fuses_rotation(layout, size)):
        return None
    return layout, plan_for(cast, dtype)


def _output(
    x: Tensor,
    key: str,
    dim: int,
    seed: Tensor | None,
    amax: Tensor | None,
    own_amax: Tensor | None,
    rows: Tensor | None,
    backend: str,
    stacked: bool = False,
) -> Tensor:
    if stacked and _slices_differ(x, key, dim, rows):
        return empty_stack(x)
    if rows is not None:
        return x.new_empty(rows.shape[0], x.shape[1])
    return empty_output(x, dim, Cast.from_key(key))


def _with_strides_of(out: Tensor, x: Tensor) -> Tensor:
    """`x` with the strides of `out`. The kernels work in place, so `out` can hold the copy."""
    return x if laid_out_as(out, x) else out.copy_(x)


def _check_rows(rows: Tensor, table: Tensor) -> None:
    if rows.device != table.device:
        raise ValueError(f"the indices are on {rows.device}, and the table is on {table.device}")
    count = len(table)
    in_range = ((rows >= 0) & (rows < count)).all()
    if not rows.is_cpu:
        compat.assert_on_device(in_range, "index out of range in an embedding")
    elif not in_range:
        raise IndexError(
            f"index out of range: a table of {count} rows got {rows.min()} to {rows.max()}"
        )


def _rotate(x: Tensor, size: int, dim: int, inverse: bool, backend: str) -> Tensor:
    _check_rotation(x, size, dim)
    out = torch.empty_like(x)
    if x.numel() == 0:
        return out
    if backend == "reference":
        return out.copy_(reference.rotate(x, size, dim, inverse))
    outer, length, inner = split_at(out.shape, out.stride(), dim)
    runs = outer * length // size
    backend_module(backend).rotate(_with_strides_of(out, x), out, runs, size, inner, inverse)
    return out


def _check_rotation(x: Tensor, size: int, dim: int) -> None:
    if x.shape[dim] % size:
        raise ValueError(f"a rotation of size {size} does not divide a length of {x.shape[dim]}")


def run_amax(x: Tensor, hadamard: int | None, dim: int, backend: str) -> Tensor:
    """The largest magnitude in `x`, after any rotation along `dim`, as an fp32 scalar."""
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    in_order = x
    if not x.is_contiguous():
        in_order = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    fused = backend != "reference" and in_order.is_contiguous()
    if hadamard is not None:
        if not fused:
            return run_amax(_rotate(x, hadamard, dim, False, backend), None, dim, backend)
        _check_rotation(x, hadamard, dim)
        outer, length, inner = split_at(x.shape, x.stride(), dim)
        return backend_module(backend).rotated_amax(x, outer * length // hadamard, hadamard, inner)
    if fused:
        return backend_module(backend).amax(in_order)
    return _as_amax(torch.linalg.vector_norm(x, torch.inf))


def run_slice_amax(x: Tensor, hadamard: int | None, dim: int, backend: str) -> Tensor:
    """`run_amax` of each matrix of a stack, as a vector."""
    if x.dim() != 3:
        raise ValueError(f"a stack has 3 dimensions; got shape {tuple(x.shape)}")
    if x.numel() == 0:
        return x.new_zeros(len(x), dtype=torch.float32)
    if hadamard is not None:
        x = _rotate(x, hadamard, dim, False, backend)
    if backend == "reference" or not (x.is_contiguous() or x.mT.is_contiguous()):
        return _as_amax(torch.linalg.vector_norm(x, torch.inf, (1, 2)))
    return backend_module(backend).slice_amax(x, Layout.flat(x.numel() // len(x)).stack(len(x)))


def _as_amax(largest: Tensor) -> Tensor:
    # A finite fp64 value must not become Inf, and the kernels need a NaN's sign bit clear.
    return torch.where(largest.isinf(), torch.inf, largest.float().clamp(max=FP32_MAX)).abs()


_CAST = (
    "Tensor x, str cast, int dim, Tensor? seed, Tensor? amax, Tensor? own_amax, Tensor? rows, "
    "str backend, bool stacked=False"
)

fake_quant = register(f"fake_quant({_CAST}) -> Tensor", partial(run_cast, None), _output)
# The compiler would merge a cast that the backward pass repeats with the first one, and so keep
# its result in memory. This operator depends on a tensor from the backward pass, so it cannot.
fake_quant_after = register(
    f"fake_quant_after(Tensor earlier, {_CAST}) -> Tensor",
    lambda earlier, *arguments: run_cast(None, *arguments),
    lambda earlier, *arguments: _output(*arguments),
)
clip_gradient = register(
    f"clip_gradient(Tensor grad, {_CAST}) -> Tensor",
    run_cast,
    lambda grad, *arguments: _output(*arguments),
)
rotate = register(
    "rotate(Tensor x, int size, int dim, bool inverse, str backend) -> Tensor",
    _rotate,
    lambda x, *_: torch.empty_like(x),
)
amax = register(
    "amax(Tensor x, int? hadamard, int dim, str backend) -> Tensor",
    run_amax,
    lambda x, *_: x.new_empty((), dtype=torch.float32),
)
slice_amax = register(
    "slice_amax(Tensor x, int? hadamard, int dim, str backend) -> Tensor",
    run_slice_amax,
    lambda x, *_: x.new_empty(x.shape[0], dtype=torch.float32),
)
