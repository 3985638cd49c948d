"""The kernels as functions: check the arguments, pick the back end, and call the operator."""

import torch
from torch import Tensor

from qat_kernels.cast import Cast, CastLike, as_cast
from qat_kernels.checks import integer, one_of
from qat_kernels.ops import casting as ops
from qat_kernels.ops.autograd import Clip, Rotate, StraightThrough, tracked

BACKENDS = ("reference", "cpu", "triton")
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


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
        cast: A `Cast` or the name of a preset.
        dim: The dimension along which blocks run.
        backend: "reference", "cpu" or "triton". By default, the fused one for x's device.
        amax: A one-element tensor to use as the tensor-level amax. It is read on the device.
        seed: The seed of a stochastic cast. By default, drawn from torch's generator.

    Returns:
        A new tensor of x's shape, dtype and device.
    """
    check_dense(x)
    return quantize(x, unrotated_cast(cast), dim, backend, amax=amax, seed=seed)


def unrotated_cast(value: CastLike) -> Cast:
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
    after: Tensor | None = None,
) -> Tensor:
    """`fake_quant` for callers that have applied the cast's rotation themselves.

    With int64 `rows`, `x` is a table and the result is those rows of its cast. The caller then
    gives the amax of a tensor-level scale, takes no tiles, and works out the gradient.
    With `after`, a compiled graph runs the cast no earlier than it has that tensor.
    """
    backend, dim = checked_backend(x, backend), checked_dim(x, dim)
    arguments = (
        cast.key,
        dim,
        checked_seed(x, cast, seed),
        checked_amax(x, cast, amax),
        rows,
        backend,
    )
    values = x if x.dim() else x[None]
    if tracked(x) and rows is None:
        result = StraightThrough.apply(values, cast.gradient == "clipped", *arguments)
    elif after is not None:
        result = ops.fake_quant_after(after.detach(), values, *arguments)
    else:
        result = ops.fake_quant(values, *arguments)
    return result if x.dim() else result[0]


def clip_gradient(
    grad: Tensor,
    x: Tensor,
    cast: Cast,
    dim: int = -1,
    *,
    amax: Tensor | None = None,
    seed: Tensor | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """The gradient of `quantize` at `x`, given the gradient of its result."""
    if cast.gradient != "clipped":
        return grad
    arguments = (
        cast.key,
        checked_dim(x, dim),
        seed,
        checked_amax(x, cast, amax),
        rows,
        checked_backend(x, None),
    )
    clip = Clip.apply if tracked(grad) else ops.clip_gradient
    return clip(grad.to(x.dtype), x.detach(), *arguments)


def rotate(
    x: Tensor, size: int, dim: int = -1, backend: str | None = None, *, inverse: bool = False
) -> Tensor:
    """Apply the signed Hadamard rotation to each run of `size` along `dim`."""
    backend = checked_backend(x, backend)
    return (Rotate.apply if tracked(x) else ops.rotate)(
        x, size, checked_dim(x, dim), inverse, backend
    )


def tensor_amax(x: Tensor, backend: str | None = None) -> Tensor:
    """The largest magnitude in `x`, as an fp32 scalar on its device. NaN and Inf carry through."""
    return ops.amax(x.detach(), checked_backend(x, backend))


def draw_seed(cast: Cast, device: torch.device) -> Tensor | None:
    """A seed from torch's generator, if the cast needs one. It stays on the device."""
    return torch.randint(2**63 - 1, (), device=device) if cast.is_random else None


def check_dense(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor; got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        kind = "a nested one, as from enable_nested_tensor=True" if x.is_nested else x.layout
        raise TypeError(f"x must be a dense tensor; got {kind}")


def checked_backend(x: Tensor, backend: str | None) -> str:
    if x.dtype not in DTYPES:
        raise TypeError(f"x must have dtype float32, bfloat16, float16 or float64; got {x.dtype}")
    if type(x).__name__ == "DTensor":
        raise TypeError("a DTensor cannot be cast: tensor-parallel layers are not supported")
    if backend is None:
        backend = "cpu" if x.is_cpu else "triton" if x.is_cuda else "reference"
    else:
        backend = one_of("backend", backend, BACKENDS, also="None")
        if backend == "cpu" and not x.is_cpu:
            raise ValueError(f"backend='cpu' takes CPU tensors; got one on {x.device}")
    return "reference" if x.dtype == torch.float64 else backend


def checked_dim(x: Tensor, dim: int) -> int:
    rank = max(x.dim(), 1)
    if type(dim) is not int or not -rank <= dim < rank:
        dim = integer(f"dim, for a tensor of {x.dim()} dimensions,", dim, -rank, rank - 1)
    return dim % rank


def checked_seed(x: Tensor, cast: Cast, seed: Tensor | int | None) -> Tensor | None:
    if seed is None or not cast.is_random:
        return draw_seed(cast, x.device)
    if not isinstance(seed, Tensor):
        seed = integer("seed", seed, 0, 2**63 - 1)
        return torch.full((), seed, dtype=torch.int64, device=x.device)
    if seed.dtype != torch.int64 or seed.numel() != 1:
        raise TypeError(f"seed must be one int64; got {seed.dtype} of shape {tuple(seed.shape)}")
    return seed.to(x.device).reshape(())


def checked_amax(x: Tensor, cast: Cast, amax: Tensor | None) -> Tensor | None:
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
