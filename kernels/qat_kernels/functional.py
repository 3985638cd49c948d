"""The kernels as functions: check the arguments, pick the back end, and call the operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat_kernels.cast import Cast, CastLike, as_cast
from qat_kernels.checks import integer, one_of
from qat_kernels.compat import in_forward_mode
from qat_kernels.ops import autograd
from qat_kernels.ops import casting as ops
from qat_kernels.ops.autograd import StraightThrough, dual_cast, needs_grad
from qat_kernels.ops.library import needs_dispatcher
from qat_kernels.shards import Shard, distributed_like, shard_of

BACKENDS = ("reference", "cpu", "triton")
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# The back end of CPU tensors. The benchmark of host time sends them to Triton's instead.
CPU_BACKEND = "cpu"


class CastState(NamedTuple):
    """What a cast depends on beside its tensor. With the same state, it gives the same result.

    For a stack, each is a vector with an entry for each slice, or a scalar that they share.

    Attributes:
        seed: An int64 scalar, for a stochastic cast.
        amax: An fp32 scalar that sets the tensor-level scale. By default, the tensor's own amax.
        own_amax: The tensor's own amax, if it has been measured already.
    """

    seed: Tensor | None = None
    amax: Tensor | None = None
    own_amax: Tensor | None = None


def fake_quant(
    x: Tensor,
    cast: CastLike,
    dim: int = -1,
    backend: str | None = None,
    *,
    amax: Tensor | None = None,
    seed: Tensor | int | None = None,
) -> Tensor:
    """Quantize `x` and return the values it then has, with a straight-through gradient.

    Args:
        x: An fp32, bf16, fp16 or fp64 tensor of any shape and strides. It is not changed.
            If it is a DTensor, every rank must call, and each shard gets the bits that it has in
            the cast of the whole tensor.
        cast: A `Cast` or the name of a preset.
        dim: The dimension along which blocks run.
        backend: "reference", "cpu" or "triton". By default, the fused one for x's device.
        amax: A one-element tensor to use as the tensor-level amax. It is read on the device.
        seed: The seed of a stochastic cast. By default, drawn from torch's generator.

    Returns:
        A new tensor of x's shape, dtype and device.

    Raises:
        ValueError: An argument has a wrong value, the cast has a rotation, or a DTensor's shards
            cut its blocks.
        TypeError: `x` is not a dense floating-point tensor, or another argument has the wrong type.

    Example:
        >>> qat.fake_quant(torch.tensor([0.2, 1.3, -2.5, 7.0]), "mxfp4")
        tensor([ 0.,  1., -2.,  8.])
    """
    check_dense(x)
    if type(x) is not Tensor and is_dtensor(x):
        return _fake_quant_distributed(x, unrotated_cast(cast), dim, backend, amax, seed)
    return quantize(x, unrotated_cast(cast), dim, backend, amax=amax, seed=seed)


def _fake_quant_distributed(
    x: Any, cast: Cast, dim: int, backend: str | None, amax: Any, seed: Tensor | int | None
) -> Tensor:
    shard, local, dim = shard_of(x), x.to_local(), checked_dim(x, dim)
    for split in shard.splits:
        if (reason := split.why_inexact(cast, x.shape, dim)) is not None:
            raise ValueError(f"cannot cast to {cast} in {split.ranks} shards: {reason}")
    backend = checked_backend(local, backend)
    given = checked_amax(local, cast, amax.full_tensor() if is_dtensor(amax) else amax)
    own = shard.maximum(measure_amax(local, backend)) if cast.has_tensor_scale else None
    if (seed := seed_for(local, cast, seed)) is not None:
        seed = shard.agreed(seed)
    part = torch.atleast_1d(local)
    state = shard_state(part, cast, dim, CastState(seed, given, own), shard, given is None)
    return distributed_like(x, cast_shard(part, cast, dim, state, backend, shard).view_as(local))


def unrotated_cast(value: CastLike) -> Cast:
    """The cast that `value` stands for; ValueError if it has a rotation."""
    cast = as_cast(value)
    if cast.hadamard is not None:
        raise ValueError(
            f"hadamard={cast.hadamard} needs the same rotation on another operand, so it applies "
            "in layers and contractions only; a tensor alone takes hadamard=None"
        )
    return cast


def quantize(
    x: Tensor,
    cast: Cast,
    dim: int = -1,
    backend: str | None = None,
    *,
    amax: Tensor | None = None,
    seed: Tensor | int | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """`fake_quant` that also takes a cast with a rotation, whose result then stays rotated.

    With int64 `rows`, `x` is a table and the result is those rows of its cast. The caller then
    gives the amax of a tensor-level scale, takes no tiles, and works out the gradient.
    """
    backend, dim = checked_backend(x, backend), checked_dim(x, dim)
    state = CastState(seed_for(x, cast, seed), checked_amax(x, cast, amax))
    return apply_cast(x, cast, dim, state, backend, rows)


def apply_cast(
    x: Tensor,
    cast: Cast,
    dim: int,
    state: CastState,
    backend: str,
    rows: Tensor | None = None,
    after: Tensor | None = None,
    stacked: bool = False,
) -> Tensor:
    """`quantize` with no checks, for layers, which make theirs once for several casts.

    With `after`, a compiled graph runs the cast no earlier than it has that tensor. With `stacked`,
    `x` has 3 dimensions, and each slice `x[i]` gets the bits that it would if it were cast alone.
    """
    if (rank := x.dim()) == 0:
        return apply_cast(x[None], cast, 0, state, backend)[0]
    if cast.hadamard is not None and (needs_grad(x) or in_forward_mode()):
        # Apart, the rotation and the cast each have a gradient.
        x, cast = rotate(x, cast.hadamard, dim, backend), cast.replace(hadamard=None)
    seed, amax, own_amax = state
    if amax is not None and amax is own_amax and torch.compiler.is_compiling():
        amax = amax.detach()  # the compiler refuses a function that is given one tensor twice
    arguments = cast.key, dim % rank, seed, amax, own_amax, rows, backend, stacked
    if in_forward_mode():
        return dual_cast(x, cast.gradient == "clipped", rows, *arguments)
    if rows is None and needs_grad(x):
        return StraightThrough.apply(x, cast.gradient == "clipped", *arguments)
    if rows is None and not needs_dispatcher(x):
        return ops.run_cast(None, x, *arguments)
    if after is not None and torch.compiler.is_compiling():
        return ops.fake_quant_after(after.detach(), x, *arguments)
    return ops.fake_quant(x, *arguments)


def clip_gradient(
    grad: Tensor,
    x: Tensor,
    cast: Cast,
    dim: int,
    state: CastState,
    rows: Tensor | None = None,
    stacked: bool = False,
) -> Tensor:
    """The gradient that `apply_cast` passes back to `x`, or to x's rotation if it has one."""
    if cast.gradient != "clipped":
        return grad
    arguments = cast.key, dim % x.dim(), *state, rows, default_backend(x), stacked
    return autograd.clip(grad.to(x.dtype), x.detach(), *arguments)


