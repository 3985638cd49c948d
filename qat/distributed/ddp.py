"""A DDP hook that sends gradients packed."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from qat.distributed.collectives import gather_rows, swap_rows
from qat.distributed.encoding import Encoding, EncodingLike
from qat_kernels import Cast
from qat_kernels.functional import default_backend
from qat_kernels.lowering.layout import Layout
from qat_kernels.ops.library import backend_module
from qat_kernels.ops.packing import pack_slices, unpack_slices
from qat_kernels.ops.sums import run_sum_rows

# A GPU writes a row byte by byte unless it starts on a multiple of this.
_ROW_ALIGNMENT = 16


def register_ddp_hook(ddp_model: DistributedDataParallel, cast: EncodingLike) -> None:
    """Have DDP average its gradients through a cast.

    Each rank averages one share of a bucket in fp32 and sends that to all, so a gradient is cast
    twice, the traffic does not grow with the ranks, and every rank ends with the same bits.

    Args:
        ddp_model: The DDP wrapper.
        cast: A `Cast`, a preset's name or a `qat.wire` codec.

    Raises:
        TypeError: `ddp_model` is not a `DistributedDataParallel`.
        ValueError: The cast could not send NaN.
    """
    if not isinstance(ddp_model, DistributedDataParallel):
        raise TypeError(
            f"ddp_model must be a DistributedDataParallel; got {type(ddp_model).__name__}"
        )
    state = _HookState(Encoding.of(cast), ddp_model.process_group)
    # The hook hands memory straight to the kernels, which the compiler cannot follow.
    ddp_model.register_comm_hook(state, torch.compiler.disable(_average))


@dataclass
class _HookState:
    encoding: Encoding
    group: Any
    # Zeros for each dtype and device, so that padding a bucket is one launch.
    zeros: dict[tuple[torch.dtype, torch.device], Tensor] = field(default_factory=dict)


def _average(state: _HookState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    gradients, ranks = bucket.buffer(), dist.get_world_size(state.group)
    if gradients.is_sparse:
        raise TypeError("a sparse gradient cannot be packed; build the embedding with sparse=False")
    encoding, backend = state.encoding, default_backend(gradients)
    shape = ranks, 1, -(-len(gradients) // ranks)
    encoding.warn_if_larger([shape[1:]] * ranks, gradients.dtype)
    # One seed for each share, and the last for this rank's mean.
    seeds = encoding.draw_seeds(ranks + 1, gradients.device)
    seed_pair = (None, None) if seeds is None else (seeds[:-1], seeds[-1:])
    cast = encoding.cast if backend != "reference" and len(gradients) else None
    if isinstance(cast, Cast):
        own = _packed_mean(gradients, shape, cast, seed_pair, state.group, backend)
    else:
        own = _encoded_mean(gradients, shape, state, seed_pair, backend)
    size = own.numel()

    def finish(gathered: torch.futures.Future[list[Tensor]]) -> Tensor:
        # A GPU runs this on another stream, and the allocator is told of that only for the
        # future's own value. Gloo gives the rows one by one, as views of the same memory.
        data = gathered.value()[0].as_strided((ranks, size), (size, 1))
        if isinstance(cast, Cast):
            unpack_slices(data, gradients, shape, cast, backend)
            return gradients
        means = encoding.decode(data, shape[1:], gradients.dtype)
        return gradients.copy_(means.view(-1)[: len(gradients)])

    _, work = gather_rows(own, state.group, async_op=True)
    return work.get_future().then(finish)


def _packed_mean(
    gradients: Tensor,
    shape: tuple[int, int, int],
    cast: Cast,
    seeds: tuple[Tensor | None, Tensor | None],
    group: Any,
    backend: str,
) -> Tensor:
    """This rank's mean share, packed. The kernels read the bucket as if it were padded."""
    ranks, _, length = shape
    # A share is one row, so this gives the same bytes, and lets the sum measure its amax.
    cast = cast.replace(block="tensor") if cast.block == "row" else cast
    amax = mean_amax = own_amax = own_mean_amax = None
    if not isinstance(cast.amax, str):
        amax = gradients.new_full((ranks,), cast.amax, dtype=torch.float32)
        mean_amax = amax[:1]
    if cast.block == "tensor" or cast.measures_amax:
        zeros = gradients.new_zeros(ranks + 1, dtype=torch.float32)
        own_amax, own_mean_amax = zeros[:-1], zeros[-1:]
        layout = Layout.flat(length).stack(ranks, ranks * length - len(gradients))
        backend_module(backend).slice_amax(gradients, layout, own_amax)

    sent = pack_slices(gradients, shape, cast, seeds[0], amax, own_amax, backend, _ROW_ALIGNMENT)
    shares = gradients.new_empty(ranks, length)
    # This is not asynchronous, because a collective started from a callback could run out of turn.
    unpack_slices(swap_rows(sent, group), shares, shape, cast, backend)
    mean = run_sum_rows(shares, ranks, backend, own_mean_amax)
    state = seeds[1], mean_amax, own_mean_amax
    return pack_slices(mean, (1, 1, length), cast, *state, backend, _ROW_ALIGNMENT)


def _encoded_mean(
    gradients: Tensor,
    shape: tuple[int, int, int],
    state: _HookState,
    seeds: tuple[Tensor | None, Tensor | None],
    backend: str,
) -> Tensor:
    """`_packed_mean` for any encoding, from a padded copy where the bucket does not divide."""
    (ranks, _, length), encoding = shape, state.encoding
    if missing := ranks * length - len(gradients):
        kind = gradients.dtype, gradients.device
        if kind not in state.zeros:
            state.zeros[kind] = gradients.new_zeros(ranks)
        gradients = torch.cat([gradients, state.zeros[kind][:missing]])
    data = swap_rows(encoding.encode(gradients.view(shape), seeds[0]), state.group)
    mean = run_sum_rows(encoding.decode(data, (length,), gradients.dtype), ranks, backend)
    return encoding.encode(mean[None], seeds[1])
