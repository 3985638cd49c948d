"""Sharding a model, and collectives that send packed bytes, on `torch.distributed`."""

from qat.distributed.collectives import all_gather, all_to_all
from qat.distributed.ddp import register_ddp_hook
from qat.distributed.sharding import load_weights, shard, sharded_units
from qat.distributed.tensor_parallel import check_tensor_parallel, parallelize
from qat.ops.amax_sync import sync_amax

__all__ = [
    "all_gather",
    "all_to_all",
    "check_tensor_parallel",
    "load_weights",
    "parallelize",
    "register_ddp_hook",
    "shard",
    "sharded_units",
    "sync_amax",
]
