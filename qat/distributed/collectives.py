"""`all_gather` and `all_to_all`. Blocks run along the last dimension of each piece that is sent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.autograd.function import once_differentiable

from qat.distributed.encoding import Encoding, EncodingLike, as_matrices
from qat_kernels import Cast
from qat_kernels.checks import integer
from qat_kernels.functional import (
    CastState,
    check_dense,
    checked_amax,
    checked_backend,
    clip_gradient,
    default_backend,
)
from qat_kernels.ops.sums import sum_rows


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


def gather_rows(own: Tensor, group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """Every rank's one row of bytes as a matrix, and with `async_op` the work that fills it."""
    data = own.new_empty(dist.get_world_size(group), own.numel())
    # Later versions of torch warn of the old name.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    return data, gather(data.view(-1), own.view(-1), group, async_op)


def swap_rows(data: Tensor, group: Any) -> Tensor:
    """Send row i of a matrix of bytes to rank i, and return the row that each rank sends."""
    received = torch.empty_like(data)
    dist.all_to_all_single(received, data, group=group)
    return received


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Encoding, backward: Encoding, group: Any) -> Tensor:
        seeds = _remember(ctx, x, forward, backward, group, [len(x)])
        data, _ = gather_rows(forward.encode(x[None], seeds), group)
        return _joined([forward.decode(data, x.shape, x.dtype)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        encoding, ranks = ctx.backward_encoding, dist.get_world_size(ctx.group)
        pieces = grad.unflatten(0, (ranks, ctx.rows[0]))
        data = swap_rows(
            encoding.encode(pieces, encoding.draw_seeds(ranks, grad.device)), ctx.group
        )
        shape = pieces.shape[1:]
        parts = encoding.decode(data, shape, grad.dtype).flatten(1)
        return (
            _clipped(ctx, sum_rows(parts, 1, default_backend(grad)).view(shape)),
            None,
            None,
            None,
        )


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
        return _exchange(x, sent, received, forward, seeds, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        encoding = ctx.backward_encoding
        seeds = encoding.draw_seeds(len(ctx.received), grad.device)
        grad = _exchange(grad, ctx.received, ctx.rows, encoding, seeds, ctx.group)
        return _clipped(ctx, grad), *[None] * 5


def _exchange(
    x: Tensor,
    sent: list[int],
    received: list[int],
    encoding: Encoding,
    seeds: Tensor | None,
    group: Any,
) -> Tensor:
    """Send `sent[i]` rows of `x` to rank i, and join the `received[i]` that come from it."""
    encoded = [encoding.encode(*stack).view(-1) for stack in _seeded_stacks(x, sent, seeds)]
    size = {rows: encoding.nbytes((rows, *x.shape[1:]), x.dtype) for rows in {*sent, *received}}
    sizes, sent_sizes = [size[rows] for rows in received], [size[rows] for rows in sent]
    data = encoded[0].new_empty(sum(sizes))
    own = encoded[0] if len(encoded) == 1 else torch.cat(encoded)
    dist.all_to_all_single(data, own, sizes, sent_sizes, group)
    stacks = _stacks(data, sizes, equal=len(set(received)) == 1)
    pairs = zip(stacks, received, strict=False)
    return _joined([encoding.decode(part, (rows, *x.shape[1:]), x.dtype) for part, rows in pairs])


def _stacks(x: Tensor, rows: list[int], equal: bool) -> list[Tensor]:
    """Equal pieces of `x` as one stack, which one launch serves; others as a stack each."""
    if equal:
        return [x.unflatten(0, (len(rows), rows[0]))]
    return [piece[None] for piece in x.split(rows)]


def _seeded_stacks(
    x: Tensor, rows: list[int], seeds: Tensor | None
) -> list[tuple[Tensor, Tensor | None]]:
    stacks = _stacks(x, rows, equal=len(set(rows)) == 1)
    shares = [None] * len(stacks) if seeds is None else seeds.chunk(len(stacks))
    return list(zip(stacks, shares, strict=True))


def _joined(stacks: list[Tensor]) -> Tensor:
    pieces = [stack.flatten(0, 1) for stack in stacks]
    # Autograd would not let the caller change in place a view that a function returned.
    return pieces[0].detach() if len(pieces) == 1 else torch.cat(pieces)


def _remember(
    ctx: Any, x: Tensor, forward: Encoding, backward: Encoding, group: Any, rows: list[int]
) -> Tensor | None:
    """Keep what the backward pass needs, and return a seed for each piece."""
    cast = forward.cast
    ctx.backward_encoding, ctx.group, ctx.rows = backward, group, rows
    ctx.seeds = forward.draw_seeds(len(rows), x.device)
    ctx.clipping = cast if isinstance(cast, Cast) and cast.gradient == "clipped" else None
    if ctx.clipping is not None:
        ctx.save_for_backward(x)
    return ctx.seeds


def _clipped(ctx: Any, grad: Tensor) -> Tensor:
    if ctx.clipping is None:
        return grad
    (x,), cast, clipped = ctx.saved_tensors, ctx.clipping, []
    amax, grads = checked_amax(x, cast, None), _seeded_stacks(grad, ctx.rows, None)
    for (pieces, seeds), (part, _) in zip(
        _seeded_stacks(x, ctx.rows, ctx.seeds), grads, strict=True
    ):
        matrices = as_matrices(part), as_matrices(pieces)
        part = clip_gradient(*matrices, cast, -1, CastState(seeds, amax), stacked=True)
        clipped.append(part.reshape(pieces.shape))
    return _joined(clipped)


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