class ShardState(CastState):
    """The state of a shard.

    Attributes:
        block_amax: The amax of each block that spans ranks, unless `amax` says all that it would.
    """

    block_amax: Tensor | None


def shard_state(
    x: Tensor, cast: Cast, dim: int, state: CastState, shard: Shard, covers: bool
) -> ShardState:
    """`state`, whose amaxes are the whole tensor's, with what else casting the shard `x` takes.

    With `covers`, its amax is known to be no less than the tensor's own.
    """
    seed, amax, own = state
    result = ShardState(seed, own if amax is None else amax, own)
    result.block_amax, dim = None, dim % x.dim()
    if shard.cuts_rows(cast, dim):
        seen = x if cast.hadamard is None else rotate(x.detach(), cast.hadamard, dim)
        result.block_amax = shard.row_amax(seen, dim)
    elif cast.block == "tensor" and (cast.scale == "e4m3fn" or not covers):
        # Beside a stored or a fixed amax, the block's own decides if it holds NaN, or overflows.
        if own is None:
            own = shard.maximum(measure_amax(x, default_backend(x), cast.hadamard, dim))
        result.block_amax = own
    return result


def cast_shard(
    x: Tensor,
    cast: Cast,
    dim: int,
    state: CastState,
    backend: str,
    shard: Shard,
    grad: Tensor | None = None,
) -> Tensor:
    """`apply_cast` of a shard; or, with `grad`, its `clip_gradient`. All ranks must call it."""
    if not isinstance(state, ShardState):
        state = shard_state(x, cast, dim, state, shard, state.amax is None)
    dim, block_amax = dim % x.dim(), state.block_amax
    if cast.hadamard is not None and block_amax is not None:
        x, cast = rotate(x, cast.hadamard, dim, backend), cast.replace(hadamard=None)

    def run(seed: Tensor | None, piece: Tensor, grad: Tensor | None = None) -> Tensor:
        placed = CastState(seed, state.amax, state.own_amax)
        if grad is None:
            return apply_cast(piece, cast, dim, placed, backend)
        return clip_gradient(grad, piece, cast, dim, placed)

    tensors = (x,) if grad is None else (x, grad)
    return shard.cast(run, tensors, cast, dim, state.seed, block_amax)


def rotate(
    x: Tensor, size: int, dim: int = -1, backend: str | None = None, *, inverse: bool = False
) -> Tensor:
    """Apply the signed Hadamard rotation to each run of `size` along `dim`."""
    backend = checked_backend(x, backend)
    return autograd.rotate(x, size, checked_dim(x, dim), inverse, backend)


