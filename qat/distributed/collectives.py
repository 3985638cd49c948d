"""`all_gather` and `all_to_all`. Blocks run along the last dimension of each piece that is sent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.autograd.function import once_differentiable

from qat.distributed.encoding import Encoding, EncodingLike
from qat_kernels import Cast
from qat_kernels.checks import integer
from qat_kernels.functional import (
    CastState,
    check_dense,
    checked_amax,
    checked_backend,
    clip_gradient,
    draw_seed,
)


def all_gather(
    x: Tensor, cast: EncodingLike, *, backward_cast: EncodingLike = None, group: Any = None
) -> Tensor:
    """Every rank's `x` after the cast, its own included, concatenated along dimension 0.

    `x` must have one shape on all ranks. Its gradient is the sum of all ranks' gradients for it.

    Args:
        x: This rank's tensor.
        cast: A `Cast`, a preset's name or a `qat.wire` codec.
        backward_cast: The same for the gradient, which by default is sent as it is.
        group: The process group. By default, all ranks.

    Returns:
        The gathered tensor, in x's dtype.

    Raises:
        ValueError: `x` has no dimension, or a cast could not send NaN.
    """
    forward, backward = _checked(x, cast, backward_cast)
    for encoding in (forward, backward):
        encoding.warn_if_larger([x.shape], x.dtype)
    return _AllGather.apply(x, forward, backward, group)


def all_to_all(
    x: Tensor,
    cast: EncodingLike,
    *,
    output_splits: Sequence[int] | None = None,
    input_splits: Sequence[int] | None = None,
    backward_cast: EncodingLike = None,
    group: Any = None,
) -> Tensor:
    """Send each rank its piece of `x` after the cast, and concatenate what arrives.

    Args:
        x: This rank's pieces, one after another along dimension 0.
        cast: A `Cast`, a preset's name or a `qat.wire` codec. Each piece is cast on its own.
        output_splits: The rows that come from each rank. By default the ranks exchange them, or,
            if neither list is given, all pieces are equal.
        input_splits: The rows that go to each rank. By default, equal shares.
        backward_cast: The cast of the gradient, which by default is sent as it is.
        group: The process group. By default, all ranks.

    Returns:
        The pieces that arrive, in the ranks' order and in x's dtype.

    Raises:
        ValueError: The splits do not fit `x` and the ranks, or a cast could not send NaN.
    """
    (forward, backward), ranks = _checked(x, cast, backward_cast), dist.get_world_size(group)
    if input_splits is None and len(x) % ranks:
        raise ValueError(f"{len(x)} rows do not divide among {ranks} ranks; give input_splits")
    sent = (
        [len(x) // ranks] * ranks
        if input_splits is None
        else _splits("input_splits", input_splits, ranks)
    )
    if sum(sent) != len(x):
        raise ValueError(f"input_splits must sum to the {len(x)} rows of x; got {sent}")
    received = sent if output_splits is None else _splits("output_splits", output_splits, ranks)
    if output_splits is None and input_splits is not None:
        counts = torch.empty(ranks, dtype=torch.int64, device=x.device)
        dist.all_to_all_single(counts, torch.tensor(sent, device=x.device), group=group)
        received = counts.tolist()
    for encoding in (forward, backward):
        encoding.warn_if_larger([(rows, *x.shape[1:]) for rows in sent], x.dtype)
    return _AllToAll.apply(x, forward, backward, sent, received, group)


def exchange(
    pieces: Sequence[Tensor],
    rows: Sequence[int],
    encoding: Encoding,
    group: Any,
    seeds: Sequence[Tensor | None] = (),
) -> list[Tensor]:
    """Send piece i to rank i, and return the piece that each rank sends, of `rows[i]` rows."""
    dtype, shapes = pieces[0].dtype, [(count, *pieces[0].shape[1:]) for count in rows]
    encoded = [
        encoding.encode(piece, seeds[i] if seeds else None) for i, piece in enumerate(pieces)
    ]
    sizes = [encoding.nbytes(shape, dtype) for shape in shapes]
    data = encoded[0].new_empty(sum(sizes))
    dist.all_to_all_single(data, torch.cat(encoded), sizes, [len(part) for part in encoded], group)
    return [
        encoding.decode(part, shape, dtype)
        for part, shape in zip(data.split(sizes), shapes, strict=True)
    ]


def wide_sum(pieces: Sequence[Tensor]) -> Tensor:
    """The sum in fp32 or wider, in the ranks' order."""
    total = pieces[0].to(torch.promote_types(pieces[0].dtype, torch.float32), copy=True)
    for piece in pieces[1:]:
        total += piece
    return total


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Encoding, backward: Encoding, group: Any) -> Tensor:
        (seed,) = _remember(ctx, x, forward, backward, group, [len(x)])
        own = forward.encode(x, seed)
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, own, group)
        return torch.cat([forward.decode(part, x.shape, x.dtype) for part in parts])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows = ctx.rows * dist.get_world_size(ctx.group)
        total = wide_sum(exchange(grad.split(rows), rows, ctx.backward_encoding, ctx.group))
        return _clipped(ctx, [total.to(grad.dtype)]), None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        forward: Encoding,
        backward: Encoding,
        sent: list[int],
        received: list[int],
        group: Any,
    ) -> Tensor:
        ctx.received, seeds = received, _remember(ctx, x, forward, backward, group, sent)
        return torch.cat(exchange(x.split(sent), received, forward, group, seeds))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pieces = exchange(grad.split(ctx.received), ctx.rows, ctx.backward_encoding, ctx.group)
        return _clipped(ctx, pieces), *[None] * 5


def _remember(
    ctx: Any, x: Tensor, forward: Encoding, backward: Encoding, group: Any, rows: list[int]
) -> list[Tensor | None]:
    """Keep what the backward pass needs, and return a seed for each piece."""
    cast = forward.cast if isinstance(forward.cast, Cast) else None
    ctx.backward_encoding, ctx.group, ctx.rows = backward, group, rows
    ctx.seeds = [None if cast is None else draw_seed(cast, x.device) for _ in rows]
    ctx.clipping = cast if cast is not None and cast.gradient == "clipped" else None
    if ctx.clipping is not None:
        ctx.save_for_backward(x)
    return ctx.seeds


def _clipped(ctx: Any, grads: list[Tensor]) -> Tensor:
    if ctx.clipping is not None:
        (x,) = ctx.saved_tensors
        amax = checked_amax(x, ctx.clipping, None)
        states = [CastState(seed, amax) for seed in ctx.seeds]
        pieces = zip(grads, x.split(ctx.rows), states, strict=True)
        grads = [clip_gradient(grad, x, ctx.clipping, -1, state) for grad, x, state in pieces]
    return torch.cat(grads)


def _checked(
    x: Tensor, cast: EncodingLike, backward_cast: EncodingLike
) -> tuple[Encoding, Encoding]:
    check_dense(x)
    checked_backend(x, None)
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension, along which the pieces are joined")
    return Encoding.of(cast), Encoding.of(backward_cast)


def _splits(name: str, splits: Sequence[int], ranks: int) -> list[int]:
    if len(splits) != ranks:
        raise ValueError(
            f"{name} must have one entry for each of {ranks} ranks; got {list(splits)}"
        )
    return [integer(f"each of {name}", rows, 0) for rows in splits]
