"""A DDP hook that sends gradients packed."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from qat.distributed.collectives import exchange, wide_sum
from qat.distributed.encoding import Encoding, EncodingLike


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
    ddp_model.register_comm_hook((Encoding.of(cast), ddp_model.process_group), _average)


def _average(state: tuple[Encoding, Any], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    (encoding, group), gradients = state, bucket.buffer()
    ranks = dist.get_world_size(group)
    if gradients.is_sparse:
        raise TypeError("a sparse gradient cannot be packed; build the embedding with sparse=False")
    shares = (
        torch.nn.functional.pad(gradients, (0, -len(gradients) % ranks)).view(ranks, -1).unbind()
    )
    shape, dtype = shares[0].shape, gradients.dtype
    encoding.warn_if_larger([shape] * ranks, dtype)
    # This waits, because a collective started from a callback could run out of turn.
    mean = wide_sum(exchange(shares, [shape[0]] * ranks, encoding, group)) / ranks
    own = encoding.encode(mean.to(dtype))
    parts = [torch.empty_like(own) for _ in range(ranks)]

    def finish(gathered: torch.futures.Future[Any]) -> Tensor:
        gathered.wait()
        means = torch.cat([encoding.decode(part, shape, dtype) for part in parts])
        return gradients.copy_(means[: len(gradients)])

    return dist.all_gather(parts, own, group, async_op=True).get_future().then(finish)