def tensor_amax(x: Tensor, backend: str | None = None) -> Tensor:
    """The largest magnitude in `x`, as an fp32 scalar on its device. NaN and Inf carry through."""
    return measure_amax(x, checked_backend(x, backend))


def measure_amax(x: Tensor, backend: str, hadamard: int | None = None, dim: int = -1) -> Tensor:
    """`tensor_amax` with no checks, after any rotation of size `hadamard` along `dim`."""
    x = x.detach() if needs_grad(x) else x
    return (ops.amax if needs_dispatcher(x) else ops.run_amax)(x, hadamard, dim, backend)


def measure_slices(x: Tensor, backend: str, hadamard: int | None = None, dim: int = -1) -> Tensor:
    """`measure_amax` of each slice of a stack, as a vector."""
    x = x.detach() if needs_grad(x) else x
    measure = ops.slice_amax if needs_dispatcher(x) else ops.run_slice_amax
    return measure(x, hadamard, dim, backend)


def draw_seed(cast: Cast, device: torch.device, shape: tuple[int, ...] = ()) -> Tensor | None:
    """Seeds from torch's generator, if the cast needs any. They stay on the device."""
    return torch.randint(2**63 - 1, shape, device=device) if cast.is_random else None


def check_dense(x: Tensor) -> None:
    """Raise TypeError unless `x` is an ordinary strided tensor."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor; got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        kind = "a nested one, as from enable_nested_tensor=True" if x.is_nested else x.layout
        raise TypeError(f"x must be a dense tensor; got {kind}")


def is_dtensor(x: Tensor) -> bool:
    """Whether `x` is one rank's part of a distributed tensor. Importing the class is slow."""
    return hasattr(x, "device_mesh")


def default_backend(x: Tensor) -> str:
    """The fused back end for x's device, or the reference. TypeError if none can cast `x`."""
    dtype = x.dtype
    if dtype not in DTYPES:
        raise TypeError(f"x must have dtype float32, bfloat16, float16 or float64; got {dtype}")
    if is_dtensor(x):
        raise TypeError(
            "a DTensor can be cast by qat.fake_quant, and by a linear layer or an embedding that "
            "ColwiseParallel or RowwiseParallel has split; here, pass its full_tensor()"
        )
    if dtype is torch.float64:
        return "reference"
    return CPU_BACKEND if x.is_cpu else "triton" if x.is_cuda else "reference"


def checked_backend(x: Tensor, backend: str | None) -> str:
    """The back end that casts `x`, given the one that the user asked for."""
    default = default_backend(x)
    if backend is None:
        return default
    backend = one_of("backend", backend, BACKENDS, also="None")
    if backend == "cpu" and not x.is_cpu:
        raise ValueError(f"backend='cpu' takes CPU tensors; got one on {x.device}")
    return "reference" if x.dtype == torch.float64 else backend


def checked_dim(x: Tensor, dim: int) -> int:
    """`dim` as a non-negative index into x's dimensions."""
    rank = max(x.dim(), 1)
    if type(dim) is not int or not -rank <= dim < rank:
        dim = integer(f"dim, for a tensor of {x.dim()} dimensions,", dim, -rank, rank - 1)
    return dim % rank


def seed_for(x: Tensor, cast: Cast, seed: Tensor | int | None) -> Tensor | None:
    """The user's seed or a new one, if the cast needs one."""
    if seed is None or not cast.is_random:
        return draw_seed(cast, x.device)
    return checked_seed(x, seed)


def checked_seed(x: Tensor, seed: Tensor | int) -> Tensor:
    """The user's seed as an int64 scalar on x's device."""
    if not isinstance(seed, Tensor):
        seed = integer("seed", seed, 0, 2**63 - 1)
        return torch.full((), seed, dtype=torch.int64, device=x.device)
    if seed.dtype != torch.int64 or seed.numel() != 1:
        raise TypeError(f"seed must be one int64; got {seed.dtype} of shape {tuple(seed.shape)}")
    return seed.to(x.device).reshape(())


def checked_amax(x: Tensor, cast: Cast, amax: Tensor | None) -> Tensor | None:
    """The given or the cast's fixed amax as an fp32 scalar on x's device, or None."""
    if amax is None:
        if isinstance(cast.amax, str):
            return None
        return torch.full((), cast.amax, dtype=torch.float32, device=x.device)
    if not isinstance(amax, Tensor):
        raise TypeError(f"amax must be a tensor (a number goes in the Cast); got {amax!r}")
    if amax.numel() != 1:
        raise ValueError(f"amax must have one element; got shape {tuple(amax.shape)}")
    if not cast.has_tensor_scale:
        raise ValueError(f"amax needs a cast with block='tensor' or scale='e4m3fn'; got {cast!r}")
    return amax.detach().to(x.device, torch.float32).reshape(())
