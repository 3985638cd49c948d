"""Collectives that send packed bytes, on `torch.distributed`."""

from qat.distributed.amax import sync_amax
from qat.distributed.collectives import all_gather, all_to_all
from qat.distributed.ddp import register_ddp_hook
from qat.distributed.tensor_parallel import check_tensor_parallel, parallelize

__all__ = [
    "all_gather",
    "all_to_all",
    "check_tensor_parallel",
    "parallelize",
    "register_ddp_hook",
    "sync_amax",
]
