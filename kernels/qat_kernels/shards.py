"""Casting one rank's shard of a tensor, to the bits that it has in the cast of the whole."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from qat_kernels.cast import Cast
from qat_kernels.lowering.call import Origin

# One Philox call serves this many neighbours along the cast's dimension.
_NOISE_GROUP = 8
# How many copies of an amax are put after each row. So many keep the rows aligned in memory.
_COPIES = 16


class Split(NamedTuple):
    """How a tensor lies on one dimension of a device mesh: in chunks, as DTensor cuts it.

    Attributes:
        dim: The dimension that is split, from zero. None if each rank has all of the tensor.
        length: The whole tensor's size along it.
        ranks: How many ranks share it.
        rank: Which of those this is.
        group: Their process group.
    """

    dim: int | None
    length: int
    ranks: int
    rank: int = 0
    group: Any = None

    @classmethod
    def on(cls, mesh: Any, dim: int | None = None, length: int = 0, axis: int = 0) -> "Split":
        """This rank's split along the dimension `axis` of `mesh`."""
        return cls(dim, length, mesh.size(axis), mesh.get_local_rank(axis), mesh.get_group(axis))

    @property
    def chunk(self) -> int:
        """The size of each shard but the last."""
        return -(-self.length // self.ranks)

    def why_inexact(self, cast: Cast, shape: Sequence[int], dim: int) -> str | None:
        """Why a tensor of this whole `shape` cannot be cast in shards along `dim`, or None."""
        if self.dim is None or self.ranks == 1:
            return None
        if self.chunk * (self.ranks - 1) >= self.length:
            return f"a length of {self.length} leaves the last rank nothing"
        is_along = self.dim == dim
        spans_ranks = cast.block == "tensor" or (cast.block == "row" and is_along)
        if spans_ranks and cast.scale_rounding == "mse":
            return f"scale_rounding='mse' sums the errors of a whole {cast.block}"
        height, run = _tile(cast)
        for what, size in (("block", run), ("rotation", cast.hadamard or 1)) if is_along else ():
            if self.chunk % size:
                return f"shards of {self.chunk} cut a {what} of {size}"
        if not is_along:
            before = math.prod(n for d, n in enumerate(shape[: self.dim]) if d != dim)
            after = math.prod(n for d, n in enumerate(shape) if d > self.dim and d != dim)
            if self.chunk * after % height or (before > 1 and self.length * after % height):
                return f"shards of {self.chunk * after} rows cut a tile of {height}"
        return None


class Shard(NamedTuple):
    """This rank's part of a tensor. All ranks of each split must make the same calls."""

    splits: tuple[Split, ...]

    def maximum(self, amax: Tensor, dim: int | None = None) -> Tensor:
        """The largest `amax` of any shard, or of those that lie along `dim`."""
        splits = [s for s in self.splits if s.dim is not None and dim in (None, s.dim)]
        if not splits:
            return amax
        # Magnitudes compare as their bits do, and an integer maximum keeps NaN.
        bits = amax.abs().contiguous().view(torch.int64 if amax.itemsize == 8 else torch.int32)
        for split in splits:
            dist.all_reduce(bits, dist.ReduceOp.MAX, split.group)
        return bits.view(amax.dtype)

    def agreed(self, seed: Tensor) -> Tensor:
        """The first rank's `seed`."""
        seed = seed * all(split.rank == 0 for split in self.splits)
        for split in self.splits:
            dist.all_reduce(seed, dist.ReduceOp.SUM, split.group)
        return seed

    def cuts_rows(self, cast: Cast, dim: int) -> bool:
        """Whether a row along `dim`, which is not negative, shares its scale with other ranks."""
        return cast.block == "row" and any(split.dim == dim for split in self.splits)

    def row_amax(self, x: Tensor, dim: int) -> Tensor:
        """The amax of each whole row along `dim`."""
        own = x.detach().abs().amax(dim, keepdim=True)
        return self.maximum(own.to(torch.promote_types(x.dtype, torch.float32)), dim)

    def cast(
        self,
        run: Callable[..., Tensor],
        tensors: Sequence[Tensor],
        cast: Cast,
        dim: int,
        seed: Tensor | None,
        block_amax: Tensor | None,
    ) -> Tensor:
        """Call the kernels on a shard so that they see it as a part of the whole.

        Args:
            run: Takes a seed and `tensors`, or pieces of them, and casts the first.
            tensors: The shard, and any gradient of its shape.
            cast: The cast.
            dim: The dimension along which blocks run. It is not negative.
            seed: The seed on which the ranks agree.
            block_amax: The amax of each block that spans ranks, where `run` needs to know it.
        """
        x, length, lead = tensors[0], tensors[0].shape[dim], 0
        if x.numel() == 0:
            return run(seed, *tensors)
        starts = {s.dim: s.rank * s.chunk for s in self.splits if s.dim is not None}
        if seed is not None:
            # Zeros before the shard bring its start to that of a block and of a Philox call.
            lead = starts.get(dim, 0) % math.lcm(_NOISE_GROUP, _tile(cast)[1], cast.hadamard or 1)
            starts[dim] = starts.get(dim, 0) - lead
        if lead or block_amax is not None:
            # The kernels measure each block, so a copy of its amax is put in it.
            before = x.new_zeros(_resized(x.shape, dim, lead))
            after = x.new_zeros(()) if block_amax is None else block_amax.to(x.dtype)
            after = after.expand(_resized(x.shape, dim, _COPIES))
            tensors = [torch.cat([before, tensor, after], dim) for tensor in tensors]
        if seed is None or not any(split.dim is not None for split in self.splits):
            result = run(seed, *tensors)
        else:
            result = self._placed(run, tensors, cast, dim, seed, starts)
        return result if tensors[0] is x else result.narrow(dim, lead, length).contiguous()

    def _placed(
        self,
        run: Callable[..., Tensor],
        tensors: Sequence[Tensor],
        cast: Cast,
        dim: int,
        seed: Tensor,
        starts: dict[int, int],
    ) -> Tensor:
        """`run` on each piece whose rows follow one another in the whole tensor."""
        shape = tensors[0].shape
        lengths = dict(enumerate(shape)) | {s.dim: s.length for s in self.splits}
        across = [d for d in range(len(shape)) if d != dim]
        last_split = max((d for d in across if d in starts), default=0)
        outer = [d for d in across if d < last_split]
        (height, length), is_whole = _tile(cast), cast.block == "tensor"
        column = starts[dim]
        block = 0 if isinstance(cast.block, str) else column // length
        pieces = {}
        for place in product(*(range(shape[d]) for d in outer)):
            at, row = dict(zip(outer, place, strict=True)), 0
            for d in across:
                row = row * lengths[d] + starts.get(d, 0) + at.get(d, 0)
            origin = Origin(row, column, 0 if is_whole else row // height, block)
            # Filled on the device, since a copy from the host would wait for it.
            placed = torch.stack([seed, *(torch.full_like(seed, number) for number in origin)])
            index = tuple(slice(at[d], at[d] + 1) if d in at else slice(None) for d in across)
            index = (*index[:dim], slice(None), *index[dim:])
            pieces[place] = run(placed, *(tensor[index] for tensor in tensors))
        results = list(pieces.values())
        for d in reversed(outer):
            size = shape[d]
            results = [torch.cat(results[i : i + size], d) for i in range(0, len(results), size)]
        return results[0]


def shard_of(x: Any) -> Shard:
    """This rank's shard of the DTensor `x`. ValueError unless each placement is a plain one."""
    from torch.distributed import tensor

    splits: list[Split] = []
    for axis, placement in enumerate(x.placements):
        dim = placement.dim % x.dim() if type(placement) is tensor.Shard else None
        if not placement.is_replicate() and dim in (None, *(split.dim for split in splits)):
            raise ValueError(
                "a DTensor can be cast if each placement is Replicate, or Shard on a dimension of "
                f"its own; got {x.placements}, so redistribute it first"
            )
        splits.append(Split.on(x.device_mesh, dim, 0 if dim is None else x.shape[dim], axis))
    return Shard(tuple(splits))


def distributed_like(x: Any, local: Tensor) -> Tensor:
    """The DTensor of which `local` is this rank's part, with the shape and placements of `x`."""
    return distributed(local, x.device_mesh, x.placements, x.shape)


def distributed(local: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """The contiguous DTensor of this `shape`, of which `local` is this rank's part."""
    from torch.distributed.tensor import DTensor

    stride = tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))
    size = torch.Size(shape)
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=size, stride=stride)


def _tile(cast: Cast) -> tuple[int, int]:
    """The rows and the length of a block of a fixed size. Ones for any other."""
    if isinstance(cast.block, tuple):
        return cast.block
    return 1, cast.block if isinstance(cast.block, int) else 1


def _resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return *shape[:dim], size, *shape[dim + 1 :]
